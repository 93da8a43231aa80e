//! The caching allocator.

mod driver;

pub(crate) use driver::Driver;
