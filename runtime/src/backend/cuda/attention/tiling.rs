//! Which of our kernels takes a call, and on what grid.

use super::problem::{self, Problem};
use crate::{
    backend::cuda::{
        card::Card,
        commands::{Commands, Grid},
        entry::{Entry, SourceFile},
        kernels::geometry::{pack, source},
        signals::TICKETS,
    },
    dtype::DType,
    kernel::Attention,
};

static FLASH: SourceFile = source!(
    "../kernels/map/scalar.cuh",
    "../kernels/tensor_cores.cuh",
    "../kernels/warpgroup.cuh",
    "kernels/problem.cuh",
    "kernels/flash.cuh",
    "kernels/flash_block.cuh",
    "kernels/flash_forward.cu",
    "kernels/flash_query_grad.cu",
    "kernels/flash_key_grad.cu"
);
static PORTABLE: SourceFile = source!(
    "../kernels/map/scalar.cuh",
    "kernels/problem.cuh",
    "kernels/portable.cuh",
    "kernels/portable_forward.cu",
    "kernels/portable_query_grad.cu",
    "kernels/portable_key_grad.cu"
);

/// What flash kernels pad heads to.
const HEAD_SIZES: [usize; 7] = [32, 64, 80, 96, 128, 192, 256];
const GROUP_THREADS: usize = 128;
const GROUP_ROWS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    QueryGrad,
    /// The keys' and values' gradients. It reads the notes that `QueryGrad` leaves in the workspace.
    KeyGrad,
    BiasGrad,
}

impl Pass {
    /// How many heads there are in the whole batch, and the rows in each, that the pass writes.
    fn extent(self, problem: &Problem) -> (usize, usize) {
        let (heads, rows) = match self {
            Pass::KeyGrad => (problem.kv_heads, problem.keys),
            _ => (problem.heads, problem.query_end - problem.first_query),
        };
        (problem.batch as usize * heads as usize, rows as usize)
    }

    fn name(self, is_flash: bool) -> &'static str {
        let names = match self {
            Pass::Forward => ["portable_forward", "flash_forward"],
            Pass::QueryGrad | Pass::BiasGrad => ["portable_query_grad", "flash_query_grad"],
            Pass::KeyGrad => ["portable_key_grad", "flash_key_grad"],
        };
        names[usize::from(is_flash)]
    }
}

/// The template arguments that flash.cuh describes.
#[derive(Clone, Copy, Debug)]
struct Tiling {
    head: usize,
    groups: usize,
    resident: usize,
    step: usize,
    chunk: usize,
    held: bool,
}

impl Tiling {
    /// The largest steps that leave a multiprocessor registers for several groups. `None` if flash
    /// kernels cannot take the call.
    fn of(card: &Card, attention: &Attention, dtype: DType, pass: Pass) -> Option<Tiling> {
        let head = HEAD_SIZES
            .into_iter()
            .find(|size| *size >= attention.head_size)?;
        (card.is_ampere_or_later() && (dtype == DType::Bf16 || attention.tf32)).then_some(())?;
        let (is_lean, bytes) = (
            attention.is_plain() && !attention.drops(),
            head * dtype.size(),
        );
        let has_wgmma = card.has_wgmma() && dtype == DType::Bf16;
        let [groups, resident, step, chunk] = match (head, pass) {
            _ if !has_wgmma => match pass {
                Pass::Forward if bytes <= 128 => [1, 3, 64, 64],
                _ if bytes <= 128 => [1, 3, 64, 32],
                Pass::KeyGrad if head > 128 => [1, 1, 32, 16],
                _ => [1, 2, 32, 32],
            },
            (..=64, Pass::Forward) if is_lean => [2, 2, 128, 64],
            (..=64, Pass::Forward) => [1, 3, 64, 64],
            (..=64, Pass::KeyGrad) if is_lean => [1, 3, 64, 64],
            (..=64, _) if is_lean => [2, 2, 64, 64],
            (..=64, _) => [1, 3, 64, 32],
            (..=128, Pass::Forward) if is_lean => [2, 2, 64, 64],
            (..=128, Pass::QueryGrad) if is_lean => [3, 1, 64, 64],
            (..=128, Pass::KeyGrad) if !is_lean => [1, 2, 64, 32],
            (..=128, _) => [1, 2, 64, 64],
            (_, Pass::Forward) => [2, 1, 64, 64],
            (192, Pass::KeyGrad) => [2, 1, 32, 16],
            _ => [2, 1, 32, 32],
        };
        let held = !has_wgmma && bytes <= 256;
        let steps = [step, step / 2].into_iter().filter(|step| *step >= 16);
        let tiling = |step: usize| Tiling {
            head,
            groups,
            resident,
            step,
            chunk: chunk.min(step),
            held,
        };
        // A block's own variables take a little too.
        (steps.map(tiling))
            .find(|tiling| tiling.shared(dtype, pass, groups) + 512 <= card.shared_memory)
    }

