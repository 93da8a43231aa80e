//! How an op reaches a step's graph, or runs at once on tensors.

use std::borrow::Borrow;

use smallvec::{SmallVec, smallvec};

use crate::{
    autodiff::Expr,
    engine::{Input, RecordOp, Recording},
    error::{blame, mistake},
    shape::Meta,
    step::{Argument, ToArgument, Var, innermost_is_training},
    tensor::Tensor,
};

/// A `Var` or a `Tensor`.
pub(crate) trait Value: Clone + ToArgument {
    fn meta(&self) -> &Meta;

    /// Whether dropout at this rate applies.
    #[track_caller]
    fn in_training(&self, rate: f64) -> bool;

    #[track_caller]
    fn apply(&self, name: &str, arguments: &[Argument], op: &mut RecordOp) -> SmallVec<[Self; 1]>;
}

impl Value for Var<'_> {
    fn meta(&self) -> &Meta {
        &self.node.meta
    }

    fn in_training(&self, rate: f64) -> bool {
        rate > 0.0 && self.step().drops()
    }

    fn apply(&self, name: &str, arguments: &[Argument], op: &mut RecordOp) -> SmallVec<[Self; 1]> {
        self.step().record(name, arguments, op)
    }
}

impl Value for Tensor {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn in_training(&self, rate: f64) -> bool {
        blame("dropout", || match innermost_is_training() {
            None if rate > 0.0 => mistake!(
                "outside any step, a `Tensor` is neither in training nor in evaluation. Call this inside a \
                 step, or drop in any case with `&x * Tensor::rand(x.shape()).ge(rate) / (1.0 - rate)`"
            ),
            mode => mode == Some(true),
        })
    }

    fn apply(&self, name: &str, arguments: &[Argument], op: &mut RecordOp) -> SmallVec<[Self; 1]> {
        let mut inputs = SmallVec::<[Input; 4]>::new();
        for argument in arguments {
            inputs.push(match argument {
                Argument::Number(number) => Input::Number(*number),
                Argument::Tensor(tensor) => tensor.input(),
                _ => panic!("{name} on a `Tensor` takes only tensors and numbers. Bring it into the step with `step.input(..)`"),
            });
        }
        Tensor::compute(name, &inputs, op)
    }
}

/// An op with any operands, on the step or device of `value`.
#[track_caller]
pub(crate) fn op<V: Value>(
    value: &V,
    name: &str,
    arguments: &[Argument],
    mut op: impl for<'r> FnMut(&Recording<'r>, &[Expr<'r>]) -> Expr<'r>,
) -> V {
    value
        .apply(name, arguments, &mut |recording, operands| {
            smallvec![op(recording, operands)]
        })
        .pop()
        .expect("it has one result")
}

#[track_caller]
pub(crate) fn op1<V: Value>(
    x: &V,
    name: &str,
    mut unary: impl for<'r> FnMut(Expr<'r>) -> Expr<'r>,
) -> V {
    op(x, name, &[x.argument()], |_, x| unary(x[0]))
}

#[track_caller]
pub(crate) fn op2<V: Value>(
    x: &V,
    name: &str,
    other: Argument,
    mut binary: impl for<'r> FnMut(Expr<'r>, Expr<'r>) -> Expr<'r>,
) -> V {
    op(x, name, &[x.argument(), other], |_, x| binary(x[0], x[1]))
}

/// An op with several results.
#[track_caller]
pub(crate) fn parts<V: Value>(
    x: &V,
    name: &str,
    mut split: impl for<'r> FnMut(Expr<'r>) -> Vec<Expr<'r>>,
) -> Vec<V> {
    x.apply(name, &[x.argument()], &mut |_, x| split(x[0]).into())
        .into_vec()
}

/// An op with two results.
#[track_caller]
pub(crate) fn pair<V: Value>(
    x: &V,
    name: &str,
    both: impl for<'r> FnMut(Expr<'r>) -> Vec<Expr<'r>>,
) -> (V, V) {
    let mut both = parts(x, name, both);
    (both.remove(0), both.remove(0))
}

/// An op on a list of values.
#[track_caller]
pub(crate) fn join<V: Value>(
    parts: &[impl Borrow<V>],
    name: &str,
    mut join: impl for<'r> FnMut(&[Expr<'r>]) -> Expr<'r>,
) -> V {
    let arguments = Vec::from_iter(parts.iter().map(|part| part.borrow().argument()));
    let first = blame(name, || {
        parts
            .first()
            .unwrap_or_else(|| mistake!("it needs at least one value"))
    });
    op(first.borrow(), name, &arguments, |_, parts| join(parts))
}
