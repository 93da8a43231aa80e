//! A step's values and the work that has not yet run, as plain data.
//!
//! Values are counted references into a flat table, so nothing here recurses.

mod lists;
mod primitive;
mod rows;
mod select;
mod slab;

use smallvec::SmallVec;

pub(crate) use lists::{fill, mapped};
pub(crate) use primitive::Primitive;
pub(crate) use rows::RowWrite;
pub(crate) use select::Goal;
pub(crate) use slab::Slab;

use crate::{
    error::{Error, Site},
    kernel::{Check, Effect, Exchange, Kernel, Reuse},
    memory::Storage,
    shape::Meta,
};

pub(crate) type ValueId = u32;

/// A value as one op sees it. Values are dense, so a reshape is only another `meta`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueRef {
    pub value: ValueId,
    pub meta: Meta,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    /// Work that the user's code asked for. A nonzero `checkpoint` names the region that it is in.
    Forward { checkpoint: u32 },
    /// Work that `backward` recorded.
    Backward,
    /// Forward work whose result was not kept. It runs again when something needs it.
    Redo,
    /// Forward work of an earlier program of the step, as it was compiled. It runs only if the planner
    /// wants its result again, and is never queued.
    Past,
}

impl Phase {
    pub fn is_forward(self) -> bool {
        matches!(self, Phase::Forward { .. })
    }

    /// How work of this phase refers to its inputs.
    pub fn claim(self) -> Claim {
        match self {
            Phase::Forward { .. } => Claim::Hold,
            Phase::Backward | Phase::Redo | Phase::Past => Claim::Save,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Work {
    pub primitive: Primitive,
    pub inputs: SmallVec<[ValueRef; 2]>,
    pub outputs: SmallVec<[ValueRef; 1]>,
    pub phase: Phase,
    pub site: Site,
}

impl Work {
    /// Whether it changes state or talks to other ranks, so that no other work may move across it.
    pub fn is_barrier(&self) -> bool {
        self.effect().comes_last() || self.exchange().is_some()
    }

    #[inline]
    pub fn effect(&self) -> Effect {
        self.primitive.effect()
    }

    /// The `(input, output)` pairs that it always gives one address.
    pub fn in_place(&self) -> Vec<(usize, usize)> {
        match &self.primitive {
            // An update's has hundreds of operands, and is asked in every step.
            Primitive::Kernel(Kernel::Fused(fused)) => {
                let mut pairs = Vec::with_capacity(fused.outputs);
                for (input, reuse) in fused.inputs.iter().enumerate() {
                    if let Reuse::InPlace(output) = reuse {
                        pairs.push((input, *output));
                    }
                }
                pairs
            }
            Primitive::Kernel(kernel) => kernel.signature().in_place().collect(),
            Primitive::Assign | Primitive::Restore(_) => vec![(0, 0)],
            _ => Vec::new(),
        }
    }

    /// What it does with the other ranks, if it is a collective.
    pub fn exchange(&self) -> Option<Exchange> {
        match &self.primitive {
            Primitive::Kernel(Kernel::Collective(collective)) => Some(collective.exchange),
            _ => None,
        }
    }

    /// Whether it may run once more, for a result that was dropped.
    pub fn is_repeatable(&self) -> bool {
        let is_check = matches!(self.primitive, Primitive::Kernel(Kernel::Check(check)) if !matches!(check, Check::Unmet(_)));
        self.phase != Phase::Backward && !self.is_barrier() && !is_check
    }

    /// Whether it repeats each element a few times. A kernel that computed it would have to split its
    /// innermost dimension there, and so could not take whole vectors.
    pub fn stretches_briefly(&self) -> bool {
        const BRIEF: usize = 64;
        let ([x], times) = (
            &self.inputs[..],
            self.outputs[0].meta.shape.size_from_end(0),
        ) else {
            return false;
        };
        let is_column = x.meta.shape.numel() > 1 && x.meta.shape.size_from_end(0) == 1;
        self.primitive.is_elementwise() && is_column && (2..BRIEF).contains(&times)
    }

    pub fn name(&self) -> &'static str {
        self.primitive.name()
    }
}

/// A kind of reference to a value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Claim {
    /// By a handle or by forward work.
    Hold,
    /// For a gradient. A value that is only saved may be dropped and recomputed.
    Save,
}

#[derive(Clone)]
pub(crate) enum Data {
    Pending,
    Ready(Storage),
    /// It has been computed, and can be again from its origin.
    Dropped,
    /// A number or a few. They reach kernels at run time, so changing one compiles nothing.
    Literal(SmallVec<[u8; 8]>),
    Failed(Error),
}

impl Data {
    #[inline]
    pub fn storage(&self) -> Option<&Storage> {
        match self {
            Data::Ready(storage) => Some(storage),
            _ => None,
        }
    }
}

pub(crate) struct Value {
    pub data: Data,
    pub holds: u32,
    pub saves: u32,
    /// By the step's past, which starts from it.
    pub pins: u32,
    /// Its number in the step's past and its size, if that can make it again.
    pub origin: Option<(u32, usize)>,
    /// Work in the queue names this value as an output.
    pub awaited: bool,
    /// A parameter or other state, whose address stays the same from step to step.
    pub lasting: bool,
    /// It is computed from a lasting value.
    descends: bool,
    /// A program or the user has seen it, so nothing can be put in its place.
    pub observed: bool,
    /// Scratch space for one pass over the graph, zero between passes.
    pub mark: u32,
}

impl Value {
    /// Held once.
    #[inline(always)]
    fn new(data: Data) -> Self {
        Value {
            data,
            holds: 1,
            saves: 0,
            pins: 0,
            origin: None,
            awaited: false,
            lasting: false,
            descends: false,
            observed: false,
            mark: 0,
        }
    }

