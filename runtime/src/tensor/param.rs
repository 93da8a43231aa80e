//! A module's state: trained weights, and buffers that are not trained.

use std::{
    fmt,
    panic::Location,
    sync::{Arc, atomic::Ordering},
};

use smallvec::smallvec;

use super::{Fill, Tensor};
use crate::{
    device::{self, Device},
    dtype::{DType, Literal},
    engine::Store,
    error::{Result, blame, mistake},
    memory::{MemoryKind, Place, Storage},
};

/// Trained weights.
///
/// A parameter combines only with a [`Var`](crate::Var), so it is never used untracked by accident.
/// It is not `Clone`, since a cloned model would be an alias: [`Param::share`] ties weights, and
/// [`Module::deep_copy`](crate::Module::deep_copy) copies them.
///
/// ```
/// use stepscope::prelude::*;
///
/// let weight = Param::new(Tensor::zeros([2]));
/// let before = weight.snapshot();
/// weight.set(Tensor::ones([2]));
/// assert_eq!(before.to_vec::<f32>()?, [0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Param(pub(crate) Arc<Store>);

/// Module state that is saved and moved but never trained, such as running statistics.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step]
/// fn observe(running: &Buffer, x: &Tensor) {
///     step.assign(running, step.buffer(running).lerp(step.input(x).mean(), 0.5));
/// }
///
/// let running = Buffer::new(Tensor::scalar(0.0));
/// observe(&running, &Tensor::full([4], 3.0));
/// assert_eq!(running.snapshot().item()?, 1.5);
/// # Ok::<(), Error>(())
/// ```
pub struct Buffer(pub(crate) Arc<Store>);

impl Tensor {
    /// A store's present value.
    #[track_caller]
    pub(crate) fn snapshot_of(store: &Store) -> Tensor {
        Tensor::holding(store, store.content())
    }

    /// Several stores' values at one moment.
    #[track_caller]
    pub(crate) fn snapshots_of(stores: &[&Store]) -> Vec<Tensor> {
        let mut snapshots = Vec::with_capacity(stores.len());
        for (store, content) in stores.iter().zip(Store::contents(stores)) {
            snapshots.push(Tensor::holding(store, content));
        }
        snapshots
    }

    #[track_caller]
    fn holding(store: &Store, content: Option<Result<Storage>>) -> Tensor {
        match content {
            Some(content) => {
                if let Ok(storage) = &content {
                    storage.keep_at(std::panic::Location::caller());
                }
                Tensor::from_storage(store.meta, content)
            }
            None => Tensor::filled(
                "snapshot",
                Fill::Constant(Literal::Int(0), store.meta.dtype),
                &store.meta.shape,
            ),
        }
    }

    /// This tensor's data as `dtype` on `place`.
    #[track_caller]
    pub(crate) fn storage_as(&self, dtype: DType, place: Place) -> Result<Storage> {
        let converted = Tensor::compute("to_dtype", &[self.input()], &mut |_, x| {
            smallvec![x[0].cast(dtype)]
        })
        .remove(0);
        device::moved(&converted.promise.force()?, place, Location::caller())
    }
}

#[track_caller]
fn set(store: &Store, tensor: &Tensor) {
    blame("set", || {
        if tensor.meta.shape != store.meta.shape {
            mistake!(
                "a tensor of shape {:?} cannot replace one of shape {:?}",
                tensor.meta.shape,
                store.meta.shape
            );
        }
    });
    match tensor.storage_as(store.meta.dtype, store.place()) {
        Ok(storage) => store.set(storage),
        Err(error) => Device::at(store.place()).park(error.noting(format_args!(
            "`set` at {} has changed nothing.",
            Location::caller()
        ))),
    }
}

macro_rules! state {
    ($name:ident) => {
        impl $name {
            /// Starts with this tensor's value, on its device.
            #[track_caller]
            pub fn new(tensor: impl AsRef<Tensor>) -> Self {
                let tensor = tensor.as_ref();
                $name(Store::new(
                    MemoryKind::Weights,
                    tensor.meta,
                    Some(tensor.promise.force()),
                    Location::caller(),
                ))
            }

            /// The present value, which later updates never change.
            #[track_caller]
            pub fn snapshot(&self) -> Tensor {
                Tensor::snapshot_of(&self.0)
            }

            /// Replaces the value, keeping the type and the device. If that fails, the old value
            /// stays and this thread's next step or read returns the error.
            ///
            /// # Panics
            /// If the shape differs.
            #[track_caller]
            pub fn set(&self, tensor: impl AsRef<Tensor>) {
                set(&self.0, tensor.as_ref());
            }

            /// Another handle to the same state. A module names, moves and trains it once.
            pub fn share(&self) -> Self {
                $name(self.0.clone())
            }

            /// The size of each dimension.
            pub fn shape(&self) -> &[usize] {
                &self.0.meta.shape
            }

            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                self.0.meta.dtype
            }

            /// Where the value is.
            pub fn device(&self) -> Device {
                Device::at(self.0.place())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(
                    f,
                    "{}({:?} on {})",
                    stringify!($name),
                    self.0.meta,
                    self.device()
                )
            }
        }
    };
}
state!(Param);
state!(Buffer);

impl Param {
    /// A frozen parameter gets no gradient, so optimizers leave it alone.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, Ordering::Relaxed);
        if frozen {
            self.0.career.note_freezing();
        }
    }

    /// Whether it is frozen.
    pub fn is_frozen(&self) -> bool {
        self.0.frozen.load(Ordering::Relaxed)
    }
}
