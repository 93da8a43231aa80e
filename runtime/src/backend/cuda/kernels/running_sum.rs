//! Launching running sums.

use super::geometry::{WARP, source};
use crate::backend::{
    Call,
    cuda::{
        commands::{Commands, Grid},
        entry::{SourceFile, entry},
    },
};

static SOURCE: SourceFile = source!("running_sum.cu");

const THREADS: usize = 128;
const SHORTEST_SEGMENT: usize = 512;

pub(super) fn plan(plan: &mut Commands, [rows, width]: [usize; 2], call: &Call) {
    // Each segment adds up the totals before it, which must not outweigh its own work.
    let span = SHORTEST_SEGMENT.max(width.isqrt().next_multiple_of(THREADS));
    let (x, dtype, segments) = (
        call.inputs[0].address,
        call.inputs[0].dtype,
        width.div_ceil(span),
    );
    let totals = plan.scratch(usize::from(segments > 1) * rows * segments * dtype.size());
    let grid = Grid::new((rows * segments).div_ceil(THREADS / WARP), THREADS);
    for out in [0, call.outputs[0].address]
        .into_iter()
        .skip(usize::from(segments <= 1))
    {
        launch!(plan, entry!(SOURCE, running_sum<dtype>), grid; x, totals, out, rows, width, span);
    }
}
