//! Finding the value behind a slice or broadcast, and whether reading that instead costs memory.

use super::edits::{CAST, NEAR};
use crate::{
    compile::{Fate, Program, Source, strided::Strided},
    graph::{Primitive, ValueRef, Work},
    kernel::Kernel,
    sorting::Sorting,
};

/// Longer chains of views are rare, and following them would take quadratic time.
const MAX_DEPTH: usize = 8;

/// Some elements of a value.
pub(super) type View = (ValueRef, Strided);

/// What `work` copies, if copying is all that it does.
pub(super) fn copied(work: &Work) -> Option<View> {
    let (source, result) = (*work.inputs.first()?, work.outputs.first()?.meta);
    match &work.primitive {
        Primitive::Slice(window) if result.bytes() > 0 => Some((source, Strided::of(window))),
        cast if *cast == CAST && source.meta.dtype == result.dtype && result.bytes() > 0 => {
            let (from, to) = (source.meta.shape, result.shape);
            let dim = |back| match from.size_from_end(back) {
                1 => (to.size_from_end(back), 0),
                size => (size, from.strides()[from.len() - 1 - back]),
            };
            Some((source, Strided::new(0, (0..to.len()).rev().map(dim))))
        }
        _ => None,
    }
}

/// The same elements in each value that they were copied from, nearest first.
pub(super) fn behind<'p>(
    works: &'p [Work],
    producers: &'p [Option<usize>],
    view: View,
) -> impl Iterator<Item = View> + 'p {
    let next = |(value, places): &View| {
        let (source, positions) = copied(&works[producers[value.value as usize]?])?;
        Some((source, positions.pick(places)?))
    };
    std::iter::successors(next(&view), next).take(MAX_DEPTH)
}

pub(super) fn whole(value: ValueRef) -> View {
    (value, Strided::dense(value.meta.shape.numel()))
}

/// The inputs that the kernel can read through strides.
fn strided_inputs(work: &Work) -> &[ValueRef] {
    let count = match &work.primitive {
        Primitive::Kernel(Kernel::Matmul(_)) => 2,
        Primitive::Kernel(kernel) => kernel.attention().map_or(0, |spec| spec.sources),
        _ => 0,
    };
    &work.inputs[..count]
}

/// Reading a source in place of its copy keeps the source until then, and it may be much larger.
pub(super) struct Sources {
    producers: Vec<Option<usize>>,
    /// By slot, the position until which it is kept anyway.
    kept_until: Vec<usize>,
    /// Its last reader works in place, so a later one would force a copy.
    rewritten: Vec<bool>,
    /// It is stored for others whatever products and attention read.
    stored: Vec<bool>,
    /// The bytes of its copies that need not be stored if it is.
    replaces: Vec<usize>,
}

impl Sources {
    /// `None` if no product or attention reads a copy.
    pub fn of(program: &Program) -> Option<Sources> {
        let (works, producers) = (&program.works, program.producers());
        let is_copy = |input: &&ValueRef| {
            producers[input.value as usize].is_some_and(|at| copied(&works[at]).is_some())
        };
        let mut copies = Vec::from_iter(works.iter().flat_map(strided_inputs).filter(is_copy));
        if copies.is_empty() {
            return None;
        }
        let count = program.slots.len();
        let (mut kept_until, mut rewritten) = (vec![0; count], vec![false; count]);
        let mut stored = Vec::from_iter(program.slots.iter().map(|slot| slot.fate > Fate::Saved));
        for (position, work) in works.iter().enumerate() {
            let in_place = matches!(
                work.primitive,
                Primitive::Paste { .. }
                    | Primitive::Put(_)
                    | Primitive::Kernel(Kernel::ScatterAdd(_) | Kernel::ScatterReduce(..))
            );
            for (number, input) in work.inputs.iter().enumerate() {
                let slot = input.value as usize;
                (kept_until[slot], rewritten[slot]) = (position, in_place && number == 0);
                stored[slot] |= number >= strided_inputs(work).len()
                    && producers[slot].is_some_and(|at| works[at].phase != work.phase);
            }
        }
        for (until, slot) in kept_until.iter_mut().zip(&program.slots) {
            if slot.fate != Fate::Temporary || slot.source == (Source::Heap { donated: false }) {
                *until = works.len();
            }
        }
        copies.order_by(|copy| copy.value);
        copies.dedup_by_key(|copy| copy.value);
        let mut replaces = vec![0; count];
        for copy in copies.iter().filter(|copy| !stored[copy.value as usize]) {
            for (source, _) in behind(works, &producers, whole(**copy)) {
                replaces[source.value as usize] += copy.meta.bytes();
            }
        }
        Some(Sources {
            producers,
            kept_until,
            rewritten,
            stored,
            replaces,
        })
    }

    /// What the work at `position` can read in place of `view` at no cost in memory, nearest first.
    pub fn instead_of<'p>(
        &'p self,
        works: &'p [Work],
        position: usize,
        view: View,
    ) -> impl Iterator<Item = View> + 'p {
        let copy = view.0.value as usize;
        behind(works, &self.producers, view).filter(move |(source, _)| {
            let slot = source.value as usize;
            let pays = !self.stored[copy] && self.replaces[slot] >= source.meta.bytes();
            let until = self.kept_until[slot];
            until >= position || !self.rewritten[slot] && (pays || until + NEAR >= position)
        })
    }
}
