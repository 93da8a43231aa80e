//! Launching users' kernels.

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid, Parameter},
            entry::{Entry, SourceFile},
        },
    },
    kernel::Foreign,
};

/// One for each text. Those last for the whole process, so these may too.
fn source(text: &'static str) -> &'static SourceFile {
    static SOURCES: Mutex<FxHashMap<&str, &SourceFile>> =
        Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
    let mut sources = SOURCES.lock();
    let number = sources.len();
    sources.entry(text).or_insert_with(|| {
        let name = format!("custom source {}", number + 1).leak();
        Box::leak(Box::new(SourceFile { name, text }))
    })
}

pub(super) fn plan(plan: &mut Commands, kernel: &Foreign, call: &Call) {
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
