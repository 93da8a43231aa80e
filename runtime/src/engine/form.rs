//! How a store holds its elements, and how it gets them if it has none yet.

use std::sync::{Arc, Weak};

use super::Store;
use crate::{
    dtype::DType,
    error::Result,
    kernel::{Packed, Quantization},
    memory::{Place, Storage},
    shape::{Meta, Shape},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Form {
    /// As ops see it.
    pub dtype: DType,
    pub quantization: Option<Quantization>,
}

impl Form {
    pub fn plain(dtype: DType) -> Self {
        Form {
            dtype,
            quantization: None,
        }
    }

    pub fn packed(self, shape: Shape) -> Option<Packed> {
        let len = shape.numel();
        self.quantization.map(|format| Packed { format, len })
    }

    /// Of what is in memory.
    #[inline]
    pub fn stored(self, shape: Shape) -> Meta {
        let dtype = self.dtype;
        (self.packed(shape)).map_or(Meta { shape, dtype }, |packed| {
            Meta::new(&[packed.bytes()], DType::U8)
        })
    }
}

/// Makes a value in a form and on a place. It runs programs, so no engine may be locked.
pub(crate) type Maker =
    Arc<dyn Fn(Form, Place) -> Result<Storage> + Send + Sync + std::panic::RefUnwindSafe>;

/// A large weight is made when it is first moved or used, so that it never exists in another type or place.
#[derive(Clone)]
pub(crate) struct Birth {
    pub make: Maker,
    /// The type that its values are rounded to, before any quantizing.
    pub dtype: DType,
    /// Those from the same file. A step's use of one makes them all, so that none depends on the file for long.
    pub siblings: Arc<[Weak<Store>]>,
}

impl Birth {
    pub fn new(make: Maker, dtype: DType) -> Self {
        Birth {
            make,
            dtype,
            siblings: Arc::default(),
        }
    }
}
