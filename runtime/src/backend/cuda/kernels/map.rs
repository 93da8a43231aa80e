//! Launching elementwise programs.

use std::sync::Arc;

use smallvec::SmallVec;

use super::geometry::{Layout, THREADS, source};
use crate::{
    backend::{
        Arg, Call,
        cuda::{
            codegen::MapCode,
            commands::{Commands, Grid, Parameter},
            entry::{Entry, SourceFile},
        },
    },
    kernel::Map,
    shape::Shape,
};

static SOURCE: SourceFile = source!("map.cuh");

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(u64)]
enum Access {
    Dense,
    Packs,
    Repeats,
    Scattered,
}

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct MapArgument {
    address: u64,
    access: Access,
    layout: Layout,
}

impl MapArgument {
    fn new(input: &Arg, output: &Shape, pack: usize) -> MapArgument {
        let mut stride = 1;
        let mut layout = Layout::new((0..output.len()).map(|back| {
            let (size, here) = (input.shape.size_from_end(back), stride as isize);
            stride *= size;
            (output.size_from_end(back), if size == 1 { 0 } else { here })
        }));
        let (run, step) = (layout.sizes[0], layout.strides[0]);
        let access = match (layout.rank, step, run.is_multiple_of(pack)) {
            (1, 1, _) => Access::Dense,
            (0 | 1, ..) | (_, 0, true) => Access::Repeats,
            (.., true) => Access::Packs,
            _ => Access::Scattered,
        };
        if layout.rank > 0 && layout.strides[layout.rank - 1] == 0 {
            layout.rank -= 1;
        }
        MapArgument {
            address: input.address,
            access,
            layout,
        }
    }
}

pub(super) fn plan(plan: &mut Commands, map: &Arc<Map>, call: &Call) {
    let Some(Arg { shape, .. }) = call.outputs.first() else {
        return;
    };
    let inputs = call.inputs.iter().enumerate();
    let numbers = inputs.map(|(i, input)| u32::from(input.shape.is_empty()) << i);
    let program = MapCode {
        map: map.clone(),
        numbers: numbers.sum(),
    };
    let (count, pack) = (shape.numel(), program.pack());
    let operand = |input| MapArgument::new(input, shape, pack);
    let operands: SmallVec<[_; 4]> = call.inputs.iter().map(operand).collect();
    let mut parameters: SmallVec<[&dyn Parameter; 12]> = smallvec::smallvec![&count as _];
    for (i, operand) in operands.iter().enumerate() {
        parameters.push(match program.is_number(i) {
            true => &operand.address,
            false => operand,
        });
    }
    parameters.extend(call.outputs.iter().map(|out| &out.address as _));
    let grid = Grid::new(count.div_ceil(pack * THREADS), THREADS);
    plan.launch(Entry::generated(&SOURCE, program), grid, &parameters);
}
