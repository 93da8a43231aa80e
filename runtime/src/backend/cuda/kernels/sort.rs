//! Launching sorts.

use super::geometry::source;
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid},
            entry::{SourceFile, entry},
        },
    },
    kernel::Sort,
};

static SOURCE: SourceFile = source!("sort.cu");

const THREADS: usize = 512;
const TILE_BYTES: usize = 16 << 10;
/// Merging more runs at a time spares launches, and takes longer searches.
const FANS: [usize; 2] = [8, 2];
const MANY_ITEMS: usize = 1 << 18;

pub(super) fn plan(plan: &mut Commands, sort: &Sort, call: &Call) {
    let Sort {
        rows, width, kept, ..
    } = *sort;
    if rows * kept == 0 {
        return;
    }
    let (x, out) = (call.inputs[0], call.outputs[0].address);
    let (dtype, reversal) = (x.dtype, if sort.descending { u64::MAX } else { 0 });
    let is_wide = dtype.size() == 8 || width >= 1 << 31;
    let item = if is_wide { 16 } else { 8 };
    let (tile, limit) = (TILE_BYTES / item, kept.next_power_of_two());
    let span = width.next_power_of_two().min(tile);
    let (segments, mut run) = (width.div_ceil(span), span.min(limit));
    let mut count = segments * run;
    let mut buffers = [(); 2].map(|()| {
        if segments > 1 {
            plan.scratch(rows * count * item)
        } else {
            0
        }
    });
    let grid = Grid::new((rows * segments).div_ceil(tile / span), THREADS);
    launch!(plan, entry!(SOURCE, sort_tiles<dtype, is_wide>), grid;
        x.address, buffers[0], out, rows, width, span as u32, run as u32, kept, reversal);
    // A longer row may need it, and must not wait for the compiler.
    for fan in FANS {
        plan.preload(entry!(SOURCE, merge_runs<is_wide, fan>));
    }
    let mut runs = segments;
    while runs > 1 {
        let fan = FANS[usize::from(rows * count > MANY_ITEMS)];
        runs = runs.div_ceil(fan);
        let next_run = if runs > 1 { limit.min(fan * run) } else { kept };
        let next_count = (runs - 1) * next_run + next_run.min(count - (runs - 1) * fan * run);
        let to = if runs > 1 { buffers[1] } else { 0 };
        launch!(plan, entry!(SOURCE, merge_runs<is_wide, fan>), Grid::new((rows * count).div_ceil(THREADS), THREADS);
            buffers[0], to, out, rows, count, run, next_count, next_run);
        (count, run) = (next_count, next_run);
        buffers.swap(0, 1);
    }
}
