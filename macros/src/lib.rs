//! The macros of `stepscope`. Use them through that crate.
