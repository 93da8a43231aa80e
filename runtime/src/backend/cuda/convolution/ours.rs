//! Launching our own convolutions.

use crate::{
    backend::{
        Call,
        cuda::{
            card::Card,
            commands::{Commands, Grid},
            entry::{Choice, Entry, SourceFile},
            kernels::{
                geometry::{divisor, pack, source},
                matmul,
            },
        },
    },
    dtype::DType,
    kernel::{Convolution, Side, Walk},
};

static SOURCE: SourceFile = source!(
    "../kernels/tensor_cores.cuh",
    "../kernels/tiles.cuh",
    "kernels/problem.cuh",
    "kernels/tiled.cu",
    "kernels/direct.cu"
);

const THREADS: usize = 128;
/// The rows of a tile of results, and the bytes of a row's terms in one stage.
const ROWS: usize = 128;
const MAX_STAGES: usize = 4;
const STAGE_BYTES: usize = 64;
/// Groups with no more channels than this, in and out, would leave a tile nearly empty.
const NARROW: usize = 8;
/// A piece of a weight's gradient sums at least so many pixels.
const FEWEST_PIXELS: usize = 256;

/// `Problem` of `problem.cuh`.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Problem {
    walks: [[u32; 14]; 3],
    depth: [u32; 3],
    batch: u32,
    pixels: u32,
    terms: u32,
    groups: u32,
    width: u32,
    first_tap: u32,
    filter: u32,
    piece: u32,
}

impl Problem {
    fn new(spec: &Convolution, walks: &[Walk; 3]) -> Self {
        let dividing = |size: usize| divisor(size.max(1)).map(|number| number as u32);
        let ([depth, width], [_, middle, inner]) =
            (spec.channels(), spec.sweeps.map(|sweep| sweep.taps));
        let tap_strides = [middle * inner, inner, 1];
        let own = |dim: usize| {
            let Walk { rows, taps, .. } = walks[dim];
            let ([a, b, c], [d, e, f]) = (dividing(rows.count), dividing(taps.count));
            let moves = [walks[dim].start, walks[dim].stride, walks[dim].dilation];
            let [g, h, i] = moves.map(|step| step as u32);
            let tap_step = taps.step.wrapping_mul(tap_strides[dim]);
            let rest = [
                walks[dim].sources,
                walks[dim].results,
                rows.first,
                rows.step,
                tap_step,
            ];
            let [j, k, l, m, n] = rest.map(|number| number as u32);
            [a, b, c, d, e, f, g, h, i, j, k, l, m, n]
        };
        let product = |count: fn(&Walk) -> usize| walks.iter().map(count).product::<usize>();
        let first_taps = walks.iter().zip(tap_strides);
        Problem {
            walks: [0, 1, 2].map(own),
            depth: dividing(depth),
            batch: spec.batch as u32,
            pixels: (spec.batch * product(|walk| walk.rows.count)) as u32,
            terms: (depth * product(|walk| walk.taps.count)) as u32,
            groups: spec.groups as u32,
            width: width as u32,
            first_tap: first_taps
                .map(|(walk, stride)| walk.taps.first * stride)
                .sum::<usize>() as u32,
            filter: (spec.taps() * spec.depth) as u32,
            piece: 0,
        }
    }
}

/// The kernel for a call, which no size but the channels decides.
struct Method {
    entry: Entry,
    /// The columns of its tile, if it has one.
    columns: Option<usize>,
    shared: usize,
}

impl Method {
    fn new(card: &Card, spec: &Convolution, dtype: DType) -> Self {
        let ([depth, width], is_back) = (spec.channels(), spec.gives == Side::X);
        if depth.max(width) <= NARROW && (spec.groups > 1 || dtype != DType::Bf16) {
            let entry = match spec.gives {
                Side::W => Entry::new(&SOURCE, "direct_filters", &[dtype.into()]),
                _ => Entry::new(&SOURCE, "direct_image", &[dtype.into(), is_back.into()]),
            };
            return Method {
                entry,
                columns: None,
                shared: 0,
            };
        }
        let on_tensor_cores = super::uses_tensor_cores(card, spec, dtype);
        let is_wide = on_tensor_cores && width.next_multiple_of(64) % 128 == 0;
        let columns: usize = if is_wide { 128 } else { 64 };
        let is_packed = depth % pack(dtype) == 0 && width % pack(dtype) == 0;
        // A row of a tile has 16 spare bytes at most.
        let stage = (ROWS + columns) * (STAGE_BYTES + 16);
        let stages = MAX_STAGES.min(card.shared_memory / (stage + ROWS * 16));
        let mut choices = vec![
            dtype.into(),
            columns.into(),
            stages.into(),
            is_packed.into(),
            on_tensor_cores.into(),
        ];
        choices.extend((spec.gives != Side::W).then_some(Choice::from(is_back)));
        let name = if spec.gives == Side::W {
            "tiled_filters"
        } else {
            "tiled_image"
        };
        Method {
            entry: Entry::new(&SOURCE, name, &choices),
            columns: Some(columns),
            shared: stages * stage,
        }
    }

    /// For `rows` by `width` results in each of `groups`.
    fn blocks(&self, [groups, rows, width]: [usize; 3]) -> usize {
        match self.columns {
            Some(columns) => groups * rows.div_ceil(ROWS) * width.div_ceil(columns),
            None => (groups * rows * width).div_ceil(THREADS),
        }
    }

    fn grid(&self, blocks: usize, pieces: usize) -> Grid {
        Grid {
            blocks: [blocks, pieces, 1],
            threads: THREADS,
            shared: self.shared,
        }
    }
}

pub(in crate::backend::cuda) fn plan(plan: &mut Commands, spec: &Convolution, call: &Call) {
    let (out, [left, right]) = (
        call.outputs[0],
        [0, 1].map(|input| call.inputs[input].address),
    );
    if spec.operands().iter().any(|side| spec.len(*side) == 0) || out.shape.numel() == 0 {
        return plan.zero(out.address, out.shape.numel() * out.dtype.size());
    }
    let (method, width) = (Method::new(&plan.card, spec, out.dtype), spec.channels()[1]);
    for walks in spec.walks() {
        let mut problem = Problem::new(spec, &walks);
        let (pixels, terms) = (problem.pixels as usize, problem.terms as usize);
        if spec.gives != Side::W {
            let (image, weights) = if spec.gives == Side::X {
                (right, left)
            } else {
                (left, right)
            };
            let grid = method.grid(method.blocks([spec.groups, pixels, width]), 1);
            plan.launch(
                method.entry.clone(),
                grid,
                &[&problem, &image, &weights, &out.address],
            );
            continue;
        }
        // The weights alone are too few to fill a card, so the pixels are shared out too.
        let blocks = method.blocks([spec.groups, terms, width]);
        let resident = plan.card.multiprocessors * if method.columns.is_some() { 2 } else { 16 };
        let piece = pixels
            .div_ceil((resident / blocks).max(1))
            .max(FEWEST_PIXELS);
        problem.piece = piece.next_multiple_of(STAGE_BYTES) as u32;
        let (pieces, weights) = (pixels.div_ceil(problem.piece as usize), out.shape.numel());
        let partials = plan.scratch(pieces * weights * out.dtype.accumulator().size());
        plan.launch(
            method.entry.clone(),
            method.grid(blocks, pieces),
            &[&problem, &left, &right, &partials],
        );
        matmul::sum_pieces(plan, call, [partials, 0], pieces, weights);
    }
}
