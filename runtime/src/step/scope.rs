//! Changes to a step that last for one closure.

use std::{borrow::Borrow, mem, sync::atomic::Ordering};

use smallvec::smallvec;

use super::{Step, ToArgument, Var};
use crate::{error::mistake, tensor::Param};

/// A parameter and the value that stands in for it: a pair of a [`Param`] and a [`Var`], each owned
/// or borrowed, or a reference to such a pair.
pub trait Substitute<'s> {
    #[doc(hidden)]
    fn parts(&self) -> (&Param, &Var<'s>);
}

impl<'s, P: Borrow<Param>, V: Borrow<Var<'s>>> Substitute<'s> for (P, V) {
    fn parts(&self) -> (&Param, &Var<'s>) {
        (self.0.borrow(), self.1.borrow())
    }
}

impl<'s, S: Substitute<'s>> Substitute<'s> for &S {
    fn parts(&self) -> (&Param, &Var<'s>) {
        (**self).parts()
    }
}

/// Runs its closure when dropped, so that a panic undoes a change too.
struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Step {
    /// Runs `body` with layers in training mode or not: off for a frozen teacher, on for dropout at
    /// eval. History is recorded as the step itself decides; cut it with [`Var::stop_grad`].
    pub fn with_training<T>(&self, on: bool, body: impl FnOnce() -> T) -> T {
        let set = |on| {
            self.mode
                .in_force(|mode| mode.training.swap(on, Ordering::Relaxed))
        };
        let before = set(on);
        let _undo = Undo(|| _ = set(before));
        body()
    }

    /// Runs `body` with values standing in for parameters, in every layer that uses them.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// // One inner step of MAML: the outer gradient flows through it.
    /// #[train_step(call)]
    /// fn adapt(model: &nn::Linear, opt: &mut Sgd, x: &Tensor, y: &Tensor) -> Result<()> {
    ///     let loss = || model.forward(&step.input(x)).mse(y);
    ///     let grads = loss().grads(model);
    ///     let fast = grads.iter().map(|(param, grad)| (param, step.param(param) - grad * 0.1));
    ///     opt.step(step.with_params(fast, loss).backward())
    /// }
    /// # let model = nn::Linear::new(2, 1);
    /// # adapt(&model, &mut Sgd::new(&model, 0.1), &Tensor::ones([3, 2]), &Tensor::ones([3, 1]))?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If a value's shape is not its parameter's.
    #[track_caller]
    pub fn with_params<'s, T>(
        &'s self,
        substitutes: impl IntoIterator<Item = impl Substitute<'s>>,
        body: impl FnOnce() -> T,
    ) -> T {
        let mut held = Vec::new();
        for substitute in substitutes {
            let (param, value) = substitute.parts();
            let checked = self.record("with_params", &[value.argument()], &mut |_, value| {
                if *value[0].shape() != *param.shape() {
                    mistake!(
                        "a value of shape {:?} cannot stand in for a parameter of shape {:?}",
                        value[0].shape(),
                        param.shape()
                    );
                }
                smallvec![value[0]]
            });
            held.extend(checked.into_iter().map(|value| (param.0.id, value)));
        }
        let mut before = self.scratch.borrow().substitutes.clone();
        self.scratch
            .borrow_mut()
            .substitutes
            .extend(held.iter().map(|(id, value)| (*id, value.node)));
        let _undo = Undo(|| self.scratch.borrow_mut().substitutes = mem::take(&mut before));
        body()
    }

    /// Runs `body` once, but keeps none of the values inside it for the backward pass, which
    /// computes them again. Results do not change, dropout's included.
    ///
    /// A step that does not fit recomputes by itself, so this only chooses where.
    pub fn checkpoint<T>(&self, body: impl FnOnce() -> T) -> T {
        let outer = self.scratch.borrow().checkpoint;
        if outer == 0 {
            let mut scratch = self.scratch.borrow_mut();
            scratch.checkpoints_so_far += 1;
            scratch.checkpoint = scratch.checkpoints_so_far;
        }
        let _undo = Undo(|| self.scratch.borrow_mut().checkpoint = outer);
        body()
    }
}
