//! A step of 200,000 nodes. Recursion would overflow a new thread's stack on it, and quadratic work
//! would never end.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(it_differentiates_and_drops);

/// Each link is a product and a sum.
const LINKS: usize = 100_000;

fn chain<'s>(start: &Var<'s>, w: &Param) -> Var<'s> {
    (0..LINKS).fold(start.clone(), |x, _| x * w + 1.0)
}

#[train_step]
fn slope_by_weight(w: &Param) -> Result<Vec<f64>> {
    let end = chain(&step.scalar(0.0).to_dtype(DType::F64), w);
    end.backward().of(w).unwrap().to_vec()
}

#[train_step]
fn record_only(w: &Param) {
    chain(&step.scalar(0.0), w);
}

fn it_differentiates_and_drops(device: &Device) -> Result<()> {
    let w = Param::new(scalar_param(1.0, device)?.snapshot().to_dtype(DType::F64));
    let before = device.memory().allocated;
    let work = || {
        record_only(&w);
        slope_by_weight(&w)
    };
    let slope = std::thread::scope(|scope| scope.spawn(work).join().unwrap())?;
    // The end is 1 + w + .. + w^(LINKS - 1).
    assert_close(&slope, &[(LINKS * (LINKS - 1) / 2) as f64], 0.0);
    assert_eq!(device.memory().allocated, before);
    Ok(())
}
