//! Measures what the host spends on a step of the `small` transformer: recording, planning and
//! queueing it. The device is idle when each step starts, and is not waited for.
//!
//! The CPU runs kernels as they are queued, so there the same layers are made as narrow as can be.

#[path = "../examples/transformer/model.rs"]
#[allow(dead_code)]
mod model;

use std::time::Instant;

use model::{Config, Gpt};
use stepscope::prelude::*;

const CACHED_STEPS: usize = 2000;

#[train_step]
fn train(model: &Gpt, opt: &mut AdamW, total: &mut Mean, tokens: &Tensor) -> Result<()> {
    let loss = model.forward(&step.input(tokens)).cross_entropy(tokens);
    opt.step(loss.backward())?;
    *total += &loss;
    Ok(())
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() -> Result<()> {
    let device = Device::best();
    let (width, vocabulary, rows, length) = if device.is_cuda() {
        device.set_precision(Precision::Bf16);
        (128, 256, 32, 64)
    } else {
        (4, 2, 1, 2)
    };
    let model = Gpt::new(Config {
        layers: 4,
        heads: 4,
        width,
        context: 64,
        vocabulary,
        dropout: 0.0,
    });
    model.to(&device)?;
    let (mut opt, mut total) = (AdamW::new(&model, 1e-3).clip_norm(1.0), Mean::default());
    let mut microseconds = |rows: usize, length: usize| {
        let tokens = Tensor::randint(0..vocabulary as i64, [rows, length]);
        device.synchronize()?;
        let start = Instant::now();
        train(&model, &mut opt, &mut total, &tokens)?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    };
    let cached = (0..CACHED_STEPS).map(|_| microseconds(rows, length));
    let cached = median(cached.collect::<Result<_>>()?);
    let shapes = (0..8).flat_map(|more| (1..length).rev().map(move |length| (rows + more, length)));
    let new = shapes.map(|(rows, length)| microseconds(rows, length));
    let new = median(new.collect::<Result<_>>()?);
    println!(r#"{{"device": "{device}", "cached_us": {cached:.0}, "new_shape_us": {new:.0}}}"#);
    Ok(())
}
