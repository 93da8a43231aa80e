//! Launching the measuring of a value.

use super::geometry::{THREADS, source};
use crate::backend::{
    Call,
    cuda::{
        commands::{Commands, Grid},
        entry::{SourceFile, entry},
    },
};

static SOURCE: SourceFile = source!("measure.cu");

pub(super) fn plan(plan: &mut Commands, pieces: usize, call: &Call) {
    let x = call.inputs[0];
    let (dtype, len) = (x.dtype, x.shape.numel());
    launch!(plan, entry!(SOURCE, measure<dtype>), Grid::new(pieces, THREADS);
        x.address, len, len.div_ceil(pieces), call.outputs[0].address);
}
