//! Values inside a step.

use std::{fmt, marker::PhantomPinned};

use smallvec::smallvec;

use super::{Argument, Grads, Step, ToArgument};
use crate::{
    autodiff::{Expr, Leaf, Node, Walk},
    dtype::{DType, Element},
    error::{Error, Result, blame, mistake},
    tensor::{self, Param, Tensor},
};

/// A value inside step `'s`, with its history. It borrows the step and owns no data, so it cannot
/// be kept beyond the step; [`Var::detach`] gives a [`Tensor`] that can.
///
/// Most of its methods are on [`Ops`](crate::Ops).
///
/// ```
/// use stepscope::prelude::*;
///
/// fn penalty<'s>(x: &Var<'s>) -> Var<'s> {
///     (x.norm() - 1.0).sqr()
/// }
///
/// #[eval_step]
/// fn score(x: &Tensor) -> Result<f32> {
///     penalty(&step.input(x)).item()
/// }
/// assert_eq!(score(&Tensor::full([4], 2.0))?, 9.0);
/// # Ok::<(), Error>(())
/// ```
pub struct Var<'s> {
    step: &'s Step,
    /// Held once.
    pub(crate) node: Node,
    /// Lets the macros' probes find a `Var` inside a user's type.
    _mark: PhantomPinned,
}

impl<'s> Var<'s> {
    /// Takes over a hold on `node`.
    pub(crate) fn adopt(step: &'s Step, node: Node) -> Self {
        Var {
            step,
            node,
            _mark: PhantomPinned,
        }
    }