    pub fn is_claimed(&self) -> bool {
        self.holds > 0 || self.saves > 0
    }

    /// Whether it is a parameter or other state, or is computed from one in this step.
    pub fn is_from_state(&self) -> bool {
        self.lasting || self.descends
    }

    fn count(&mut self, claim: Claim) -> &mut u32 {
        match claim {
            Claim::Hold => &mut self.holds,
            Claim::Save => &mut self.saves,
        }
    }
}

#[derive(Default)]
pub(crate) struct Graph {
    pub values: Slab<Value>,
    /// In recorded order.
    pending: Vec<Work>,
    /// How much work has been queued since all of it was last taken.
    backlog: usize,
}

impl Graph {
    /// Makes room for so much work, and its values.
    pub fn reserve(&mut self, works: usize) {
        self.pending.reserve(works);
        self.values.reserve(4 * works);
    }

    /// A new value, held once.
    #[inline(always)]
    pub fn add(&mut self, data: Data) -> ValueId {
        self.values.insert(|| Value::new(data))
    }

    pub fn backlog(&self) -> usize {
        self.backlog
    }

    #[inline]
    pub fn retain(&mut self, id: ValueId, claim: Claim) {
        *self.values[id].count(claim) += 1;
    }

    #[inline]
    pub fn release(&mut self, id: ValueId, claim: Claim) {
        *self.values[id].count(claim) -= 1;
        self.collect(id);
    }

    pub fn unpin(&mut self, id: ValueId) {
        self.values[id].pins -= 1;
        self.collect(id);
    }

    #[inline]
    fn collect(&mut self, id: ValueId) {
        let value = &self.values[id];
        if !value.is_claimed() && !value.awaited && value.pins == 0 {
            self.free(id);
        }
    }

    /// Apart, so that the usual release, which frees nothing, is inlined.
    #[inline(never)]
    fn free(&mut self, id: ValueId) {
        self.values.remove(id);
    }

