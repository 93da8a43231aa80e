//! Without the prelude, and with names that generated code might use.
#![forbid(unsafe_code, unused_imports, unused_variables)]
use stepscope::{Tensor, eval_step, train_step};

pub struct Result;
pub struct Err;
pub struct Detached;

#[allow(non_upper_case_globals)]
const value: f32 = 0.0;

/// The import of `eval_step` is used by a mark alone.
#[train_step]
pub fn marked(data: &[Tensor]) -> f32 {
    let mut total = value;
    #[eval_step]
    for x in data {
        total += step.input(x);
        println!("{step:?}");
    }
    total
}

pub mod unimported {
    #[stepscope::train_step]
    pub fn marked() -> bool {
        #[eval_step]
        {
            step.is_training()
        }
    }
}
