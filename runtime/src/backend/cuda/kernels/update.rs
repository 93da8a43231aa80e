//! Launching the kernels that take many values at once: the gradients' norm, and the update.

use bytemuck::Pod;

use super::geometry::{self, THREADS, pack, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Bytes, Commands, Grid, address},
            entry::{SourceFile, entry},
        },
    },
    dtype::DType,
    kernel::{Role, Update, UpdateRule, WeightOperands},
};

static SOURCE: SourceFile = source!("update.cu");

const SQUARE_BATCH: usize = 4;
const UPDATE_TILE: usize = 8 * THREADS;
const COEFFICIENTS: usize = 12;

/// Table sizes that fit in the 4 KiB of parameters that every driver allows.
const SQUARED_CAPACITY: usize = 192;
const UPDATED_CAPACITY: usize = 76;

/// The table size for more entries than that, where the driver allows it.
const LARGE_CAPACITY: usize = 320;

fn capacity(plan: &Commands, entries: usize, small: usize) -> usize {
    match entries > small && plan.card.parameter_bytes > 4096 {
        true => LARGE_CAPACITY,
        false => small,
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
    geometry::table(entries, capacity)
}

fn padded<T: Pod>(items: &[T], capacity: usize) -> Vec<u8> {
    let mut bytes = bytemuck::cast_slice(items).to_vec();
    bytes.resize(capacity * size_of::<T>(), 0);
    bytes
}

pub(super) fn square_sum(plan: &mut Commands, call: &Call) {
    let (out, most_blocks) = (call.outputs[0].address, 6 * plan.card.multiprocessors);
    let partials = plan.scratch(most_blocks * size_of::<f64>());
    let mut adds = false;
    for dtype in [DType::F32, DType::F64] {
        let values = call.inputs.iter().filter(|value| value.dtype == dtype);
        let entries = values.map(|value| [value.address, value.shape.numel() as u64]);
        let entries: Vec<_> = entries.collect();
        let capacity = capacity(plan, entries.len(), SQUARED_CAPACITY);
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

pub(super) fn update(plan: &mut Commands, update: &Update, call: &Call) {
    let [counts, hyper, square_sum] =
        [Role::Counts, Role::Hyper, Role::SquareSum].map(|role| call[role].address);
    let operands = WeightOperands::of(&call.kernel.signature().inputs, &call.inputs);
    let rule: usize = match update.rule {
        UpdateRule::Sgd => 0,
        UpdateRule::Momentum { nesterov } => 1 + usize::from(nesterov),
        UpdateRule::AdamW => 3,
    };
    for dtype in [DType::F32, DType::F64] {
        let weights = update.weights.iter().zip(&operands);
        let weights = weights.filter(|(_, args)| args.weight.dtype == dtype);
        let described = weights.map(|(weight, args)| {
            let entry = [
                args.gradient.address,
                args.weight.address,
                address(args.moments.first()),
                address(args.moments.get(1)),
                address(args.mirror.as_ref()),
                args.weight.shape.numel() as u64,
            ];
            ([weight.group, weight.count], entry)
        });
        let (members, entries): (Vec<_>, Vec<_>) = described.unzip();
        let capacity = capacity(plan, entries.len(), UPDATED_CAPACITY);
        for (members, entries) in members.chunks(capacity).zip(entries.chunks(capacity)) {
            let coefficients = plan.scratch(members.len() * COEFFICIENTS * dtype.size());
            let grid = Grid::new(1, members.len());
            launch!(plan, entry!(SOURCE, prepare_update<dtype, rule, capacity>), grid;
                Bytes(padded(members, capacity)), counts, hyper, square_sum, plan.signals, coefficients);
            let (table, tiles) = table(entries, capacity, UPDATE_TILE);
            launch!(plan, entry!(SOURCE, update<dtype, rule, capacity>), Grid::new(tiles, THREADS);
                table, coefficients);
        }
    }
}