    fn shared(&self, dtype: DType, pass: Pass, groups: usize) -> usize {
        const ALIGNMENT: usize = 1024;
        let owned = if pass == Pass::Forward { 1 } else { 2 } * groups * GROUP_ROWS;
        let notes = if pass == Pass::KeyGrad {
            2 * self.step * NOTE_BYTES
        } else {
            0
        };
        ALIGNMENT
            + (4 * self.step + owned) * (self.head * dtype.size()).next_multiple_of(128)
            + notes
    }
}

/// The most that a query's note takes.
pub(super) const NOTE_BYTES: usize = 16;

/// The passes share their notes, so they are all of one kind.
pub(super) fn uses_tensor_cores(card: &Card, attention: &Attention, dtype: DType) -> bool {
    let mut passes = [Pass::Forward, Pass::QueryGrad, Pass::KeyGrad].into_iter();
    passes.all(|pass| Tiling::of(card, attention, dtype, pass).is_some())
}

/// The entry never depends on a length, so a new one compiles nothing.
pub(super) fn choose(
    plan: &mut Commands,
    attention: &Attention,
    dtype: DType,
    pass: Pass,
    problem: &mut Problem,
) -> (Entry, Grid) {
    let tiling = Tiling::of(&plan.card, attention, dtype, pass);
    match tiling.filter(|_| uses_tensor_cores(&plan.card, attention, dtype)) {
        Some(tiling) => flash(plan, attention, dtype, pass, tiling, problem),
        None => portable(attention, dtype, pass, problem),
    }
}

fn flash(
    plan: &mut Commands,
    attention: &Attention,
    dtype: DType,
    pass: Pass,
    tiling: Tiling,
    problem: &mut Problem,
) -> (Entry, Grid) {
    /// What the blocks that run together may stream, to find it in the second cache.
    const CACHED_BYTES: usize = 16 << 20;
    const FEWEST_KEYS: usize = 256;
    const MAX_SHARERS: usize = 16;
    let Tiling { head, step, .. } = tiling;
    if pass == Pass::Forward
        && attention.queries == 1
        && attention.bias.is_none()
        && !attention.drops()
    {
        problem.stack_heads();
    }
    let (heads, rows) = pass.extent(problem);
    let groups = tiling.groups.min(rows.div_ceil(GROUP_ROWS)).max(1);
    let (blocks, threads) = (
        heads * rows.div_ceil(groups * GROUP_ROWS),
        groups * GROUP_THREADS,
    );
    let readers = (problem.heads / problem.kv_heads) as usize;
    let streamed = match pass {
        Pass::KeyGrad => attention.queries * readers,
        _ => attention.keys.div_ceil(readers.max(1)),
    };
    let sections = (heads * streamed * 2 * head * dtype.size()).div_ceil(CACHED_BYTES);
    problem.section = heads.div_ceil(sections.max(1)) as u32;
    // Too few queries to fill the card share out their keys.
    let idle = (2 * plan.card.multiprocessors).min(TICKETS) / blocks.max(1);
    let sharers = match pass {
        Pass::Forward | Pass::BiasGrad => {
            idle.min(attention.keys / FEWEST_KEYS).clamp(1, MAX_SHARERS)
        }
        Pass::KeyGrad if head == 256 => 2,
        Pass::KeyGrad | Pass::QueryGrad => 1,
    };
    if pass == Pass::Forward && sharers > 1 {
        problem.partials =
            plan.scratch(blocks * sharers * threads * (head / 2 + 4) * size_of::<f32>());
    }
    let choices = [
        dtype.into(),
        head.into(),
        tiling.groups.into(),
        tiling.resident.into(),
        step.into(),
        tiling.chunk.into(),
        tiling.held.into(),
        problem::rows_are_aligned(attention, pack(dtype)).into(),
        attention.drops().into(),
        attention.is_plain().into(),
        (pass == Pass::BiasGrad).into(),
    ];
    let grid = Grid {
        blocks: [blocks, sharers, 1],
        threads,
        shared: tiling.shared(dtype, pass, groups),
    };
    (Entry::new(&FLASH, pass.name(true), &choices), grid)
}

fn portable(attention: &Attention, dtype: DType, pass: Pass, problem: &Problem) -> (Entry, Grid) {
    // The largest that fit in registers, and in 48 KiB of shared memory.
    let span: usize = if dtype == DType::F64 { 2 } else { 4 };
    let columns = (attention.head_size.div_ceil(16).clamp(2, 16)).next_power_of_two();
    let slabs = attention.head_size.div_ceil(16 * columns).max(1);
    let (heads, rows) = pass.extent(problem);
    let choices = [dtype.into(), span.into(), columns.into()];
    let grid = Grid::new(heads * rows.div_ceil(16 * span) * slabs, 256);
    (Entry::new(&PORTABLE, pass.name(false), &choices), grid)
}
