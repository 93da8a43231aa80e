//! A running mean that never waits for the device.

use std::{fmt, ops::AddAssign, panic::Location, sync::Arc};

use super::{Argument, ToArgument, Var};
use crate::{
    autodiff::Expr,
    device::{Device, DryRun},
    dtype::{DType, Number},
    engine::{Context, Core, Input, Store, StoreRole},
    error::{Error, ErrorKind, Result, blame},
    memory::MemoryKind,
    shape::Meta,
    tensor::{self, Tensor},
};

/// What a [`Mean`] takes: a [`Var`], a [`Tensor`] or a number, owned or borrowed.
#[allow(private_bounds)]
pub trait Sample: ToArgument {}

impl Sample for Var<'_> {}
impl Sample for Tensor {}
impl<S: Sample> Sample for &S {}

macro_rules! samples {
    ($($number:ty),*) => { $(impl Sample for $number {})* };
}
samples!(f32, f64, u8, i32, i64, u32, u64, usize, isize);

/// A running mean, kept in f64 on the device so that adding to it never waits for a GPU. It keeps
/// no history, and a step that fails adds nothing.
///
/// ```
/// use stepscope::prelude::*;
///
/// let mut mean = Mean::default();
/// mean += Tensor::scalar(1.0);
/// mean.add(4.0, 2);
/// assert_eq!(mean.value()?, 3.0);
/// # Ok::<(), Error>(())
/// ```
pub struct Mean {
    /// The weighted sum, and the sum of the weights.
    sums: Arc<Store>,
    /// The same, of plain numbers.
    on_host: [f64; 2],
    /// From a tensor that held an error.
    failure: Option<Error>,
}

fn accumulate<'r>(sums: Expr<'r>, values: Expr<'r>, weight: f64) -> Expr<'r> {
    let total = if values.numel() == 1 {
        values.flat()
    } else {
        values.sum_all()
    };
    let position = sums.recorder.positions(sums.shape());
    let is_sum = position.equals(position.integer(0));
    sums + is_sum.select(
        total.cast(DType::F64) * weight,
        sums.number(weight * values.numel() as f64),
    )
}

impl Mean {
    /// A mean of nothing yet.
    #[track_caller]
    pub fn new() -> Self {
        let sums = Store::new(
            MemoryKind::Tensors,
            Meta::new(&[2], DType::F64),
            None,
            Location::caller(),
        );
        Mean {
            sums,
            on_host: [0.0; 2],
            failure: None,
        }
    }

    /// Adds every element of `x` with this weight, such as a batch's mean loss with its size.
    /// `+=` adds with a weight of 1.
    #[track_caller]
    pub fn add(&mut self, x: impl Sample, weight: impl Number) {
        self.add_argument(x.argument(), weight.literal().float());
    }

    #[track_caller]
    fn add_argument(&mut self, x: Argument, weight: f64) {
        let context = Context::here();
        let add = |core: &Arc<Core>, x| {
            core.assign(
                context,
                &self.sums,
                StoreRole::Follower,
                &[x],
                &mut |sums, x| accumulate(sums, x[0], weight),
            )
        };
        match x {
            // The mean of an empty batch is NaN, and it must count for nothing.
            _ if weight == 0.0 => {}
            Argument::Number(_) if DryRun::current().is_some() => {}
            Argument::Number(x) => {
                self.on_host = [
                    self.on_host[0] + x.float() * weight,
                    self.on_host[1] + weight,
                ]
            }
            // If the value has failed, its step has reported that.
            Argument::Var(step, node) => drop(blame("+=", || add(&step.core, Input::Node(*node)))),
            Argument::Tensor(tensor) => match tensor.promise.own_step() {
                // `loss.detach()` counts as `loss` does: without a read, and only if its step succeeds.
                Some(step) => drop(blame("+=", || add(&step, tensor.input()))),
                None => {
                    let core = Core::new(false, context.site);
                    let refused = add(&core, tensor.input()).err();
                    self.failure = self.unreported().or(refused).or(core.finish());
                }
            },
            Argument::Param { .. } | Argument::Buffer(_) => unreachable!("state is no sample"),
        }
    }

    /// A failed tensor adds nothing, and is an error only if no call has returned its failure.
    fn unreported(&self) -> Option<Error> {
        self.failure.clone().filter(|error| !error.is_delivered())
    }

    /// The weighted sum of what has been added, and the sum of the weights.
    pub(crate) fn sums(&self) -> Result<[f64; 2]> {
        self.unreported()
            .map_or(Ok(()), |error| Err(error.delivered()))?;
        let Some(storage) = self.sums.checked_content()? else {
            return Ok(self.on_host);
        };
        let sums = tensor::elements::<f64>(&storage, self.sums.meta(), self.sums.label.site)?;
        Device::at(storage.pool.place).take_earlier_failure()?;
        Ok([sums[0] + self.on_host[0], sums[1] + self.on_host[1]])
    }

    /// The mean so far. This waits for the device. It is an error if nothing has been added.
    #[track_caller]
    pub fn value(&self) -> Result<f32> {
        match self.sums()? {
            _ if DryRun::current().is_some() => Ok(1.0),
            [_, 0.0] => Err(Error::new(
                ErrorKind::Usage,
                format!(
                    "the `Mean` read at {} is empty: nothing has been added to it",
                    Location::caller()
                ),
            )),
            [sum, weight] => Ok((sum / weight) as f32),
        }
    }

    /// The weighted sum so far. This waits for the device.
    pub fn sum(&self) -> Result<f64> {
        Ok(self.sums()?[0])
    }

    /// The sum of the weights so far: with `+=`, how many elements have been added.
    pub fn weight(&self) -> Result<f64> {
        Ok(self.sums()?[1])
    }
}

impl Default for Mean {
    #[track_caller]
    fn default() -> Self {
        Mean::new()
    }
}

impl<S: Sample> AddAssign<S> for Mean {
    #[track_caller]
    fn add_assign(&mut self, x: S) {
        self.add(x, 1);
    }
}

impl fmt::Debug for Mean {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Mean").finish_non_exhaustive()
    }
}
