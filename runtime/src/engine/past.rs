//! What a step's earlier programs did, so that the values which they left can be dropped and made again.
//!
//! Every slot of every program has a number here. A value's *origin* is the number of the slot that it
//! came from, and the inputs that it was made from are *pinned* in the graph.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    compile::Recipe,
    graph::{Graph, Phase, Value, ValueId, Work},
};

/// With no gradient to come, the past goes back so many programs, or a long loop would keep all its inputs.
const MAX_WITHOUT_TAPE: usize = 4;

#[derive(Default)]
pub(super) struct Past {
    episodes: Vec<Episode>,
    /// The next free number.
    next: u32,
    /// How many works there are, and were after the last sweep.
    works: usize,
    swept: usize,
    without_tape: usize,
}

struct Episode {
    /// The number of its slot zero.
    base: u32,
    recipe: Arc<Recipe>,
    /// By slot, for its inputs.
    links: FxHashMap<u32, Link>,
}

#[derive(Clone, Copy)]
enum Link {
    Earlier(u32),
    Pinned(ValueId),
}

/// Work whose operands are numbers.
#[derive(Default)]
pub(super) struct Lineage {
    pub works: Vec<Work>,
    /// By number, what it starts from.
    pub pinned: FxHashMap<u32, ValueId>,
}

impl Past {
    pub fn is_empty(&self) -> bool {
        self.episodes.is_empty()
    }

    /// Notes a program that has run. `value` gives the one in each of its slots.
    pub fn add(
        &mut self,
        graph: &mut Graph,
        recipe: Arc<Recipe>,
        value: impl Fn(u32) -> ValueId,
        has_tape: bool,
    ) {
        let next = (self.next.checked_add(recipe.slots)).expect("a step makes under 2^32 values");
        let base = std::mem::replace(&mut self.next, next);
        let link = |slot: &u32| {
            let input = &mut graph.values[value(*slot)];
            input.pins += u32::from(input.origin.is_none());
            (
                *slot,
                input
                    .origin
                    .map_or(Link::Pinned(value(*slot)), |(number, _)| {
                        Link::Earlier(number)
                    }),
            )
        };
        let links = recipe.inputs.iter().map(link).collect();
        for &(slot, bytes) in &recipe.results {
            graph.values[value(slot)].origin = Some((base + slot, bytes));
        }
        self.without_tape = if has_tape { 0 } else { self.without_tape + 1 };
        self.works += recipe.works.len();
        self.episodes.push(Episode {
            base,
            recipe,
            links,
        });
    }

    /// The work that leads to these numbers, in order. It stops at those that are `at_hand`.
    pub fn lineage(
        &self,
        wanted: impl IntoIterator<Item = u32>,
        at_hand: impl Fn(u32) -> bool,
    ) -> Lineage {
        let (mut needed, mut lineage) = (FxHashSet::from_iter(wanted), Lineage::default());
        for Episode {
            base,
            recipe,
            links,
        } in self.episodes.iter().rev()
        {
            for work in recipe.works.iter().rev() {
                if !work
                    .outputs
                    .iter()
                    .any(|output| needed.contains(&(base + output.value)))
                {
                    continue;
                }
                let mut work = Work {
                    phase: Phase::Past,
                    ..work.clone()
                };
                work.outputs
                    .iter_mut()
                    .for_each(|output| output.value += base);
                for input in &mut work.inputs {
                    let link = links.get(&input.value).copied();
                    input.value += base;
                    match link {
                        Some(Link::Earlier(number)) => input.value = number,
                        Some(Link::Pinned(value)) => _ = lineage.pinned.insert(input.value, value),
                        None => {}
                    }
                    needed.extend((!at_hand(input.value)).then_some(input.value));
                }
                lineage.works.push(work);
            }
        }
        lineage.works.reverse();
        lineage
    }

    fn of_all(&self, graph: &Graph) -> Lineage {
        self.lineage(
            graph
                .values
                .iter()
                .filter_map(|(_, value)| Some(value.origin?.0)),
            |_| false,
        )
    }

    /// The values that could not be made again after a program which overwrites these.
    pub fn expiring(&self, graph: &Graph, overwritten: &FxHashSet<ValueId>) -> Vec<ValueId> {
        let is_old = self.without_tape >= MAX_WITHOUT_TAPE;
        if !is_old && overwritten.iter().all(|id| graph.values[*id].pins == 0) {
            return Vec::new();
        }
        let Lineage { works, pinned } = self.of_all(graph);
        let gone = pinned
            .iter()
            .filter(|(_, value)| overwritten.contains(value));
        let mut gone = FxHashSet::from_iter(gone.map(|(number, _)| *number));
        for work in &works {
            if work.inputs.iter().any(|input| gone.contains(&input.value)) {
                gone.extend(work.outputs.iter().map(|output| output.value));
            }
        }
        let expires = |(id, value): (ValueId, &Value)| {
            (gone.contains(&value.origin?.0) || is_old && value.saves == 0).then_some(id)
        };
        graph.values.iter().filter_map(expires).collect()
    }

    /// Forgets what no value comes from any more: at once if `is_due`, and otherwise as often as keeps
    /// the time linear.
    pub fn sweep(&mut self, graph: &mut Graph, is_due: bool) {
        if !is_due && (self.episodes.len() < 2 || self.works < 2 * self.swept) {
            return;
        }
        let Lineage { works, pinned } = self.of_all(graph);
        pinned
            .values()
            .for_each(|value| graph.values[*value].pins += 1);
        for link in self
            .episodes
            .drain(..)
            .flat_map(|episode| episode.links.into_values())
        {
            if let Link::Pinned(value) = link {
                graph.unpin(value);
            }
        }
        (self.works, self.swept) = (works.len(), works.len());
        if is_due {
            self.without_tape = 0;
        }
        self.episodes.extend((!works.is_empty()).then(|| {
            Episode {
                base: 0,
                links: pinned
                    .into_iter()
                    .map(|(number, value)| (number, Link::Pinned(value)))
                    .collect(),
                recipe: Arc::new(Recipe {
                    works,
                    inputs: Vec::new(),
                    results: Vec::new(),
                    slots: 0,
                }),
            }
        }));
    }
}
