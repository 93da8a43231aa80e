//! What ops accept as operands.

use super::{Step, Var};
use crate::{
    autodiff::Node,
    dtype::{Literal, Number},
    tensor::{Buffer, Param, Tensor},
};

#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    Number(Literal),
    Tensor(&'a Tensor),
    Var(&'a Step, &'a Node),
    /// A `factor` of a product may be taken from the parameter's bf16 copy.
    Param {
        param: &'a Param,
        factor: bool,
    },
    Buffer(&'a Buffer),
}

impl Argument<'_> {
    pub fn number(self) -> Option<Literal> {
        match self {
            Argument::Number(number) => Some(number),
            _ => None,
        }
    }
}

pub(crate) trait ToArgument {
    fn argument(&self) -> Argument<'_>;

    /// The same, as a factor of a product.
    fn factor(&self) -> Argument<'_> {
        match self.argument() {
            Argument::Param { param, .. } => Argument::Param {
                param,
                factor: true,
            },
            other => other,
        }
    }
}

/// What an op on a `T` accepts, owned or borrowed. A [`Var`] accepts a `Var`, [`Tensor`], [`Param`],
/// [`Buffer`] or number; a `Tensor` accepts a `Tensor` or number.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an operand of an op on a `{T}`",
    note = "a `Var` combines with a `Var`, `Tensor`, `Param`, `Buffer` or number, and a `Tensor` with a `Tensor` or number",
    note = "to combine a `Tensor` with a `Var` or `Param`, bring it into the step first: `step.input(&tensor)`",
    note = "if that `Tensor` comes from `.detach()`, write `.stop_grad()` there, which gives a `Var` with no history"
)]
#[allow(private_bounds)]
pub trait Operand<T>: ToArgument {}

/// What [`Step::assign`] changes: a [`Param`] or a [`Buffer`].
#[allow(private_bounds)]
pub trait Assignable: ToArgument {}

impl Assignable for Param {}
impl Assignable for Buffer {}
impl<A: Assignable> Assignable for &A {}

impl<A: ToArgument> ToArgument for &A {
    fn argument(&self) -> Argument<'_> {
        (**self).argument()
    }
}

impl<A: ToArgument> ToArgument for &mut A {
    fn argument(&self) -> Argument<'_> {
        (**self).argument()
    }
}

impl<T, A: Operand<T>> Operand<T> for &A {}
impl<T, A: Operand<T>> Operand<T> for &mut A {}

impl ToArgument for Tensor {
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}

impl ToArgument for Var<'_> {
    fn argument(&self) -> Argument<'_> {
        Argument::Var(self.step(), &self.node)
    }
}

impl ToArgument for Param {
    fn argument(&self) -> Argument<'_> {
        Argument::Param {
            param: self,
            factor: false,
        }
    }
}

impl ToArgument for Buffer {
    fn argument(&self) -> Argument<'_> {
        Argument::Buffer(self)
    }
}

impl<T> Operand<T> for Tensor {}
impl Operand<Var<'_>> for Var<'_> {}
impl Operand<Var<'_>> for Param {}
impl Operand<Var<'_>> for Buffer {}

macro_rules! numbers {
    ($($number:ty),*) => { $(
        impl ToArgument for $number {
            fn argument(&self) -> Argument<'_> {
                Argument::Number(self.literal())
            }
        }
        impl<T> Operand<T> for $number {}
    )* };
}
numbers!(f32, f64, u8, i32, i64, u32, u64, usize, isize);