    /// Queues work. Its outputs become new values, which are held once
    /// and shown to `made`. If an input has failed, so do they.
    #[inline(always)]
    pub fn push(&mut self, work: impl FnOnce() -> Work, mut made: impl FnMut(ValueId)) {
        // Work is large, so it is built where it will lie.
        self.pending.extend(std::iter::once_with(work));
        let work = self.pending.last_mut().expect("it was just added");
        let (mut descends, mut failure) = (false, None);
        let claim = work.phase.claim();
        for input in &work.inputs {
            let value = &mut self.values[input.value];
            *value.count(claim) += 1;
            descends |= value.is_from_state();
            if let Data::Failed(error) = &value.data {
                failure.get_or_insert_with(|| error.clone());
            }
        }
        for output in &mut work.outputs {
            output.value = self.values.insert(|| Value {
                awaited: true,
                descends,
                ..Value::new(Data::Pending)
            });
            made(output.value);
        }
        match failure {
            Some(error) => {
                let work = self.pending.pop().expect("it was just added");
                self.spoil(&work, &error);
            }
            None => self.backlog += 1,
        }
    }

    fn enlist(&mut self, work: &Work) {
        let mut descends = false;
        for input in &work.inputs {
            let input = &mut self.values[input.value];
            *input.count(work.phase.claim()) += 1;
            descends |= input.is_from_state();
        }
        for output in &work.outputs {
            let output = &mut self.values[output.value];
            (output.awaited, output.descends) = (true, descends);
        }
    }

    /// Queues work that has just run, to run again for the outputs that were not kept.
    pub fn redo_later(&mut self, mut works: Vec<Work>) {
        for work in &mut works {
            work.phase = Phase::Redo;
            for output in &mut work.outputs {
                if !matches!(self.values[output.value].data, Data::Pending) {
                    output.value = self.add(Data::Pending);
                    self.values[output.value].holds = 0;
                }
            }
            self.enlist(work);
        }
        self.pending.splice(..0, works);
    }

    /// Queues selected work again, as it was, because it could not run.
    pub fn put_back(&mut self, works: Vec<Work>) {
        works.iter().for_each(|work| self.enlist(work));
        self.pending.splice(..0, works);
    }

    /// Makes queued work read other values, where `substitute` gives one.
    pub fn redirect(&mut self, substitute: impl Fn(ValueId) -> Option<ValueId>) {
        let mut pending = std::mem::take(&mut self.pending);
        for work in &mut pending {
            for input in &mut work.inputs {
                if let Some(new) = substitute(input.value) {
                    self.retain(new, work.phase.claim());
                    self.release(std::mem::replace(&mut input.value, new), work.phase.claim());
                }
            }
        }
        self.pending = pending;
    }

    /// Drops the claims of work that has been selected, and frees nothing yet: what
    /// remains claimed is what must outlast it. [`Graph::collect_all`] frees the rest.
    #[inline]
    pub fn withdraw(&mut self, work: &Work) {
        let claim = work.phase.claim();
        for input in &work.inputs {
            *self.values[input.value].count(claim) -= 1;
        }
    }

    pub fn collect_all<'a>(&mut self, values: impl Iterator<Item = &'a ValueId>) {
        values.for_each(|id| self.collect(*id));
    }

    /// Forgets work that has been taken from the queue.
    pub fn retire(&mut self, work: &Work) {
        for output in &work.outputs {
            self.values[output.value].awaited = false;
            self.collect(output.value);
        }
        for input in &work.inputs {
            self.release(input.value, work.phase.claim());
        }
    }

    /// Forgets all queued work; what it would have computed holds `error`.
    pub fn fail(&mut self, error: &Error) {
        self.backlog = 0;
        for work in std::mem::take(&mut self.pending) {
            self.spoil(&work, error);
        }
    }

    fn spoil(&mut self, work: &Work, error: &Error) {
        for output in &work.outputs {
            self.values[output.value].data = Data::Failed(error.clone());
        }
        self.retire(work);
    }

    /// Drops every claim but those of queued work, and one hold on each of `wanted`.
    pub fn keep_only(&mut self, wanted: &[ValueId]) {
        for value in self.values.iter_mut() {
            (value.holds, value.saves) = (0, 0);
        }
        for work in &self.pending {
            let claim = work.phase.claim();
            for input in &work.inputs {
                *self.values[input.value].count(claim) += 1;
            }
        }
        wanted.iter().for_each(|id| self.retain(*id, Claim::Hold));
        self.values
            .retain(|value| value.is_claimed() || value.awaited || value.pins > 0);
    }
}
