//! What it costs to train a 12-layer transformer in a third of its usual activation memory.
//!
//! `cargo run --example recompute [DEVICE]` prints one line of JSON.

use std::time::Instant;

use stepscope::{nn::TransformerEncoderLayer, prelude::*};

const ROUNDS: usize = 5;
const WARM_UP: usize = 4;
const TIMED: usize = 4;

#[train_step]
fn train(layers: &[TransformerEncoderLayer], opt: &mut AdamW, shape: [usize; 3]) -> Result<Tensor> {
    let input = step.randn(shape);
    let output = layers
        .iter()
        .fold(input.clone(), |x, layer| layer.forward(&x, Mask::causal()));
    let loss = output.mse(input.sin());
    opt.step(loss.backward())?;
    Ok(loss.detach())
}

struct Run {
    fastest_ms: f64,
    loss: f32,
    peak_reserved: usize,
}

fn build(device: &Device, width: usize) -> Result<(Vec<TransformerEncoderLayer>, AdamW)> {
    device.seed(0);
    let layer = |_| {
        TransformerEncoderLayer::new(width, width / 64, 4 * width)
            .norm_first()
            .gelu()
    };
    let layers = Vec::from_iter((0..12).map(layer));
    layers.to(device)?;
    let opt = AdamW::new(&layers, 3e-4).clip_norm(1.0);
    Ok((layers, opt))
}

fn run(device: &Device, shape: [usize; 3], limit: Option<usize>) -> Result<Run> {
    let (layers, mut opt) = build(device, shape[2])?;
    device.set_memory_limit(limit);
    device.reset_peak();
    let (mut fastest_ms, mut loss) = (f64::INFINITY, f32::NAN);
    for number in 0..WARM_UP + TIMED {
        let start = Instant::now();
        loss = train(&layers, &mut opt, shape)?.item()?;
        if number >= WARM_UP {
            fastest_ms = fastest_ms.min(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    Ok(Run {
        fastest_ms,
        loss,
        peak_reserved: device.memory().peak_reserved,
    })
}

fn main() -> Result<()> {
    let device = std::env::args()
        .nth(1)
        .map_or_else(|| Ok(Device::best()), |name| name.parse())?;
    let (shape, precision) = match device.is_cuda() {
        true => ([16, 1024, 768], Precision::Bf16),
        false => ([8, 128, 128], Precision::F32),
    };
    device.set_precision(precision);
    let plan = device.plan(|| {
        let (layers, mut opt) = build(&device, shape[2])?;
        train(&layers, &mut opt, shape)
    })?;
    let limit = plan.peak - plan.activations + plan.activations / 3;
    // The two take turns, and the fastest step of each counts, so that other load matters least.
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        runs[0].push(run(&device, shape, None)?);
        runs[1].push(run(&device, shape, Some(limit))?);
    }
    let [usual, limited] = runs.map(|runs| {
        let fastest = runs
            .into_iter()
            .min_by(|a, b| a.fastest_ms.total_cmp(&b.fastest_ms));
        fastest.expect("there are rounds")
    });
    let results = serde_json::json!({
        "usual_activations": plan.activations,
        "limit": limit,
        "peak_reserved": [usual.peak_reserved, limited.peak_reserved],
        "step_ms": [usual.fastest_ms, limited.fastest_ms],
        "loss": [usual.loss, limited.loss],
        "time_ratio": limited.fastest_ms / usual.fastest_ms,
    });
    println!("{results}");
    Ok(())
}
