//! Launching the unpacking of a quantized weight.

use super::geometry::{THREADS, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid},
            entry::{SourceFile, entry},
        },
    },
    kernel::{NF4, Packed, Quantization},
};

static SOURCE: SourceFile = source!("unpack.cu");

/// A thread takes so many pieces of eight elements.
const PIECES: usize = 4;

pub(super) fn plan(plan: &mut Commands, packed: &Packed, call: &Call) {
    let (codes, out) = (call.inputs[0].address, call.outputs[0]);
    let (dtype, is_nf4) = (out.dtype, packed.format == Quantization::Nf4);
    let grid = Grid::new(packed.len.div_ceil(8 * PIECES * THREADS), THREADS);
    launch!(plan, entry!(SOURCE, unpack<dtype, is_nf4, PIECES>), grid;
        codes, codes + packed.code_bytes() as u64, NF4, packed.len, out.address);
}
