//! Which of our kernels takes a call, and on what grid.

use super::problem;
use crate::{
    backend::cuda::{
        commands::Grid,
        context::Card,
        entry::{Entry, SourceFile},
    },
    dtype::DType,
    kernel::Attention,
};

macro_rules! source {
    ($name:literal: $($file:literal),*) => {
        SourceFile {
            name: $name,
            text: concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*),
        }
    };
}

static FLASH: SourceFile = source!("flash_attention": "problem.cuh", "flash.cuh", "flash_masks.cuh",
    "flash_forward.cu", "flash_query_grad.cu", "flash_key_grad.cu");
static PORTABLE: SourceFile = source!("portable_attention": "problem.cuh", "portable.cuh",
    "portable_forward.cu", "portable_query_grad.cu", "portable_key_grad.cu");
static KEEP: SourceFile = source!("attention_keep": "problem.cuh", "keep.cu");

/// The first architecture with bf16 tensor cores and asynchronous copies.
const AMPERE: u32 = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    QueryGrad,
    /// The keys' and values' gradients. It reads what `QueryGrad` leaves in the workspace.
    KeyGrad,
}

impl Pass {
    /// How many heads there are in the whole batch, and the rows in each, that the pass writes.
    fn extent(self, attention: &Attention) -> (usize, usize) {
        match self {
            Pass::KeyGrad => (attention.batch * attention.kv_heads, attention.keys),
            _ => (attention.batch * attention.heads, attention.queries),
        }
    }
}

pub(super) fn uses_tensor_cores(card: &Card, attention: &Attention, dtype: DType) -> bool {
    card.arch >= AMPERE
        && dtype == DType::Bf16
        && matches!(attention.head_size, 32 | 64 | 128)
        && problem::rows_are_aligned(attention)
}

/// The entry never depends on a length, so a new one compiles nothing.
pub(super) fn choose(
    card: &Card,
    attention: &Attention,
    dtype: DType,
    pass: Pass,
) -> (Entry, Grid) {
    match uses_tensor_cores(card, attention, dtype) {
        true => flash(attention, pass, Tiling::of(attention, pass)),
        false => portable(attention, dtype, pass),
    }
}

/// The template arguments that flash.cuh describes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub bands: usize,
    pub step: usize,
    pub chunk: usize,
    pub resident: usize,
}

impl Tiling {
    /// The largest steps that leave a multiprocessor registers for several blocks.
    fn of(attention: &Attention, pass: Pass) -> Tiling {
        let (bands, step, chunk, resident) = match (attention.head_size, pass) {
            (128, _) => (1, 32, 32, 2),
            (_, Pass::Forward) => (1, 64, 64, 3),
            _ if attention.drops() => (1, 64, 32, 3),
            (_, Pass::QueryGrad) => (1, 64, 32, 4),
            (_, Pass::KeyGrad) => (1, 64, 16, 3),
        };
        Tiling {
            bands,
            step,
            chunk,
            resident,
        }
    }
}

pub(super) fn flash(attention: &Attention, pass: Pass, tiling: Tiling) -> (Entry, Grid) {
    const WARPS: usize = 4;
    let Tiling {
        bands,
        step,
        chunk,
        resident,
    } = tiling;
    let (name, owned_tiles, statistics) = match pass {
        Pass::Forward => ("flash_forward", 1, 0),
        Pass::QueryGrad => ("flash_query_grad", 2, 0),
        Pass::KeyGrad => ("flash_key_grad", 2, 2),
    };
    let choices = [
        attention.head_size.into(),
        attention.drops().into(),
        bands.into(),
        step.into(),
        chunk.into(),
        resident.into(),
    ];
    let (block_rows, pitch) = (WARPS * bands * 16, attention.head_size * 2 + 16);
    let stage = step * (2 * pitch + statistics * size_of::<f32>());
    let (heads, rows) = pass.extent(attention);
    let grid = Grid {
        shared: owned_tiles * block_rows * pitch + 2 * stage,
        ..Grid::new(heads * rows.div_ceil(block_rows), WARPS * 32)
    };
    (Entry::new(&FLASH, name, &choices), grid)
}

fn portable(attention: &Attention, dtype: DType, pass: Pass) -> (Entry, Grid) {
    let name = match pass {
        Pass::Forward => "portable_forward",
        Pass::QueryGrad => "portable_query_grad",
        Pass::KeyGrad => "portable_key_grad",
    };
    // The largest that fit in registers, and in 48 KiB of shared memory.
    let span: usize = if dtype == DType::F64 { 2 } else { 4 };
    let columns = attention
        .head_size
        .div_ceil(16)
        .clamp(2, 16)
        .next_power_of_two();
    let slabs = attention.head_size.div_ceil(16 * columns).max(1);
    let (heads, rows) = pass.extent(attention);
    let entry = Entry::new(
        &PORTABLE,
        name,
        &[dtype.into(), span.into(), columns.into()],
    );
    (
        entry,
        Grid::new(heads * rows.div_ceil(16 * span) * slabs, 256),
    )
}

pub(super) fn keep(card: &Card, attention: &Attention) -> (Entry, Grid) {
    const THREADS: usize = 256;
    let weights = attention.batch * attention.heads * attention.queries * attention.keys;
    let blocks = weights.div_ceil(THREADS).min(32 * card.multiprocessors);
    // It reads no element, so one type serves all.
    let entry = Entry::new(&KEEP, "attention_keep", &[DType::F32.into()]);
    (entry, Grid::new(blocks, THREADS))
}
