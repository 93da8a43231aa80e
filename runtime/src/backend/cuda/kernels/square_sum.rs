//! Launching the gradients' norm.

use super::geometry::{self, THREADS, pack, source};
use crate::{
    backend::{
        Call,
        cuda::{
            card::Card,
            commands::{Bytes, Commands, Grid},
            entry::{SourceFile, entry},
        },
    },
    dtype::DType,
};

static SOURCE: SourceFile = source!("square_sum.cu");

const SQUARE_BATCH: usize = 4;

/// The table size that fits in the 4 KiB of parameters that every driver allows.
const SMALL_CAPACITY: usize = 192;

/// The table size for more entries than that, where the driver allows it.
const LARGE_CAPACITY: usize = 320;

fn capacity(plan: &Commands, entries: usize) -> usize {
    match entries > SMALL_CAPACITY && plan.card.parameter_bytes > Card::FEW_PARAMETER_BYTES {
        true => LARGE_CAPACITY,
        false => SMALL_CAPACITY,
    }
}

/// A `Table` of entries that each end with their element count, and how many tiles it has.
fn table<const WORDS: usize>(
    entries: &[[u64; WORDS]],
    capacity: usize,
    tile: usize,
) -> (Bytes, usize) {
    let tiles = |entry: &[u64; WORDS]| (entry[WORDS - 1] as usize).div_ceil(tile);
    let entries = entries
        .iter()
        .map(|entry| (bytemuck::cast_slice::<_, u8>(entry), tiles(entry)));
    let (table, tiles) = geometry::table(entries, capacity);
    (Bytes(table), tiles)
}

pub(super) fn plan(plan: &mut Commands, call: &Call) {
    let (out, most_blocks) = (call.outputs[0].address, 6 * plan.card.multiprocessors);
    let partials = plan.scratch(most_blocks * size_of::<f64>());
    let mut adds = false;
    for dtype in [DType::F32, DType::F64] {
        let values = call.inputs.iter().filter(|value| value.dtype == dtype);
        let entries = values.map(|value| [value.address, value.shape.numel() as u64]);
        let entries: Vec<_> = entries.collect();
        let capacity = capacity(plan, entries.len());
        for entries in entries.chunks(capacity) {
            let (table, tiles) = table(entries, capacity, SQUARE_BATCH * THREADS * pack(dtype));
            let grid = Grid::new(tiles.clamp(1, most_blocks), THREADS);
            launch!(plan, entry!(SOURCE, square_sum<dtype, capacity>), grid;
                table, out, u32::from(adds), partials, plan.tickets);
            adds = true;
        }
    }
    if !adds {
        plan.zero(out, size_of::<f64>());
    }
}
