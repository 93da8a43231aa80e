//! Maps as CUDA C++, built from the headers of `kernels/map`.

mod bias;
mod text;

use std::ops::Range;

use smallvec::SmallVec;

pub(super) use self::bias::{BIAS, BiasCode};
use crate::{
    dtype::DType,
    kernel::{Map, Op, Register, Selection, Stages, When},
};

/// The name that [`MapCode::definition`] gives its kernel.
pub(super) const KERNEL: &str = "fused";

/// The numbers of a `Geometry`, before its dimensions' three each.
pub(super) const GEOMETRY_NUMBERS: usize = 12;

/// All that decides a generated kernel's code. No size is part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct MapCode {
    pub steps: Vec<Step>,
    pub stages: Stages,
    /// What runs for the rows before each pass, and after the last.
    between: SmallVec<[Selection; 5]>,
    pub rank: usize,
    pub reduced: Range<usize>,
    /// Some position needs more than 31 bits.
    pub is_wide: bool,
    pub when: When,
    /// How many maps one launch can take.
    pub capacity: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub op: Op,
    pub dtype: DType,
    args: SmallVec<[Register; 4]>,
    pub reach: Option<Reach>,
    /// Whether the points of a pack differ to it.
    pub is_spread: bool,
}

/// What the code must know of an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Reach {
    pub inner: Stride,
    pub has_strides: bool,
    pub has_ranges: bool,
    pub has_index: bool,
}

/// How an access moves from one point of a pack to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stride {
    Zero,
    One,
    /// Any other stride, or an index that differs.
    Any,
}

impl Step {
    /// How many of a `Member`'s words are its own: an address or first position, then an index's
    /// stride; or else a bound and a tag.
    pub fn words(&self) -> usize {
        match (self.op, self.reach) {
            (Op::Checked { .. }, _) => 2,
            (Op::Inside, _) | (_, None) => 0,
            (_, Some(reach)) => 1 + usize::from(reach.has_index),
        }
    }

    /// How many of its numbers: strides, then ranges.
    pub fn numbers(&self, rank: usize) -> usize {
        let each =
            |reach: Reach| usize::from(reach.has_strides) + 2 * usize::from(reach.has_ranges);
        self.reach.map_or(0, each) * rank
    }
}

impl MapCode {
    pub fn new(map: &Map, when: When) -> Self {
        /// Leaves room for the threads past the end, and for their steps.
        const NARROW_LIMIT: usize = (1 << 31) - (1 << 24);
        let (domain, stages) = (&map.domain, Stages::of(map));
        let last = domain.rank() - 1;
        let mut steps = Vec::<Step>::with_capacity(map.code.len());
        let mut extent = domain.numel();
        for step in &map.code {
            let is_spread = |register: Register| steps[usize::from(register)].is_spread;
            let reach = step.access.as_ref().map(|access| {
                let spans = domain.sizes.iter().zip(access.strides);
                extent = extent.max(
                    spans
                        .map(|(size, stride)| size * stride.unsigned_abs())
                        .sum(),
                );
                Reach {
                    inner: match access.strides[last] {
                        _ if step.index().is_some_and(is_spread) => Stride::Any,
                        0 => Stride::Zero,
                        1 => Stride::One,
                        _ => Stride::Any,
                    },
                    has_strides: access.strides.iter().any(|stride| *stride != 0),
                    has_ranges: access.valid.is_some(),
                    has_index: step.index().is_some(),
                }
            });
            let is_spread = match (step.op, reach) {
                (Op::Reduce(_), _) => !domain.reduced.contains(&last),
                (_, Some(reach)) => reach.inner != Stride::Zero,
                (_, None) => step.args.iter().copied().any(is_spread),
            };
            steps.push(Step {
                op: step.op.kind(),
                dtype: step.dtype,
                args: step.args.clone(),
                reach,
                is_spread,
            });
        }
        MapCode {
            steps,
            between: (0..=stages.passes.len())
                .map(|pass| stages.before(pass))
                .collect(),
            stages,
            rank: domain.rank(),
            reduced: domain.reduced.clone(),
            is_wide: extent > NARROW_LIMIT,
            when,
            capacity: 1,
        }
    }

    pub fn reduces(&self) -> bool {
        !self.reduced.is_empty()
    }

    pub fn reductions(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.steps.len()).filter(|position| matches!(self.steps[*position].op, Op::Reduce(_)))
    }

    /// How many neighbouring points a thread takes, where alignment allows.
    pub fn pack(&self) -> usize {
        let is_moved =
            |step: &&Step| step.is_spread && matches!(step.op, Op::Load(_) | Op::Store(_));
        match self
            .steps
            .iter()
            .filter(is_moved)
            .map(|step| step.dtype.size())
            .min()
        {
            // An update may work on far memory, which has no cache to join the halves of a wide pack.
            Some(..4) if self.when == When::Always => 8,
            _ if self.steps.iter().any(|step| step.is_spread) => 4,
            _ => 1,
        }
    }

    /// Whether its blocks can take tiles, for an operand that lies crosswise.
    pub fn may_tile(&self) -> bool {
        let is_strided = |step: &Step| step.reach.is_some_and(|reach| reach.inner == Stride::Any);
        !self.reduces() && self.rank > 1 && self.steps.iter().any(is_strided)
    }

    /// Where an instruction's own words and numbers start in a `Member`. The first word is the workspace.
    fn firsts(&self, position: usize) -> [usize; 2] {
        let earlier = self.steps[..position].iter();
        let words = earlier.clone().map(Step::words).sum::<usize>();
        [1 + words, earlier.map(|step| step.numbers(self.rank)).sum()]
    }

    /// How many words and numbers a `Member` has, besides its geometry.
    fn member_lengths(&self) -> [usize; 2] {
        self.firsts(self.steps.len()).map(|len| len.max(1))
    }

    pub fn member_bytes(&self) -> usize {
        let [words, numbers] = self.member_lengths();
        let numbers = GEOMETRY_NUMBERS + 3 * self.rank + numbers;
        (8 * words + numbers * if self.is_wide { 8 } else { 4 }).next_multiple_of(8)
    }
}

/// The type's name in `prelude.cuh`.
pub(super) fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "u8",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::Bf16 => "bf16",
        DType::F32 => "float",
        DType::F64 => "double",
        other => unreachable!("CUDA has no {other}"),
    }
}
