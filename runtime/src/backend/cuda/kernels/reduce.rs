//! Launching reductions along one axis.

use super::geometry::{THREADS, pack, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid},
            entry::{SourceFile, entry},
            signals::TICKETS,
        },
    },
    kernel::{Axis, Reduction},
};

static SOURCE: SourceFile = source!("reduce.cu");

/// How many loads a thread has in flight.
const BATCH: usize = 4;

/// Neighbouring threads take neighbouring packs of columns, up to a cache line of them.
const LINE: usize = 8;

pub(super) fn plan(plan: &mut Commands, reduction: Reduction, axis: Axis, call: &Call) {
    let Axis { outer, len, inner } = axis;
    let (x, out) = (call.inputs[0], call.outputs[0]);
    let (dtype, pack, rows) = (x.dtype, pack(x.dtype), inner == 1);
    let (items, steps, results) = match rows {
        true => (outer, len.div_ceil(pack), 1),
        false => (outer * inner.div_ceil(pack), len, pack),
    };
    if items == 0 {
        return;
    }
    let fewest_slots = if rows { 1 } else { LINE.min(items) };
    let most_lanes = THREADS / fewest_slots.next_power_of_two();
    let lanes = steps.div_ceil(BATCH).next_power_of_two().min(most_lanes);
    let slots = THREADS / lanes;
    let tiles = items.div_ceil(slots);
    // Long axes are split between blocks until the card is full.
    let wanted = (4 * plan.card.multiprocessors).min(TICKETS) / tiles;
    let splits = match steps / (lanes * BATCH) {
        ..=2 => 1,
        possible => possible.min(wanted).max(1),
    };
    let (kind, state_bytes) = match reduction {
        Reduction::Sum => (0_usize, 8),
        Reduction::Max => (1, 8),
        Reduction::Min => (2, 8),
        Reduction::ArgMax => (3, 16),
        Reduction::ArgMin => (4, 16),
    };
    let partials = if splits > 1 { tiles * splits } else { 0 };
    let workspace = plan.scratch(partials * slots * results * state_bytes);
    let grid = Grid {
        blocks: [tiles, splits, 1],
        ..Grid::new(0, THREADS)
    };
    launch!(plan, entry!(SOURCE, reduce<dtype, kind, rows>), grid;
        x.address, out.address, items, len, inner, lanes as u32, workspace, plan.tickets);
}
