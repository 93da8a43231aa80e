//! A list inside a map.
use std::collections::BTreeMap;
use stepscope::prelude::*;

#[eval_step]
pub fn score(data: &[Tensor]) -> usize {
    let mut logs: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for x in data {
        let loss = step.input(x).mean();
        logs.entry("loss").or_default().push(loss);
    }
    logs.len()
}

fn main() {}
