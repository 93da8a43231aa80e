//! Launching layer norm and RMS norm.

use super::geometry::{pack, source, team_lanes, teams_per_block};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid, address},
            entry::{SourceFile, entry},
        },
    },
    dtype::DType,
    kernel::{Norm, Role},
};

static SOURCE: SourceFile = source!("norm.cu");

const MAX_THREADS: usize = 512;
const FORWARD_ROWS: usize = 4;
const BACKWARD_ROWS: usize = 2;
const SUM_THREADS: usize = 512;
const SUM_COLUMNS: usize = 8;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Geometry {
    rows: usize,
    width: usize,
    eps: f64,
    lanes: u32,
    centred: u32,
}

/// The geometry, and a grid with a team for every few `rows`.
fn arrange(plan: &Commands, norm: &Norm, dtype: DType, rows: usize) -> (Geometry, Grid) {
    let lanes = team_lanes(norm.width.div_ceil(pack(dtype)), MAX_THREADS);
    let strips = norm.rows.div_ceil(rows);
    let teams = teams_per_block(strips, lanes, plan.card.multiprocessors);
    let geometry = Geometry {
        rows: norm.rows,
        width: norm.width,
        eps: norm.eps.get(),
        lanes: lanes as u32,
        centred: norm.centred.into(),
    };
    (geometry, Grid::new(strips.div_ceil(teams), teams * lanes))
}

pub(super) fn forward(plan: &mut Commands, norm: &Norm, call: &Call) {
    let (x, dtype) = (call.inputs[0].address, call.inputs[0].dtype);
    let (geometry, grid) = arrange(plan, norm, dtype, FORWARD_ROWS);
    let [weight, bias] = [Role::Scale, Role::Bias].map(|role| address(call.input(role)));
    let (y, rounded) = match call.outputs[0] {
        y if y.dtype == dtype => (y.address, address(call.output(Role::Rounded))),
        rounded => (0, rounded.address),
    };
    launch!(plan, entry!(SOURCE, norm_forward<dtype>), grid;
        geometry, x, weight, bias, y, rounded, call.outputs[1].address);
}

pub(super) fn backward(plan: &mut Commands, norm: &Norm, call: &Call) {
    let [x, statistics, dy] =
        [Role::Main, Role::Statistics, Role::Upstream].map(|role| call[role].address);
    let [weight, addend] = [Role::Scale, Role::Addend].map(|role| address(call.input(role)));
    let [dweight, dbias, rounded, column_sums] =
        [Role::Scale, Role::Bias, Role::Rounded, Role::ColumnSums]
            .map(|role| address(call.output(role)));
    let (dtype, wide) = (call.inputs[0].dtype, call.inputs[0].dtype.accumulator());
    let (geometry, mut grid) = arrange(plan, norm, dtype, BACKWARD_ROWS);
    // As many blocks as can run at once, so that there are few partial sums.
    let resident = plan.card.multiprocessors * (MAX_THREADS / grid.threads);
    let blocks = grid.blocks[0].min(resident);
    grid.blocks[0] = blocks;
    let summed = call.output(Role::ColumnSums).is_some();
    let (has_sums, sums) = (norm.weight || norm.bias || summed, 2 + usize::from(summed));
    let partials = match has_sums {
        true => plan.scratch(blocks * sums * norm.width * wide.size()),
        false => 0,
    };
    launch!(plan, entry!(SOURCE, norm_backward<dtype, summed>), grid;
        geometry, x, statistics, dy, weight, addend, call.outputs[0].address, rounded, partials);
    if has_sums {
        let grid = Grid {
            blocks: [norm.width.div_ceil(SUM_COLUMNS), sums, 1],
            ..Grid::new(0, SUM_THREADS)
        };
        launch!(plan, entry!(SOURCE, sum_partials<wide>), grid;
            partials, blocks as u32, norm.width, dweight, dbias, column_sums);
    }
}
