//! Values that live outside steps: tensors, parameters and buffers.

mod create;
mod display;
mod forming;
mod param;
mod read;

use std::{fmt, panic::Location, sync::Arc};

use smallvec::SmallVec;

pub(crate) use create::Fill;
pub(crate) use forming::{WORTH_DEFERRING, formed, random_keys};
pub use param::{Buffer, Param};
pub(crate) use read::{elements, single};

use crate::{
    device::{self, Device},
    dtype::{DType, Element},
    engine::{Context, Core, Input, Promise, RecordOp},
    error::{Result, blame, mistake},
    memory::{Place, Storage, filled},
    shape::Meta,
};

/// An immutable value with no history. It starts on the CPU, and a clone shares its data.
///
/// Its [ops](crate::Ops) run at once. If one fails, as when memory runs out, its result holds the
/// error, and so does whatever is computed from that; reading it returns the error.
///
/// ```
/// use stepscope::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 4.0], [2, 2]);
/// let y = x.matmul(&x) + 1.0;
/// assert_eq!(y.to_vec::<f32>()?, [8.0, 11.0, 16.0, 23.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) meta: Meta,
    pub(crate) promise: Arc<Promise>,
}

impl Tensor {
    pub(crate) fn from_storage(meta: Meta, storage: Result<Storage>) -> Self {
        Tensor {
            meta,
            promise: Promise::settled(storage),
        }
    }

    pub(crate) fn input(&self) -> Input<'_> {
        Input::Tensor(&self.promise, self.meta)
    }

    /// Runs an op at once.
    #[track_caller]
    pub(crate) fn compute(
        name: &str,
        inputs: &[Input],
        op: &mut RecordOp,
    ) -> SmallVec<[Tensor; 1]> {
        Tensor::compute_in(Context::here(), name, inputs, op)
    }

    #[track_caller]
    pub(crate) fn compute_in(
        context: Context,
        name: &str,
        inputs: &[Input],
        op: &mut RecordOp,
    ) -> SmallVec<[Tensor; 1]> {
        let core = Core::new(false, context.site);
        let nodes = blame(name, || core.record(context, inputs, op));
        let mut results: SmallVec<_> = nodes
            .iter()
            .map(|node| Tensor {
                meta: node.meta,
                promise: core.export(context, *node),
            })
            .collect();
        if let Some(error) = core.finish() {
            results.iter_mut().for_each(|result: &mut Tensor| {
                result.promise = Promise::settled(Err(error.clone()))
            });
        }
        results
    }

    /// A tensor of `data`, in row-major order. Its type is that of the elements, and Rust reads a
    /// bare `1.0` as an `f64`. Layers with f32 weights take such a batch as f32.
    ///
    /// # Panics
    /// If the shape has another number of elements.
    #[track_caller]
    pub fn from_vec<T: Element>(data: Vec<T>, shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::from_slice(&data, shape)
    }

    /// As [`Tensor::from_vec`], from borrowed data.
    #[track_caller]
    pub fn from_slice<T: Element>(data: &[T], shape: impl AsRef<[usize]>) -> Tensor {
        let shape = shape.as_ref();
        let meta = blame("from_vec", || {
            let meta = Meta::new(shape, T::DTYPE);
            if meta.shape.numel() != data.len() {
                mistake!(
                    "{} elements do not fill shape {shape:?}, which has {}",
                    data.len(),
                    meta.shape.numel()
                );
            }
            meta
        });
        Tensor::from_storage(
            meta,
            device::write_bytes(Place::Cpu, bytemuck::cast_slice(data), Location::caller()),
        )
    }

    /// An f32 with no dimensions.
    #[track_caller]
    pub fn scalar(value: f32) -> Tensor {
        Tensor::from_slice(&[value], [])
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.meta.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.meta.dtype
    }

    /// Where the data is.
    pub fn device(&self) -> Device {
        self.promise.device()
    }

    /// The same value on `device`. Steps copy their inputs by themselves, so this is only for data
    /// that should stay there.
    #[track_caller]
    pub fn to(&self, device: &Device) -> Result<Tensor> {
        let storage = device::moved(&self.storage()?, device.place(), Location::caller())?;
        self.require_sound()?;
        device.take_parked()?;
        Ok(Tensor::from_storage(self.meta, Ok(storage)))
    }

    /// The data, for a call that returns any failure to the user.
    pub(crate) fn storage(&self) -> Result<Storage> {
        self.promise.force().map_err(|error| error.delivered())
    }

    /// For after a wait for the device, which may have shown that the work behind the data failed.
    fn require_sound(&self) -> Result<()> {
        self.storage().map(drop)
    }

    /// Shows the data to `read`, after copying it to the host if it is on a GPU.
    pub(crate) fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let storage = self.storage()?;
        if let Some(bytes) = storage.host_bytes() {
            return read(bytes);
        }
        let mut bytes = filled(0, self.meta.bytes())?;
        device::read_bytes(&storage, &mut bytes)?;
        self.require_sound()?;
        read(&bytes)
    }

    /// The only element, as an `f32`.
    ///
    /// # Panics
    /// If there is not exactly one.
    #[track_caller]
    pub fn item(&self) -> Result<f32> {
        single(self.meta);
        Ok(self.to_vec::<f32>()?[0])
    }

    /// The elements, in row-major order. They are converted if `T` is a float, or an integer type
    /// that holds them all; anything else is an error.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let storage = self.storage()?;
        let values = elements(&storage, self.meta, Location::caller())?;
        self.require_sound()?;
        Device::at(storage.pool.place).take_earlier_failure()?;
        Ok(values)
    }
}

/// The scalar zero, to start a sum from.
impl Default for Tensor {
    #[track_caller]
    fn default() -> Self {
        Tensor::scalar(0.0)
    }
}

impl From<&Tensor> for Tensor {
    fn from(tensor: &Tensor) -> Tensor {
        tensor.clone()
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Tensor {
        self
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Tensor({:?} on {})", self.meta, self.device())
    }
}
