//! History: for each differentiable value, where it came from and what its gradient needs.

use std::sync::Arc;

use super::{pullback::Pullback, sliding::Sweep};
use crate::{
    error::Site,
    graph::{Claim, Graph, Primitive, Slab, ValueId},
    kernel::Scalar,
    shape::Meta,
};

pub(crate) type TapeId = u32;

/// A set of an op's inputs and outputs.
pub(super) type Needs = u16;

pub(super) const fn input(position: usize) -> Needs {
    1 << position
}

pub(super) const fn output(position: usize) -> Needs {
    1 << (MAX_SAVED_INPUTS + position)
}

pub(super) const MAX_SAVED_INPUTS: usize = 12;
pub(super) const ALL_INPUTS: Needs = output(0) - 1;

/// How an op is differentiated. Only its first output has a gradient.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    /// For each input, the values that its gradient reads. The last entry serves any further inputs.
    pub needs: &'static [Needs],
    pub apply: fn(&mut Pullback),
}

/// Where history starts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leaf {
    /// A parameter, by the id of its store.
    Param(u64),
    Watched,
}

/// What a rule must know of its op beyond the shapes.
#[derive(Clone)]
pub(super) enum Detail {
    None,
    Primitive(Primitive),
    Dim(usize),
    Softmax {
        dim: usize,
        log: bool,
    },
    /// The number by which the step knows a user's op.
    Custom(usize),
    Sweeps(Arc<[Sweep]>),
}

#[derive(Clone)]
pub(super) enum Origin {
    Leaf(Leaf),
    Op(Rule, Detail),
    /// `backward` crossed it, at this line, and freed what it had saved.
    Spent(Site),
}

/// An op's input or output.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub meta: Meta,
    pub tape: Option<TapeId>,
    pub saved: Option<ValueId>,
    pub weak: bool,
}

pub(super) struct Entry {
    pub origin: Origin,
    /// The inputs, then the outputs.
    pub links: Vec<Link>,
    pub inputs: usize,
    /// The shape and type of this value's gradient.
    pub meta: Meta,
    /// Grows with each entry, so it orders them topologically.
    pub order: u64,
    pub site: Site,
    references: u32,
}

impl Entry {
    /// Whether its elements are those of its first input, moved, picked or converted.
    pub fn only_moves(&self) -> bool {
        use Primitive::{Gather, Slice};
        match &self.origin {
            Origin::Op(_, Detail::None) => self.inputs == 1,
            Origin::Op(_, Detail::Primitive(op)) => {
                matches!(op, Primitive::Scalar(Scalar::Cast) | Slice(_) | Gather(_))
            }
            _ => false,
        }
    }

    pub fn sources(&self) -> impl Iterator<Item = TapeId> + '_ {
        self.links[..self.inputs]
            .iter()
            .filter_map(|link| link.tape)
    }
}

#[derive(Default)]
pub(super) struct Tape {
    pub entries: Slab<Entry>,
    pub recorded: u64,
}

impl Tape {
    /// A new entry with one reference. It claims its sources and saved values.
    pub fn add(
        &mut self,
        graph: &mut Graph,
        origin: Origin,
        links: Vec<Link>,
        inputs: usize,
        meta: Meta,
        site: Site,
    ) -> TapeId {
        for link in &links {
            link.tape.into_iter().for_each(|source| self.retain(source));
            link.saved
                .into_iter()
                .for_each(|value| graph.retain(value, Claim::Save));
        }
        self.recorded += 1;
        self.entries.insert(Entry {
            origin,
            links,
            inputs,
            meta,
            order: self.recorded,
            site,
            references: 1,
        })
    }

    pub fn retain(&mut self, id: TapeId) {
        self.entries[id].references += 1;
    }

    pub fn release(&mut self, graph: &mut Graph, id: TapeId) {
        if self.entries[id].references > 1 {
            return self.entries[id].references -= 1;
        }
        let mut stack = smallvec::SmallVec::<[TapeId; 8]>::from_elem(id, 1);
        while let Some(id) = stack.pop() {
            self.entries[id].references -= 1;
            if self.entries[id].references == 0 {
                let mut entry = self.entries.remove(id);
                stack.extend(entry.sources());
                unsave(graph, &mut entry);
            }
        }
    }

    pub fn spend(&mut self, graph: &mut Graph, id: TapeId, site: Site) {
        let entry = &mut self.entries[id];
        if let Origin::Op(..) = entry.origin {
            entry.origin = Origin::Spent(site);
            unsave(graph, entry);
        }
    }
}

fn unsave(graph: &mut Graph, entry: &mut Entry) {
    for value in entry.links.iter_mut().filter_map(|link| link.saved.take()) {
        graph.release(value, Claim::Save);
    }
}
