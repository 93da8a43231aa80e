//! Drawing tokens from the logits of a large vocabulary.

use stepscope::prelude::*;

use crate::job::{Job, Setup};

pub type Sampler = fn(&Tensor) -> Tensor;

/// Among the 50 likeliest.
#[eval_step]
pub fn top_k(logits: &Tensor) -> Tensor {
    let (best, tokens) = step.input(logits).topk(50, -1);
    tokens
        .gather(1, best.softmax(-1).multinomial().unsqueeze(1))
        .detach()
}

/// Among the likeliest that hold nine tenths of the probability.
#[eval_step]
pub fn top_p(logits: &Tensor) -> Tensor {
    let (chances, tokens) = step.input(logits).softmax(-1).sort(-1, true);
    let kept = chances.masked_fill((chances.cumsum(-1) - &chances).gt(0.9), 0.0);
    tokens.gather(1, kept.multinomial().unsqueeze(1)).detach()
}

pub fn job(setup: &Setup, sample: Sampler) -> Result<Job> {
    let logits = (Tensor::randn([16, setup.pick(128_256, 512)]) * 3.0).to(&setup.device)?;
    let mut tokens = None;
    Ok(Job {
        params: 0,
        step: Box::new(move |_| {
            tokens.replace(sample(&logits));
            Ok(None)
        }),
    })
}
