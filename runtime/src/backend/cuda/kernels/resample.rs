//! Launching pooling and resizing.

use super::geometry::{THREADS, source};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::{Commands, Grid, address},
            entry::{SourceFile, entry},
        },
    },
    dtype::DType,
    kernel::{Repeat, Resample, Role},
};

static SOURCE: SourceFile = source!("resample.cu");

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Geometry {
    outer: usize,
    inner: usize,
    lines: [[[u32; 4]; 2]; 3],
}

pub(super) fn plan(plan: &mut Commands, spec: &Resample, call: &Call) {
    let geometry = Geometry {
        outer: spec.outer,
        inner: spec.inner,
        lines: (spec.lines).map(|own| {
            let Repeat {
                first,
                period,
                shift,
                times,
            } = own.repeat;
            let sizes = [own.sources, own.results, own.step, own.mark_step as usize];
            [sizes, [first, period, shift, times]].map(|four| four.map(|n| n as u32))
        }),
    };
    let (x, out) = (call.inputs[0], call.outputs[0]);
    let choices = call.input(Role::Choices).or(call.output(Role::Choices));
    let (from, to, choice) = (
        x.dtype,
        out.dtype,
        choices.map_or(DType::U8, |own| own.dtype),
    );
    let widest: usize = if from == DType::Bf16 { 8 } else { 4 };
    let (blend, pack) = (
        spec.blend as usize,
        if spec.inner.is_multiple_of(widest) {
            widest
        } else {
            1
        },
    );
    let grid = Grid::new((out.shape.numel() / pack).div_ceil(THREADS), THREADS);
    launch!(plan, entry!(SOURCE, resample<from, to, choice, blend, pack>), grid;
        geometry, x.address, call[Role::Indices].address, address(call.input(Role::Scale)), address(choices), out.address);
}
