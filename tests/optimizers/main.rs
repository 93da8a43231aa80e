//! Every optimizer: against PyTorch, through failures and checkpoints, and on sparse tables.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod fixture;
mod guarantees;
mod rules;
mod sparse;
