//! Launching additions and other reductions at indices.

use super::geometry::{THREADS, WARP, pack, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid},
            entry::{SourceFile, entry},
        },
    },
    dtype::DType,
    kernel::{Axis, Combine, Lookup, Role},
    settings::DETERMINISTIC,
};

static SOURCE: SourceFile = source!("lookup.cu");

/// How many picks one sort can tell apart.
const MAX_PICKS: usize = 1 << 22;
const RUN: usize = 2048;
const WAYS: usize = 16;
/// A thread adds this many picks in about the time that a launch takes.
const FEW_PICKS: usize = 64;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Indices {
    address: u64,
    outer: usize,
    len: usize,
    inner: usize,
    picks: usize,
    signals: u64,
    per_element: u32,
    tag: u32,
}

impl Indices {
    fn new(plan: &Commands, lookup: &Lookup, call: &Call) -> Indices {
        let Axis { outer, len, inner } = lookup.axis;
        Indices {
            address: call[Role::Indices].address,
            outer,
            len,
            inner,
            picks: lookup.picks,
            signals: plan.signals,
            per_element: lookup.per_element.into(),
            tag: call.tag,
        }
    }
}

fn a_thread_each(count: usize) -> Grid {
    Grid::new(count.div_ceil(THREADS), THREADS)
}

pub(super) fn scatter_add(plan: &mut Commands, lookup: &Lookup, call: &Call) {
    let indices = Indices::new(plan, lookup, call);
    match indices.outer * indices.inner {
        0 => {}
        columns @ 2.. if lookup.per_element => scatter_columns(plan, indices, columns, call),
        _ => scatter_rows(plan, indices, call),
    }
}

pub(super) fn scatter_reduce(plan: &mut Commands, how: Combine, lookup: &Lookup, call: &Call) {
    let (part, dtype) = (call[Role::Part].address, call[Role::Part].dtype);
    // Threads retry a product until none comes between, and its order decides how floats round.
    let sharers = match how {
        Combine::Max | Combine::Min => lookup.picks,
        Combine::Product if *DETERMINISTIC && dtype.is_float() => lookup.picks.min(1),
        Combine::Product => lookup.picks.div_ceil(FEW_PICKS),
    };
    let grid = a_thread_each(lookup.axis.outer * lookup.axis.inner * sharers);
    launch!(plan, entry!(SOURCE, scatter_reduce<dtype>), grid;
        Indices::new(plan, lookup, call), part, call.outputs[0].address, sharers, how as u32);
}

fn scatter_columns(plan: &mut Commands, indices: Indices, columns: usize, call: &Call) {
    let (part, dtype) = (call[Role::Part].address, call[Role::Part].dtype);
    let fills_card = columns >= plan.card.multiprocessors * THREADS;
    let exact = dtype == DType::I64;
    // Sharing a column makes the order of its additions vary, and so how floats round.
    let sharers = match fills_card || *DETERMINISTIC && !exact {
        true => indices.picks.min(1),
        false => indices.picks.div_ceil(FEW_PICKS),
    };
    launch!(plan, entry!(SOURCE, scatter_columns<dtype>), a_thread_each(columns * sharers);
        indices, part, call.outputs[0].address, sharers);
}

fn scatter_rows(plan: &mut Commands, all: Indices, call: &Call) {
    const LINE: usize = 8;
    let (base, dtype) = (call.outputs[0].address, call[Role::Part].dtype);
    let most = all.picks.min(MAX_PICKS);
    let mut keys = plan.scratch(most * size_of::<u64>());
    let mut spare = plan.scratch(if most > RUN {
        most * size_of::<u64>()
    } else {
        0
    });
    let items = all.outer * all.inner.div_ceil(pack(dtype));
    let slots = items.next_power_of_two().min(LINE);
    for first in (0..all.picks).step_by(MAX_PICKS) {
        let count = (all.picks - first).min(MAX_PICKS);
        let address = all.address + (first * size_of::<i64>()) as u64;
        let indices = Indices { address, ..all };
        let mut run = count.next_power_of_two().clamp(2 * WARP, RUN);
        launch!(plan, entry!(SOURCE, sort_runs<true>), Grid::new(count.div_ceil(run), run / 2);
            indices, count as u32, keys);
        // A longer batch will need it, and must not wait for the compiler.
        let merge = entry!(SOURCE, merge_runs<true>);
        plan.preload(merge.clone());
        while run < count {
            launch!(plan, merge.clone(), a_thread_each(count * WAYS);
                keys, spare, count as u32, run as u32);
            (keys, spare, run) = (spare, keys, run * WAYS);
        }
        let part = call[Role::Part].address + (first * all.inner * dtype.size()) as u64;
        let blocks = items.div_ceil(slots) * count.div_ceil(THREADS / slots);
        launch!(plan, entry!(SOURCE, add_sorted<dtype>), Grid::new(blocks, THREADS);
            indices, keys, count as u32, part, base, slots as u32);
    }
}
