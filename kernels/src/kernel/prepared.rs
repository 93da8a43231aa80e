//! Room in a kernel for what each back end works out about it.

use std::{
    any::Any,
    fmt,
    hash::{Hash, Hasher},
    sync::OnceLock,
};

/// It lasts as long as its kernel, and is no part of the kernel's identity. A copy starts empty.
#[derive(Default)]
pub struct Prepared([OnceLock<Box<dyn Any + Send + Sync>>; 2]);

impl Prepared {
    pub fn for_cpu<T: Any + Send + Sync>(&self, prepare: impl FnOnce() -> T) -> &T {
        self.get_or_init(0, prepare)
    }

    pub fn for_cuda<T: Any + Send + Sync>(&self, prepare: impl FnOnce() -> T) -> &T {
        self.get_or_init(1, prepare)
    }

    fn get_or_init<T: Any + Send + Sync>(&self, user: usize, prepare: impl FnOnce() -> T) -> &T {
        let prepared = self.0[user].get_or_init(|| Box::new(prepare()));
        prepared
            .downcast_ref()
            .expect("each back end keeps one type")
    }
}

impl Clone for Prepared {
    fn clone(&self) -> Self {
        Prepared::default()
    }
}

impl PartialEq for Prepared {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Prepared {}

impl Hash for Prepared {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("..")
    }
}
