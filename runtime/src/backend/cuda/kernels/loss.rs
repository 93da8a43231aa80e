//! Launching cross-entropy.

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
    kernel::{CrossEntropy, Role},
};

static SOURCE: SourceFile = source!("loss.cu");

const BATCH: usize = 4;
/// Few enough rows are then in hand at once to stay in the second cache.
const MAX_THREADS: usize = 512;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Targets {
    classes: u64,
    ignored: i64,
    smoothing: f64,
    signals: u64,
    ignores: u32,
    tag: u32,
}

impl Targets {
    fn new(plan: &Commands, loss: &CrossEntropy, call: &Call) -> Targets {
        Targets {
            classes: call[Role::Indices].address,
            ignored: loss.ignored.unwrap_or(0),
            smoothing: loss.smoothing.get(),
            signals: plan.signals,
            ignores: loss.ignored.is_some().into(),
            tag: call.tag,
        }
    }
}

/// The kernels' `Rows`, and their grid.
fn arrange(plan: &Commands, rows: usize, width: usize, dtype: DType) -> ([usize; 3], Grid) {
    let multiprocessors = plan.card.multiprocessors;
    let packs = width.div_ceil(pack(dtype));
    // Once rows fill the card, fewer lanes spend less time combining their results.
    let lanes = match rows * packs.min(MAX_THREADS) >= 8 * multiprocessors * MAX_THREADS {
        true => team_lanes(packs.div_ceil(BATCH), MAX_THREADS),
        false => team_lanes(packs, MAX_THREADS),
    };
    let teams = teams_per_block(rows, lanes, multiprocessors);
    let grid = Grid::new(rows.div_ceil(teams), teams * lanes);
    ([rows, width, lanes], grid)
}

pub(super) fn cross_entropy(plan: &mut Commands, loss: &CrossEntropy, call: &Call) {
    let (logits, dtype) = (call.inputs[0].address, call.inputs[0].dtype);
    let (rows, grid) = arrange(plan, loss.rows, loss.classes, dtype);
    let (gradient, [losses, log_sum_exp]) = call.outputs.split_last_chunk().expect("it gives both");
    let (dlosses, dlogits) = (
        address(call.input(Role::Upstream)),
        address(gradient.first()),
    );
    launch!(plan, entry!(SOURCE, cross_entropy<dtype>), grid;
        rows, Targets::new(plan, loss, call), logits, losses.address, log_sum_exp.address, dlosses, dlogits);
}

pub(super) fn cross_entropy_grad(plan: &mut Commands, loss: &CrossEntropy, call: &Call) {
    let (logits, dtype) = (call.inputs[0].address, call.inputs[0].dtype);
    let (rows, grid) = arrange(plan, loss.rows, loss.classes, dtype);
    let (log_sum_exp, dlosses) = (call[Role::Statistics].address, call[Role::Upstream].address);
    launch!(plan, entry!(SOURCE, cross_entropy_grad<dtype>), grid;
        rows, Targets::new(plan, loss, call), logits, log_sum_exp, dlosses, call.outputs[0].address);
}
