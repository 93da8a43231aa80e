//! Timing a job, or planning its memory. `bench/peer/measure.py` times PyTorch the same way.

use std::time::Instant;

use serde_json::{Value, json};
use stepscope::prelude::*;

use crate::job::Job;

pub fn time(device: &Device, mut job: Job, warmup: usize, steps: usize) -> Result<Value> {
    let read = |loss: Option<Tensor>| loss.map(|loss| loss.item()).transpose();
    device.synchronize()?;
    let start = Instant::now();
    let first_loss = read((job.step)(0)?)?;
    device.synchronize()?;
    let first_step_s = start.elapsed().as_secs_f64();
    println!("{} parameters on {device}", job.params);
    println!(
        "the first step took {first_step_s:.2} s\n{}",
        device.memory()
    );

    // What making the model took is not the step's memory.
    device.empty_cache();
    device.reset_peak();
    for number in 1..warmup {
        (job.step)(number)?;
    }
    device.synchronize()?;

    let (start, mut loss) = (Instant::now(), None);
    let ms_each = || start.elapsed().as_secs_f64() * 1e3 / steps as f64;
    for number in warmup..warmup + steps {
        loss = (job.step)(number)?;
    }
    let host_ms = ms_each();
    device.synchronize()?;
    let (step_ms, last_loss, memory) = (ms_each(), read(loss)?, device.memory());

    println!("then {step_ms:.3} ms a step");
    if let Some((first, last)) = first_loss.zip(last_loss) {
        println!("the loss went from {first:.4} to {last:.4}");
    }
    println!("{memory}");
    Ok(json!({
        "device": device.to_string(),
        "params": job.params,
        "first_step_s": first_step_s,
        "step_ms": step_ms,
        "host_ms": host_ms,
        "peak_allocated": memory.peak_allocated,
        "peak_reserved": memory.peak_reserved,
        "peak_host": memory.peak_host,
        "first_loss": first_loss,
        "last_loss": last_loss,
    }))
}

pub fn plan(device: &Device, build: impl Fn() -> Result<Job>) -> Result<Value> {
    let mut params = 0;
    let plan = device.plan(|| {
        let mut job = build()?;
        params = job.params;
        // The second step is the first to begin with the optimizer's state.
        (0..2).try_for_each(|number| (job.step)(number).map(drop))
    })?;
    println!("{params} parameters\n{plan}");
    Ok(
        json!({"params": params, "planned_peak": plan.peak, "floor": plan.floor, "host": plan.host, "slowdown": plan.slowdown}),
    )
}
