//! Launching copies between a dense value and a strided window.

use super::geometry::{Layout, THREADS, source, unit};
use crate::{
    backend::{
        Arg, Call,
        cuda::{
            commands::{Commands, Grid},
            entry::{SourceFile, entry},
        },
    },
    kernel::{Role, Window},
    shape::Shape,
};

static SOURCE: SourceFile = source!("window.cu");

const BATCH: usize = 4;
const TILE: usize = 32;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Transfer {
    dense: u64,
    window: u64,
    layout: Layout,
    count: usize,
    across: usize,
    along: usize,
    signals: u64,
    unit: u32,
    into_window: u32,
}

impl Transfer {
    /// Moves one element at a time.
    fn new(window: &Window, whole: &Arg, dense: &Arg, into_window: bool) -> Transfer {
        let dimensions = window.shape.iter().copied().zip(window.strides);
        let size = whole.dtype.size();
        Transfer {
            dense: dense.address,
            window: whole.address + (window.offset * size) as u64,
            layout: Layout::new(dimensions.rev()),
            count: window.shape.numel(),
            across: 0,
            along: 0,
            signals: 0,
            unit: size as u32,
            into_window: into_window.into(),
        }
    }

    /// The same copy in the widest units that its alignment allows.
    fn widened(mut self) -> Transfer {
        let Layout {
            rank,
            sizes,
            strides,
        } = &mut self.layout;
        if *rank == 0 || strides[0] != 1 {
            return self;
        }
        let size = u64::from(self.unit);
        let steps = strides[1..].iter().map(|stride| stride.unsigned_abs());
        let bytes = steps.chain([sizes[0]]).map(|count| count as u64 * size);
        let unit = unit(bytes.chain([self.window, self.dense]));
        let factor = unit / size as usize;
        sizes[0] /= factor;
        strides[1..].iter_mut().for_each(|s| *s /= factor as isize);
        self.count /= factor;
        self.unit = unit as u32;
        self
    }

    fn launch(mut self, plan: &mut Commands) {
        let Layout {
            rank,
            sizes,
            strides,
        } = self.layout;
        let mut blocks = self.count.div_ceil(BATCH * THREADS);
        if let Some(dim @ 1..) = strides[..rank].iter().position(|stride| *stride == 1) {
            let (across, along) = (sizes[dim], sizes[..dim].iter().product::<usize>());
            if across.min(along) >= TILE / 2 {
                (self.across, self.along) = (across, along);
                let tiles = across.div_ceil(TILE) * along.div_ceil(TILE);
                blocks = self.count / (across * along) * tiles;
            }
        }
        launch!(plan, entry!(SOURCE, copy_window<true>), Grid::new(blocks, THREADS); self);
    }
}

pub(super) fn slice(plan: &mut Commands, window: &Window, call: &Call) {
    let copy = Transfer::new(window, &call.inputs[0], &call.outputs[0], false);
    copy.widened().launch(plan);
}

pub(super) fn paste(plan: &mut Commands, window: &Window, add: bool, call: &Call) {
    let single = Transfer::new(window, &call.outputs[0], &call[Role::Part], true);
    let wide = single.widened();
    if !add {
        return wide.launch(plan);
    }
    let copy = if wide.unit == 16 { wide } else { single };
    let (dtype, grid) = (
        call[Role::Part].dtype,
        Grid::new(copy.count.div_ceil(THREADS), THREADS),
    );
    launch!(plan, entry!(SOURCE, add_into_window<dtype>), grid; copy);
}

pub(super) fn assign(plan: &mut Commands, call: &Call) {
    let shape = Shape::new(&[call.outputs[0].shape.numel()]);
    let all = Window {
        shape,
        offset: 0,
        strides: shape.strides(),
    };
    let copy = Transfer {
        signals: plan.signals,
        ..Transfer::new(&all, &call.outputs[0], &call[Role::Part], true)
    };
    copy.widened().launch(plan);
}
