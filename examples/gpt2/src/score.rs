//! How well a model predicts a text.

use stepscope::prelude::*;

use crate::model::Gpt2;

/// The mean loss of every token but the first. The model starts afresh after each `window` tokens.
#[eval_step]
pub fn score(model: &Gpt2, tokens: &[i64], window: usize) -> Result<f32> {
    let mut total = Mean::default();
    for start in (0..tokens.len() - 1).step_by(window) {
        let row = &tokens[start..tokens.len().min(start + window + 1)];
        let loss = model.loss(&step.input(Tensor::from_slice(row, [1, row.len()])));
        total.add(loss, row.len() - 1);
    }
    total.value()
}
