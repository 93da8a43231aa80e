//! Launching the rounding to fp8.

use super::geometry::{THREADS, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid, address},
            entry::{SourceFile, entry},
        },
    },
    kernel::{Fp8, Quantize, Role},
};

static SOURCE: SourceFile = source!("quantize.cu");

const TILE: usize = 128;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Matrix {
    sizes: [usize; 3],
    bounds: [f32; 2],
}

pub(super) fn plan(plan: &mut Commands, spec: &Quantize, call: &Call) {
    let matrix = Matrix {
        sizes: [spec.lines, spec.len, spec.leading],
        bounds: [Quantize::TINY, spec.format.largest()],
    };
    let (x, is_e5m2) = (call.inputs[0], spec.format == Fp8::E5m2);
    let [straight, turned] = [0, 1].map(|form| address(call.output(Role::Nth(form))));
    let grid = Grid::new(spec.lines.div_ceil(TILE) * spec.len.div_ceil(TILE), THREADS);
    launch!(plan, entry!(SOURCE, quantize<is_e5m2>), grid;
        matrix, x.address + (spec.offset * x.dtype.size()) as u64, call[Role::Scale].address, straight, turned);
}
