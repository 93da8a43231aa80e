//! A warm loop gains no bytes: not on the host's heap, not in the allocator, not from the driver.
//!
//! The heap's figures are the process's, so one test at a time runs every loop.

#[macro_use]
mod common;
#[path = "../examples/transformer/model.rs"]
#[allow(dead_code)]
mod model;

use std::alloc::System;

use model::{Config, Gpt};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use stepscope::prelude::*;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Enough to fill every bounded table.
const WARM_UP: usize = 2500;
const STEPS: usize = 3000;

on_both_devices!(thousands_of_steps_gain_no_bytes);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Train,
    SkipBackward,
    Eval,
}

struct Job {
    model: Gpt,
    opt: AdamW,
    mean: Mean,
}

#[train_step(if kind != Kind::Eval)]
fn run(job: &mut Job, kind: Kind, steps: usize) -> Result<f32> {
    let (mut number, mut tensor) = (0.0_f32, Tensor::scalar(0.0));
    for count in 0..steps {
        let tokens = Tensor::randint(0..7, [2, 2 + count % 3]);
        let loss = job
            .model
            .forward(&step.input(&tokens))
            .cross_entropy(&tokens);
        if kind == Kind::Train {
            job.opt.set_lr(1e-3 / (1 + count) as f64);
            job.opt.step(loss.backward())?;
        }
        job.mean += &loss;
        tensor += &loss;
        if count % 2 == 0 {
            number += &loss;
        }
    }
    Ok(number + tensor.item()?)
}

/// Bytes on the host's heap, bytes allocated and reserved, and requests to the driver.
fn usage(device: &Device) -> [usize; 4] {
    let (heap, memory) = (HEAP.stats(), device.memory());
    let live = heap.bytes_allocated - heap.bytes_deallocated;
    [
        live,
        memory.allocated,
        memory.reserved,
        memory.driver_allocations,
    ]
}

fn thousands_of_steps_gain_no_bytes(device: &Device) -> Result<()> {
    let model = Gpt::new(Config {
        layers: 1,
        heads: 2,
        width: 8,
        context: 4,
        vocabulary: 7,
        dropout: 0.1,
    });
    model.to(device)?;
    let mut job = Job {
        opt: AdamW::new(&model, 1e-3).clip_norm(1.0),
        model,
        mean: Mean::default(),
    };
    for kind in [Kind::Train, Kind::SkipBackward, Kind::Eval] {
        run(&mut job, kind, WARM_UP)?;
        run(&mut job, kind, 6)?;
        let before = usage(device);
        assert!(run(&mut job, kind, STEPS)?.is_finite());
        assert_eq!(usage(device), before, "{kind:?}");
    }
    Ok(())
}
