//! Launching users' kernels.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{
    backend::{
        Call,
        cuda::{
            entry::{Entry, Source},
            plan::{Grid, Parameter, Plan},
        },
    },
    kernel::Foreign,
};

/// One for each text. Those last for the whole process, so these may too.
fn source(text: &'static str) -> &'static Source {
    static SOURCES: Mutex<BTreeMap<&str, &Source>> = Mutex::new(BTreeMap::new());
    let mut sources = SOURCES.lock();
    let number = sources.len();
    sources.entry(text).or_insert_with(|| {
        let name = format!("custom source {}", number + 1).leak();
        Box::leak(Box::new(Source {
            name,
            text,
            hopper_extensions: false,
        }))
    })
}

pub(super) fn plan(plan: &mut Plan, kernel: &Foreign, call: &Call) {
    let addresses = call
        .inputs
        .iter()
        .chain(&call.outputs)
        .map(|arg| &arg.address);
    let parameters = Vec::from_iter(
        addresses
            .chain(&kernel.arguments)
            .map(|word| word as &dyn Parameter),
    );
    let grid = Grid {
        blocks: kernel.blocks,
        threads: kernel.threads,
        shared: 0,
    };
    plan.launch(
        Entry::foreign(source(kernel.source), kernel.name),
        grid,
        &parameters,
    );
}
