//! Continuing a prompt, a token at a time.

use stepscope::prelude::*;

use crate::{
    cache::Cache,
    common::{self, Outcome},
    model::Gpt2,
};

#[derive(Clone, Copy, clap::Args)]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.8, value_parser = common::non_negative)]
    pub temperature: f64,
    /// Draw from only this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub top_k: usize,
    /// Draw from only the fewest likeliest tokens that have this much probability
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = probability)]
    pub top_p: f64,
}

fn probability(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|p| (0.0..=1.0).contains(p));
    number.ok_or("expected a number from 0 to 1")
}

impl Sampling {
    /// The token that a uniform `draw` in `[0, 1)` falls on.
    pub fn pick(&self, logits: &[f32], draw: f64) -> usize {
        let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let mut tokens = Vec::from_iter(0..logits.len());
        let kept = if self.temperature == 0.0 {
            1
        } else {
            self.top_k
        };
        if (1..tokens.len()).contains(&kept) {
            tokens.select_nth_unstable_by(kept, likelier);
            tokens.truncate(kept);
        }
        if let [only] = tokens[..] {
            return only;
        }
        tokens.sort_unstable_by(likelier);
        let (best, mut total) = (logits[tokens[0]], 0.0);
        let sums = Vec::from_iter(tokens.iter().map(|token| {
            total += (f64::from(logits[*token] - best) / self.temperature).exp();
            total
        }));
        let last = sums.partition_point(|sum| *sum < self.top_p * total);
        tokens[sums[..last].partition_point(|sum| *sum <= draw * sums[last])]
    }
}

/// Up to `count` tokens that follow `prompt`, ending early where the model ends the text.
pub fn generate(
    model: &Gpt2,
    device: &Device,
    prompt: &[i64],
    count: usize,
    sampling: Sampling,
) -> Outcome<Vec<i64>> {
    let (context, bar) = (
        model.config.n_positions,
        indicatif::ProgressBar::new(count as u64),
    );
    let mut cache = Cache::new(&model.config, context.min(prompt.len() + count), device)?;
    let mut tokens = prompt.to_vec();
    let mut unread = prompt.len().min(context);
    for _ in 0..count {
        if cache.is_full() {
            // Positions are absolute, so the cache cannot slide: it starts again, half full.
            cache.clear();
            unread = context.div_ceil(2);
        }
        let logits = cache.feed(model, &tokens[tokens.len() - unread..])?;
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err("the model's logits are not finite, so its weights are damaged".into());
        }
        let token = sampling.pick(&logits, Tensor::rand([]).item()?.into()) as i64;
        if model.config.ends_text(token) {
            break;
        }
        tokens.push(token);
        unread = 1;
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(tokens.split_off(prompt.len()))
}