    /// The step that this value belongs to.
    pub fn step(&self) -> &'s Step {
        self.step
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.node.meta.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.node.meta.dtype
    }

    /// The value alone, which may outlive the step. It is computed when it is read or the step ends.
    #[track_caller]
    pub fn detach(&self) -> Tensor {
        let context = self.step.context();
        Tensor {
            meta: self.node.meta,
            promise: blame("detach", || self.step.core.export(context, self.node)),
        }
    }

    /// The same value with no history, still inside the step.
    pub fn stop_grad(&self) -> Self {
        let node = Node {
            tape: None,
            ..self.node
        };
        self.step.core.retain(&node);
        Var::adopt(self.step, node)
    }

    /// The same value as the start of a new history, to differentiate by with [`Var::grad`].
    #[track_caller]
    pub fn watched(&self) -> Self {
        let watched = self.step.record("watch", &[self.argument()], &mut |_, x| {
            if !x[0].dtype().is_float() {
                mistake!(
                    "only floats have derivatives, and this is {:?}",
                    x[0].meta()
                );
            }
            smallvec![x[0].leaf(Leaf::Watched)]
        });
        { watched }.remove(0)
    }

    #[track_caller]
    pub(super) fn read<T: Element>(&self) -> Result<Vec<T>> {
        let site = std::panic::Location::caller();
        self.step.note_read();
        self.step.core.read(self.node, |storage| {
            tensor::elements(storage, self.node.meta, site)
        })
    }

    /// The only element, as an `f32`. This runs what the value needs, and waits for it.
    ///
    /// # Panics
    /// If there is not exactly one.
    #[track_caller]
    pub fn item(&self) -> Result<f32> {
        tensor::single(self.node.meta);
        Ok(self.to_vec::<f32>()?[0])
    }

    /// The elements, as [`Tensor::to_vec`] gives them.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read().map_err(Error::delivered)
    }

    /// The only element, for `number += var`. A failure adds nothing, and is the step's to report.
    #[track_caller]
    pub(crate) fn read_for_sum<T: Element>(&self) -> T {
        tensor::single(self.node.meta);
        self.read().map_or(T::default(), |values| values[0])
    }

    /// For `tensor += var` and `tensor -= var`.
    #[track_caller]
    pub(crate) fn add_detached_to(&self, sum: &mut Tensor, subtract: bool) {
        // The sum keeps an earlier step's failure for its reader. This step need not fail too.
        if sum.promise.has_failed() {
            return;
        }
        let total = self.step.record(
            "+=",
            &[Argument::Tensor(sum), self.argument()],
            &mut |_, x| {
                smallvec![if subtract {
                    x[0] - x[1].untracked()
                } else {
                    x[0] + x[1].untracked()
                }]
            },
        );
        *sum = total[0].detach();
    }

    /// The derivative of this scalar by `x`. It has history, so derivatives of any order are
    /// ordinary code, and it spends none.
    ///
    /// # Panics
    /// If this is not a single float, or was not computed from `x`, or `x` has no history.
    #[track_caller]
    pub fn grad(&self, x: &Var) -> Self {
        self.derivatives("grad", &[self.argument(), x.argument()])
            .remove(0)
    }

    /// The derivatives of the first argument by each of the others.
    #[track_caller]
    fn derivatives(&self, name: &str, arguments: &[Argument]) -> Vec<Self> {
        let start = &mut |x: &[Expr]| Walk::to_values(x[0], &x[1..]);
        self.step
            .differentiate(name, arguments, start, &mut |walk, x| {
                walk.gradients(&x[1..])
            })
    }

    /// The derivatives of this scalar by those of `params` that it reaches, with their history.
    #[track_caller]
    pub(crate) fn grads_of(&self, params: Vec<Param>) -> Grads<'s> {
        let arguments = Vec::from_iter(
            std::iter::once(self.argument()).chain(params.iter().map(Param::argument)),
        );
        self.step.scratch.borrow_mut().conduct.has_trained = true;
        let mut reached = Vec::new();
        self.step.record("grads", &arguments, &mut |_, x| {
            reached = x[0].reaches(&x[1..]);
            if !reached.contains(&true) {
                mistake!("this value was computed from none of these parameters. They have history only in a train step, and when not frozen");
            }
            smallvec![]
        });
        let params = Vec::from_iter(
            params
                .iter()
                .zip(reached)
                .filter(|(_, reached)| *reached)
                .map(|(param, _)| param.share()),
        );
        let arguments = Vec::from_iter(
            std::iter::once(self.argument()).chain(params.iter().map(Param::argument)),
        );
        let gradients = self.derivatives("grads", &arguments);
        let mut grads = Grads::new(self.step, params.into_iter().zip(gradients).collect());
        grads.has_history = true;
        grads
    }

    /// The gradient of this scalar for each parameter that it reaches. Those that nothing reads are
    /// never computed.
    ///
    /// # Panics
    /// If this is not a single float, or an earlier `backward` has spent part of its history.
    #[track_caller]
    pub fn backward(&self) -> Grads<'s> {
        self.step.scratch.borrow_mut().conduct.has_trained = true;
        let (start, mut ids) = (&mut |x: &[Expr]| Walk::to_params(x[0]), Vec::new());
        let gradients =
            self.step
                .differentiate("backward", &[self.argument()], start, &mut |walk, x| {
                    let gradients;
                    (ids, gradients) = walk.spend(x[0]).into_iter().unzip();
                    gradients
                });
        let params = self.step.core.tracked(&ids).into_iter().map(Param);
        Grads::new(self.step, params.zip(gradients).collect())
    }
}

impl Clone for Var<'_> {
    fn clone(&self) -> Self {
        self.step.core.retain(&self.node);
        Var::adopt(self.step, self.node)
    }
}

impl Drop for Var<'_> {
    fn drop(&mut self) {
        self.step.core.release(&self.node);
    }
}

/// As a [`Tensor`] prints. This runs what the value needs, and waits for it.
impl fmt::Display for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.detach().fmt(f)
    }
}

impl fmt::Debug for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let history = if self.node.tape.is_some() {
            ", with history"
        } else {
            ""
        };
        write!(f, "Var({:?}{history})", self.node.meta)
    }
}
