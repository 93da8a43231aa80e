//! The ops, written once for `Var` and `Tensor`. `methods` lists them; its neighbours compose them.

mod apply;
mod arithmetic;
mod attention;
mod conv;
mod cuda_kernel;
mod division;
mod einsum;
mod fill;
mod index;
mod interpolate;
mod layout;
mod loss;
mod math;
mod methods;
mod norm;
mod order;
mod pad;
mod pointwise;
mod pool;
mod random;
mod spatial;
mod subscript;

pub(crate) use apply::{Value, op, op1, op2};
pub use attention::Mask;
pub(crate) use attention::Packing;
pub use conv::Conv;
pub use cuda_kernel::CudaKernel;
pub use interpolate::Interpolation;
pub use loss::{CrossEntropy, Reduction};
pub(crate) use math::lerp;
pub use methods::Ops;
pub use pad::Padding;
pub use pointwise::Loss;
pub use pool::Pool;
pub(crate) use spatial::Sizes;
pub use subscript::Subscript;
