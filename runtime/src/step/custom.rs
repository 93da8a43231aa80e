//! Ops with a gradient of the user's own, and host code for them to call.

use std::{borrow::Borrow, sync::Arc};

use smallvec::smallvec;

use super::{Argument, Step, ToArgument, Var};
use crate::{
    dtype::Element,
    error::{Result, blame, mistake},
    memory::filled,
    shape::Meta,
    tensor::Tensor,
};

/// An op with its own gradient: PyTorch's `autograd.Function`.
///
/// Both methods are ordinary code on `Var`s. They may also call [`Var::on_host`] or a
/// [`CudaKernel`](crate::CudaKernel). If `backward` uses only ops that have gradients, this one has
/// derivatives of any order.
///
/// ```
/// use stepscope::prelude::*;
///
/// /// Rounds, but lets the gradient through.
/// struct StraightThrough;
///
/// impl CustomOp for StraightThrough {
///     fn forward<'s>(&self, inputs: &[Var<'s>]) -> Var<'s> {
///         inputs[0].round()
///     }
///
///     fn backward<'s>(&self, _: &[Var<'s>], _: &Var<'s>, grad: &Var<'s>) -> Vec<Option<Var<'s>>> {
///         vec![Some(grad.clone())]
///     }
/// }
///
/// #[eval_step]
/// fn slope(x: &Tensor) -> Result<f32> {
///     let x = step.watch(x);
///     StraightThrough.apply(&[&x]).sqr().grad(&x).item()
/// }
/// assert_eq!(slope(&Tensor::scalar(2.7))?, 6.0);
/// # Ok::<(), Error>(())
/// ```
pub trait CustomOp: Send + Sync + 'static {
    /// The result. The inputs come without history, and the result must have none: parameters come
    /// in as inputs.
    fn forward<'s>(&self, inputs: &[Var<'s>]) -> Var<'s>;

    /// Given the output's gradient, each input's, in its shape. `None` stands for zeros.
    fn backward<'s>(
        &self,
        inputs: &[Var<'s>],
        output: &Var<'s>,
        grad: &Var<'s>,
    ) -> Vec<Option<Var<'s>>>;

    /// Applies the op to between 1 and 12 inputs. The step keeps the op until it ends.
    #[track_caller]
    fn apply<'s>(self, inputs: &[impl Borrow<Var<'s>>]) -> Var<'s>
    where
        Self: Sized,
    {
        let inputs = Vec::from_iter(inputs.iter().map(Borrow::borrow));
        apply(
            Custom {
                name: std::any::type_name::<Self>(),
                op: Arc::new(self),
            },
            &inputs,
        )
    }
}

#[derive(Clone)]
pub(super) struct Custom {
    name: &'static str,
    op: Arc<dyn CustomOp>,
}

#[track_caller]
fn step_of<'s>(name: &str, inputs: &[&Var<'s>]) -> &'s Step {
    blame(name, || {
        inputs
            .first()
            .map_or_else(|| mistake!("it needs at least one input"), |x| x.step())
    })
}

fn arguments<'a>(result: Argument<'a>, inputs: &[&'a Var]) -> Vec<Argument<'a>> {
    [result]
        .into_iter()
        .chain(inputs.iter().map(|x| Var::argument(x)))
        .collect()
}

#[track_caller]
fn apply<'s>(custom: Custom, inputs: &[&Var<'s>]) -> Var<'s> {
    let (name, step) = (custom.name, step_of(custom.name, inputs));
    let output = custom
        .op
        .forward(&Vec::from_iter(inputs.iter().map(|x| x.stop_grad())));
    let number = step.scratch.borrow().customs.len();
    step.scratch.borrow_mut().customs.push(custom);
    let arguments = arguments(output.argument(), inputs);
    step.record(name, &arguments, &mut |_, x| {
        smallvec![x[0].custom(number, &x[1..])]
    })
    .remove(0)
}

impl Step {
    /// Asks custom op `number` for the gradients of its inputs.
    #[track_caller]
    pub(super) fn custom_gradients<'s>(
        &self,
        number: usize,
        operands: &[Var<'s>],
    ) -> Vec<Option<Var<'s>>> {
        let Custom { name, op } = self.scratch.borrow().customs[number].clone();
        let [inputs @ .., output, grad] = operands else {
            unreachable!("a question ends with the output and its gradient")
        };
        let gradients = op.backward(inputs, output, grad);
        blame(name, || {
            if gradients.len() != inputs.len() {
                mistake!(
                    "its `backward` gave {} gradients for {} inputs",
                    gradients.len(),
                    inputs.len()
                );
            }
            for (position, (gradient, input)) in gradients.iter().zip(inputs).enumerate() {
                if let Some(odd) = gradient.as_ref().filter(|x| x.shape() != input.shape()) {
                    mistake!(
                        "its `backward` gave a gradient of shape {:?} for input {position}, of shape {:?}",
                        odd.shape(),
                        input.shape()
                    );
                }
            }
        });
        gradients
    }
}

impl<'s> Var<'s> {
    /// A value of this shape, whose row-major elements start as zeros and are set by plain Rust from
    /// those of the inputs. This reads the inputs, so it waits for a GPU. If that fails, so does the
    /// step. The result has no gradient, unless a [`CustomOp`] gives it one.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// #[eval_step]
    /// fn median(x: &Tensor) -> Result<f32> {
    ///     let middle = Var::on_host(&[step.input(x)], [], |inputs: &mut [Vec<f32>], out| {
    ///         inputs[0].sort_by(f32::total_cmp);
    ///         out[0] = inputs[0][inputs[0].len() / 2];
    ///     });
    ///     middle.item()
    /// }
    /// assert_eq!(median(&Tensor::from_vec(vec![9.0_f32, 1.0, 4.0], [3]))?, 4.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn on_host<T: Element>(
        inputs: &[impl Borrow<Self>],
        shape: impl AsRef<[usize]>,
        compute: impl FnOnce(&mut [Vec<T>], &mut [T]),
    ) -> Self {
        const NAME: &str = "on_host";
        let (inputs, shape) = (
            Vec::from_iter(inputs.iter().map(Borrow::borrow)),
            shape.as_ref(),
        );
        let (step, meta) = (
            step_of(NAME, &inputs),
            blame(NAME, || Meta::new(shape, T::DTYPE)),
        );
        let read = inputs.iter().map(|x| x.read()).collect::<Result<Vec<_>>>();
        let computed = read.and_then(|mut inputs| {
            let mut output = filled(T::default(), meta.shape.numel())?;
            compute(&mut inputs, &mut output);
            Ok(output)
        });
        let result = match computed {
            Ok(output) => Tensor::from_vec(output, shape),
            Err(error) => Tensor::from_storage(meta, Err(error)),
        };
        let arguments = arguments(result.argument(), &inputs);
        step.record(NAME, &arguments, &mut |_, x| {
            smallvec![x[0].opaque(&x[1..])]
        })
        .remove(0)
    }
}
