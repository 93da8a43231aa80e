//! The ops, written once for `Var` and `Tensor`. `methods` lists them; its neighbours compose them.

mod apply;
mod arithmetic;
mod attention;
mod index;
mod layout;
mod loss;
mod math;
mod methods;
mod random;

pub(crate) use apply::{Value, op, op1, op2};
pub use attention::Mask;
pub(crate) use attention::Packing;
pub use loss::{CrossEntropy, Reduction};
pub(crate) use math::lerp;
pub use methods::Ops;
