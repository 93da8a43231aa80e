//! History: for each differentiable value, where it came from and what its gradient needs.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{channel_norm::ChannelNorm, pullback::Pullback, resample::Resampling};
use crate::{
    dtype::DType,
    error::Site,
    graph::{Claim, Graph, Primitive, Slab, ValueId, fill},
    kernel::{Scalar, Sweep},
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
    Resampling(Resampling),
    ChannelNorm(ChannelNorm),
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

/// A product with a bias has three.
type Links = SmallVec<[Link; 3]>;

pub(super) struct Entry {
    pub origin: Origin,
    /// The inputs, then the outputs.
    pub links: Links,
    pub inputs: usize,
    /// That of this value's gradient.
    pub dtype: DType,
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
    #[inline(always)]
    pub fn add(
        &mut self,
        graph: &mut Graph,
        origin: Origin,
        links: impl ExactSizeIterator<Item = Link> + Clone,
        inputs: usize,
        dtype: DType,
        site: Site,
    ) -> TapeId {
        for link in links.clone() {
            if let Some(source) = link.tape {
                self.retain(source);
            }
            if let Some(value) = link.saved {
                graph.retain(value, Claim::Save);
            }
        }
        self.recorded += 1;
        let id = self.entries.insert(|| Entry {
            origin,
            links: Links::new(),
            inputs,
            dtype,
            order: self.recorded,
            site,
            references: 1,
        });
        if links.len() > 0 {
            fill(&mut self.entries[id].links, links);
        }
        id
    }

    #[inline]
    pub fn retain(&mut self, id: TapeId) {
        self.entries[id].references += 1;
    }

    #[inline]
    pub fn release(&mut self, graph: &mut Graph, id: TapeId) {
        let entry = &mut self.entries[id];
        entry.references -= 1;
        if entry.references == 0 {
            self.free(graph, id);
        }
    }

    /// With all that only it refers to.
    fn free(&mut self, graph: &mut Graph, id: TapeId) {
        let (mut next, mut others) = (Some(id), Vec::new());
        while let Some(id) = next.take().or_else(|| others.pop()) {
            for position in 0..self.entries[id].links.len() {
                let Link { saved, tape, .. } = self.entries[id].links[position];
                if let Some(value) = saved {
                    graph.release(value, Claim::Save);
                }
                let Some(source) = tape else { continue };
                let entry = &mut self.entries[source];
                entry.references -= 1;
                if entry.references == 0
                    && let Some(other) = next.replace(source)
                {
                    others.push(other);
                }
            }
            self.entries.remove(id);
        }
    }

    #[inline]
    pub fn spend(&mut self, graph: &mut Graph, id: TapeId, site: Site) {
        let entry = &mut self.entries[id];
        if let Origin::Op(..) = entry.origin {
            entry.origin = Origin::Spent(site);
            for value in entry.links.iter_mut().filter_map(|link| link.saved.take()) {
                graph.release(value, Claim::Save);
            }
        }
    }
}
