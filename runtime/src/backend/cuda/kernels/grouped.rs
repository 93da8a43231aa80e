//! Launching products of rows in groups.

use super::geometry::{pack, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid},
            entry::{SourceFile, entry},
        },
    },
    dtype::DType,
    kernel::{Grouped, Role, Side},
};

static SOURCE: SourceFile = source!(
    "tensor_cores.cuh",
    "tiles.cuh",
    "warpgroup.cuh",
    "grouped.cu"
);

/// Of a tile.
const LINES: usize = 128;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Problem {
    ends: u64,
    /// The groups, the rows, the size and the columns.
    sizes: [u32; 4],
}

pub(super) fn plan(plan: &mut Commands, spec: &Grouped, call: &Call) {
    let Grouped {
        groups,
        rows,
        depth,
        width,
        ..
    } = *spec;
    let (card, out, [first, second]) = (plan.card, call.outputs[0], [0, 1].map(|i| call.inputs[i]));
    let (factors, result, gives) = (first.dtype, out.dtype, spec.gives as usize);
    // Each group may end in a partial band.
    let by_rows = rows / LINES + groups.min(rows) + 1;
    let ([a, b], [size, columns], bands) = match spec.gives {
        Side::X => ([second, first], [width, depth], by_rows),
        Side::W => (
            [second, first],
            [width, depth],
            groups * width.div_ceil(LINES),
        ),
        Side::Y => ([first, second], [depth, width], by_rows),
    };
    let is_packed = depth % pack(factors) == 0 && width % pack(factors) == 0;
    let (entry, tile, threads, shared) = if card.has_wgmma() && factors == DType::Bf16 && is_packed
    {
        (
            entry!(SOURCE, grouped_wgmma<result, gives>),
            256,
            256,
            1024 + 4 * (LINES + 256) * 128,
        )
    } else {
        let on_tensor_cores = card.is_ampere_or_later() && (spec.tf32 || factors == DType::Bf16);
        let tile: usize = if on_tensor_cores { 128 } else { 64 };
        // A line has 64 bytes of terms in a stage, and 16 spare bytes at most.
        let stage = (LINES + tile) * 80;
        let stages = (card.shared_memory / stage).min(4);
        let entry = entry!(SOURCE, grouped_product<factors, result, gives, tile, stages, is_packed, on_tensor_cores>);
        (entry, tile, 128, stages * stage)
    };
    let problem = Problem {
        ends: call[Role::Indices].address,
        sizes: [groups, rows, size, columns].map(|size| size as u32),
    };
    let grid = Grid {
        shared,
        ..Grid::new(bands * columns.div_ceil(tile), threads)
    };
    launch!(plan, entry, grid; problem, a.address, b.address, out.address);
}
