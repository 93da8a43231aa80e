//! Neural-network training where no graph outlives its step.
//!
//! ```
//! use stepscope::prelude::*;
//!
//! #[train_step]
//! fn train_epoch(model: &nn::Linear, opt: &mut AdamW, data: &[(Tensor, Tensor)]) -> Result<f32> {
//!     let mut total = Mean::default();
//!     for (x, y) in data {
//!         let loss = model.forward(&step.input(x)).mse(y);
//!         opt.step(loss.backward())?;
//!         total += &loss; // detached here; `history.push(loss)` would not compile
//!     } // everything that the step made is gone here
//!     total.value()
//! }
//!
//! let model = nn::Linear::new(3, 1);
//! let data = [(Tensor::randn([8, 3]), Tensor::ones([8, 1]))];
//! train_epoch(&model, &mut AdamW::new(&model, 1e-2), &data)?;
//! # Ok::<(), Error>(())
//! ```

// The derive names this crate as its users do.
extern crate self as stepscope;

#[doc(hidden)]
#[path = "macro_support/mod.rs"]
pub mod __private;
mod autodiff;
mod backend;
mod checkpoint;
mod cluster;
mod compile;
pub mod data;
mod device;
mod distributed;
mod engine;
mod error;
mod execute;
mod explain;
mod fit;
mod graph;
mod inspect;
mod io;
mod memory;
pub mod nn;
mod ops;
mod optim;
mod random;
mod report;
mod settings;
mod sorting;
mod step;
mod tensor;
#[cfg(test)]
mod tests;

#[doc(hidden)]
pub use __private::bounds::*;
pub use backend::Check;
pub use checkpoint::Checkpoint;
pub use device::{Device, Precision};
pub use distributed::World;
pub use dtype::{DType, Element, Number, bf16};
pub use error::{Error, ErrorKind, Result};
pub use explain::{Cause, Checkup, Diagnosis, Finding, Memory, Plan, PlanOutcome, doctor};
pub use inspect::{Statistics, Summary};
pub use io::TensorBoard;
pub use kernel::Quantization;
pub use memory::{Choice, Holder, Holders, MemoryKind, PlannedValue, Saving};
pub use nn::{LoadReport, Lora, Module, State, Weights};
pub use ops::{
    Conv, CrossEntropy, CudaKernel, GridSample, Interpolation, Loss, Mask, Ops, Padding, Pool,
    Reduce, Reduction, Subscript,
};
pub use optim::{
    Adafactor, Adam, AdamW, GradSum, Group, Muon, Optimizer, Plateau, RmsProp, Schedule, Sgd,
};
pub use shape::{Dim, Dims};
pub use step::{Assignable, CustomOp, Grads, Mean, Operand, Sample, Step, Substitute, Var};
use stepscope_kernels::{dtype, kernel, shape};
pub use stepscope_macros::{Module, eval_step, train_step};
pub use tensor::{Buffer, Param, Tensor};

/// All that a training program usually needs: `use stepscope::prelude::*;`.
pub mod prelude {
    #[doc(hidden)]
    pub use crate::__private::{methods::*, step};
    pub use crate::{
        Adafactor, Adam, AdamW, Buffer, Checkpoint, Conv, CrossEntropy, CustomOp, DType, Device,
        Error, ErrorKind, GradSum, Grads, GridSample, Group, Interpolation, Lora, Loss, Mask, Mean,
        Module, Muon, Ops, Optimizer, Padding, Param, Pool, Precision, Quantization, Reduce,
        Reduction, Result, RmsProp, Schedule, Sgd, State, Step, Tensor, Var, Weights, World,
        eval_step, nn, train_step,
    };
}
