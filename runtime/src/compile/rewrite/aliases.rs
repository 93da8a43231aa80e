//! Reading a value in place of a copy that has all its elements in the same order.

use rustc_hash::FxHashMap;

use super::{
    edits::ZERO,
    views::{behind, copied, whole},
};
use crate::{
    compile::{
        Fate, Program, Source,
        strided::{Strided, tile},
    },
    graph::{Primitive, ValueRef, Work},
};

/// Queries, keys and values.
const MAX_PARTS: usize = 3;

/// Zeros with parts of one value pasted in. The gradient of a packed projection comes out of
/// attention whole, and is recorded as being cut up and put together like this.
#[derive(Clone)]
struct Patchwork {
    source: ValueRef,
    /// Where each part is here, and where it is in the source.
    parts: Vec<[Strided; 2]>,
}

struct Finder<'p> {
    program: &'p Program,
    producers: &'p [Option<usize>],
    patchworks: &'p FxHashMap<u32, Patchwork>,
}

pub(super) fn forward(program: &mut Program) {
    let producers = program.producers();
    let mut names = Vec::from_iter(0..program.slots.len() as u32);
    let (mut patchworks, mut changed) = (FxHashMap::default(), false);
    for position in 0..program.works.len() {
        for input in &mut program.works[position].inputs {
            input.value = names[input.value as usize];
        }
        let work = &program.works[position];
        let [result] = work.outputs[..] else { continue };
        if result.meta.bytes() == 0 {
            continue;
        }
        let finder = Finder {
            program,
            producers: &producers,
            patchworks: &patchworks,
        };
        let patchwork = finder.patchwork(work);
        let mended = patchwork.as_ref().filter(|patchwork| patchwork.is_whole());
        let original = mended
            .map(|patchwork| patchwork.source)
            .or_else(|| finder.original(result));
        // A copy of state lets an update overwrite that state before the copy's readers have run.
        let is_ours = |value: &ValueRef| {
            matches!(program.slot(value).source, Source::Computed | Source::Arena)
        };
        if let Some(original) = original.filter(is_ours)
            && program.slot(&result).fate <= Fate::Saved
        {
            (names[result.value as usize], changed) = (original.value, true);
        }
        patchworks.extend(patchwork.map(|patchwork| (result.value, patchwork)));
    }
    if changed {
        program.prune();
    }
}

impl Patchwork {
    fn is_whole(&self) -> bool {
        self.parts.iter().all(|[here, there]| here == there)
            && tile(
                self.parts.iter().map(|[here, _]| here),
                self.source.meta.shape.numel(),
            )
    }
}

impl Finder<'_> {
    fn original(&self, copy: ValueRef) -> Option<ValueRef> {
        let same = behind(&self.program.works, self.producers, whole(copy))
            .filter(|view| *view == whole(view.0) && view.0.meta.bytes() == copy.meta.bytes());
        Some(same.last()?.0)
    }

    fn is_zeros(&self, value: &ValueRef) -> bool {
        let producer = self.producers[value.value as usize].map(|at| &self.program.works[at]);
        producer.is_some_and(|work| work.primitive == ZERO)
    }

    fn patchwork(&self, work: &Work) -> Option<Patchwork> {
        let (base, bytes) = (work.inputs.first()?, work.outputs[0].meta.bytes());
        let Primitive::Paste { window, .. } = &work.primitive else {
            let mut moved = self.patchworks.get(&base.value)?.clone();
            let places = copied(work)?.1.inverse(base.meta.shape.numel())?;
            for [here, _] in &mut moved.parts {
                *here = places.pick(here)?;
            }
            return Some(moved);
        };
        let (source, there) = behind(&self.program.works, self.producers, whole(work.inputs[1]))
            .last()
            .filter(|(source, _)| source.meta.bytes() == bytes)?;
        let mut parts = match self.patchworks.get(&base.value) {
            Some(so_far) if so_far.source.value == source.value => so_far.parts.clone(),
            _ if self.is_zeros(base) => Vec::new(),
            _ => return None,
        };
        parts.push([Strided::of(window), there]);
        (parts.len() <= MAX_PARTS).then_some(Patchwork { source, parts })
    }
}
