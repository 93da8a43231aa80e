//! The weights of the large models.

use stepscope::prelude::*;

/// With a deviation of 0.02. They are uniform, which a GPU draws itself.
pub fn random(shape: &[usize]) -> Param {
    Param::new(nn::init::uniform(shape, 0.02 * 3_f64.sqrt()))
}
