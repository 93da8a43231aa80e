//! Launching sorts.

use super::geometry::{THREADS, source};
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

pub(super) fn plan(plan: &mut Commands, sort: &Sort, call: &Call) {
    let (x, count) = (call.inputs[0], sort.rows * sort.width);
    let (dtype, reversal) = (x.dtype, if sort.descending { u64::MAX } else { 0 });
    let buffers = [(); 2].map(|()| plan.scratch(count * size_of::<i64>()));
    let passes = sort.width.next_power_of_two().ilog2().max(1) as usize;
    let mut from = 0_u64;
    for pass in 0..passes {
        let (to, kept) = match pass + 1 == passes {
            true => (call.outputs[0].address, sort.kept),
            false => (buffers[pass % 2], sort.width),
        };
        let grid = Grid::new(count.div_ceil(THREADS), THREADS);
        launch!(plan, entry!(SOURCE, merge_positions<dtype>), grid;
            x.address, from, to, count, sort.width, 1_u64 << pass, kept, reversal);
        from = to;
    }
}
