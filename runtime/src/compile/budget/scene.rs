//! What is known of a program's kernels and values, whatever the budget.

use smallvec::SmallVec;

use super::cost::Cost;
use crate::{
    compile::{
        Fate, Program, Settled, Slot, Source, Target, finish_pass, into_kernels, program::Maker,
        tile,
    },
    graph::{Phase, ValueRef, Work},
    kernel::Effect,
    memory::{Choice, Saving},
    sorting::Sorting,
};

/// Why a value is wanted, in rising order of need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// It outlasts the program, but a later one can make it.
    Later,
    /// Something that was dropped may be made from it.
    Source,
    /// It must exist, and may be far.
    Anywhere,
    Near,
}

/// `at` counts the program's own kernels. One past the last is its end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Use {
    pub at: usize,
    pub need: Need,
}

/// The last comes first.
pub(super) type Uses = SmallVec<[Use; 3]>;

pub(super) fn add_use(uses: &mut Uses, at: usize, need: Need) {
    let place = uses.partition_point(|known| known.at > at);
    match uses.get_mut(place).filter(|known| known.at == at) {
        Some(known) => known.need = known.need.max(need),
        None => uses.insert(place, Use { at, need }),
    }
}

#[derive(Clone, Default)]
pub(super) struct Fact {
    pub bytes: usize,
    /// The position of its work, if that may run again.
    pub maker: Option<usize>,
    /// If it lies outside the arena: the slot whose whereabouts it has.
    pub home: Option<usize>,
    /// All that it is made from can be had at any time.
    pub can_remake: bool,
    pub uses: Uses,
}

pub(crate) struct Scene {
    pub(super) program: Program,
    pub(super) makers: Vec<Option<Maker>>,
    pub(super) redo: Vec<Work>,
    /// By slot.
    pub(super) facts: Vec<Fact>,
    /// By position.
    pub(super) steps: Vec<Cost>,
    /// The positions of its own kernels, and when each would start with memory to spare.
    pub(super) order: Vec<usize>,
    pub(super) starts: Vec<usize>,
    /// Nothing can be made again after this kernel has started, since state changes.
    pub(super) horizon: usize,
    /// The slots that outlast it, and that tiling has left unmade.
    pub(super) unmade: Vec<usize>,
    pub(super) tiled: Vec<Choice>,
    pub(super) literal_bytes: usize,
    /// That of the program with no tiles, once the caller has said so.
    pub usual_nanoseconds: usize,
}

/// How a program uses a value that lies outside the arena.
pub(crate) struct Reliance {
    pub slot: usize,
    /// The bytes that would cross the link in each run: while its kernels wait, and behind them.
    pub traffic: [usize; 2],
}

impl Scene {
    /// With values of more than `most_bytes` in tiles. `None` if there are none to split.
    pub fn new(settled: &Settled, most_bytes: Option<usize>, target: &Target) -> Option<Scene> {
        let given = &settled.program.slots;
        let mut program = Program {
            slots: given.clone(),
            works: [&settled.past[..], &settled.program.works].concat(),
        };
        let mut may_drop = Vec::from_iter(given.iter().map(|slot| slot.lasts));
        let results = settled.recipe.iter().flat_map(|recipe| &recipe.results);
        results.for_each(|(slot, _)| may_drop[*slot as usize] = true);
        let mut is_inherited = vec![false; given.len()];
        for slot in settled
            .past
            .iter()
            .flat_map(|work| &work.outputs)
            .map(|output| output.value as usize)
        {
            is_inherited[slot] = given[slot].source == Source::Arena;
            program.slots[slot].source = Source::Computed;
        }
        let producers = program.producers();
        for (slot, own) in given.iter().enumerate() {
            may_drop[slot] &= own.fate <= Fate::Held && producers[slot].is_some();
        }
        let sites = program.makers();
        let split =
            most_bytes.map(|most| tile::split_large(&mut program, most, &may_drop, &is_inherited));
        if split.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        let split = split.unwrap_or_default();
        split.iter().for_each(|slot| is_inherited[*slot] = false);
        // What an earlier program stored stays a value of its own through fusion.
        let stored = Vec::from_iter((0..given.len()).filter(|slot| is_inherited[*slot]));
        stored
            .iter()
            .for_each(|slot| program.slots[*slot].fate = Fate::Held);
        program.prune();
        finish_pass("loops", &program);
        let makers = program.makers();
        into_kernels(&mut program, settled.is_frugal);
        stored
            .iter()
            .for_each(|slot| program.slots[*slot] = given[*slot]);
        split
            .iter()
            .for_each(|slot| program.slots[*slot].source = given[*slot].source);
        let tiled = split.iter().filter_map(|slot| {
            let (saving, bytes) = (Saving::Tiled, given[*slot].bytes);
            sites[*slot].map(|(_, location)| Choice {
                saving,
                bytes,
                location,
            })
        });
        let mut scene = Scene {
            facts: Vec::new(),
            steps: program
                .works
                .iter()
                .map(|work| Cost::of(work, target))
                .collect(),
            order: (0..program.works.len())
                .filter(|at| program.works[*at].phase != Phase::Past)
                .collect(),
            starts: vec![0],
            horizon: 0,
            unmade: split
                .iter()
                .copied()
                .filter(|slot| given[*slot].fate != Fate::Temporary)
                .collect(),
            tiled: tiled.collect(),
            literal_bytes: 0,
            usual_nanoseconds: 0,
            redo: settled.redo.clone(),
            makers,
            program,
        };
        scene.find_homes(target);
        scene.find_uses(&may_drop);
        Some(scene)
    }

    /// Which values lie outside the arena: inputs on the heap, exports, and what shares their memory.
    fn find_homes(&mut self, target: &Target) {
        let (Program { slots, works }, last_uses) = (&self.program, self.program.last_uses());
        let fact = |(number, slot): (usize, &Slot)| {
            let is_outside = match slot.source {
                Source::Literal | Source::Heap { .. } | Source::Restorable => true,
                Source::Computed => slot.fate == Fate::Exported && target.exports_directly(slot),
                Source::Copied | Source::Arena => false,
            };
            Fact {
                bytes: target.rounded(slot.bytes),
                home: is_outside.then_some(number),
                ..Fact::default()
            }
        };
        self.facts = slots.iter().enumerate().map(fact).collect();
        let literals = slots.iter().filter(|slot| slot.source == Source::Literal);
        self.literal_bytes =
            target.rounded(literals.map(|slot| slot.bytes.next_multiple_of(16)).sum());
        let mut pairs = Vec::new();
        for (position, work) in works.iter().enumerate() {
            for (input, output) in work.in_place() {
                let [from, to] =
                    [work.inputs[input], work.outputs[output]].map(|own| own.value as usize);
                let is_ours = match slots[from].source {
                    Source::Heap { donated } => donated && work.effect() == Effect::Changes,
                    source => matches!(source, Source::Computed | Source::Restorable),
                };
                if is_ours && slots[from].fate == Fate::Temporary && last_uses[from] == position {
                    self.facts[to].home = self.facts[from].home.or(self.facts[to].home);
                    pairs.push((from, to));
                }
            }
        }
        for (from, to) in pairs.into_iter().rev() {
            self.facts[from].home = self.facts[from].home.or(self.facts[to].home);
        }
    }

    fn find_uses(&mut self, may_drop: &[bool]) {
        let (Program { slots, works }, facts, end) =
            (&self.program, &mut self.facts, self.order.len());
        let changes = |position: &usize| works[*position].effect() == Effect::Changes;
        self.horizon = self.order.iter().position(changes).unwrap_or(end);
        for (number, (slot, fact)) in slots.iter().zip(facts.iter_mut()).enumerate() {
            fact.can_remake = !matches!(slot.source, Source::Computed | Source::Restorable);
            let need = match slot.fate {
                Fate::Temporary => continue,
                _ if fact.home.is_some() => continue,
                Fate::Exported => Need::Near,
                _ if may_drop.get(number) == Some(&true) => Need::Later,
                _ => Need::Anywhere,
            };
            fact.uses.push(Use { at: end, need });
        }
        for (at, position) in self.order.iter().enumerate().rev() {
            for (input, reach) in works[*position]
                .inputs
                .iter()
                .zip(&self.steps[*position].reaches)
            {
                let need = reach.map_or(Need::Near, |_| Need::Anywhere);
                add_use(&mut facts[input.value as usize].uses, at, need);
            }
        }
        let mut births = vec![0; slots.len()];
        for (at, position) in self.order.iter().enumerate() {
            self.starts
                .push(self.starts[at].saturating_add(self.steps[*position].nanoseconds));
            (works[*position].outputs.iter())
                .for_each(|output| births[output.value as usize] = at + 1);
        }
        self.usual_nanoseconds = self.starts[end];
        let mut is_source = vec![false; slots.len()];
        // Outside the arena, a value that is changed in place is gone for good.
        let mut is_overwritten_early =
            Vec::from_iter(slots.iter().map(|slot| slot.source == Source::Restorable));
        for work in self.order[..self.horizon]
            .iter()
            .map(|position| &works[*position])
        {
            for slot in work
                .in_place()
                .into_iter()
                .map(|(input, _)| work.inputs[input].value as usize)
            {
                is_overwritten_early[slot] |= slots[slot].source == Source::Computed;
            }
        }
        for (slot, fact) in facts.iter().enumerate() {
            is_overwritten_early[slot] |= fact
                .home
                .is_some_and(|home| slots[home].source == Source::Restorable);
        }
        for (position, work) in works.iter().enumerate() {
            let is_steady = |slot: usize| facts[slot].home.is_none() || !is_overwritten_early[slot];
            let mut inputs = work.inputs.iter().map(|input| input.value as usize);
            let is_repeatable = work.is_repeatable() && inputs.clone().all(is_steady);
            inputs
                .clone()
                .for_each(|slot| is_source[slot] |= is_repeatable);
            let can_remake = is_repeatable && inputs.all(|slot| facts[slot].can_remake);
            for output in &work.outputs {
                let fact = &mut facts[output.value as usize];
                (fact.maker, fact.can_remake) = (
                    is_repeatable.then_some(position),
                    can_remake || fact.home.is_some(),
                );
            }
        }
        for (number, fact) in facts
            .iter_mut()
            .enumerate()
            .filter(|(_, fact)| fact.home.is_none())
        {
            let is_given = slots[number].source != Source::Computed && fact.maker.is_none();
            let is_due_later = fact
                .uses
                .iter()
                .any(|own| own.at > self.horizon && own.need >= Need::Anywhere);
            if is_due_later && births[number] <= self.horizon {
                add_use(&mut fact.uses, self.horizon, Need::Anywhere);
            } else if is_given && is_source[number] {
                add_use(&mut fact.uses, self.horizon, Need::Source);
            }
        }
    }

    /// No budget can be less. Operands that may be far count only if there is no far memory.
    pub fn least_bytes(&self, has_far: bool) -> usize {
        let need = |position: &usize| {
            let (work, step) = (&self.program.works[*position], &self.steps[*position]);
            let bytes = |operand: &ValueRef| {
                let fact = &self.facts[operand.value as usize];
                if fact.home.is_none() { fact.bytes } else { 0 }
            };
            let near = work
                .inputs
                .iter()
                .zip(&step.reaches)
                .filter(|(_, reach)| reach.is_none() || !has_far);
            let mut inputs = Vec::from_iter(near.map(|(input, _)| (input.value, bytes(input))));
            inputs.order();
            inputs.dedup();
            let (read, written) = (
                inputs.iter().map(|(_, bytes)| bytes).sum::<usize>(),
                work.outputs.iter().map(bytes).sum(),
            );
            step.workspace
                + if step.overwrites.is_empty() {
                    read + written
                } else {
                    read.max(written)
                }
        };
        self.literal_bytes + self.order.iter().map(need).max().unwrap_or(0)
    }

    /// Of the largest value that it computes in the arena.
    pub fn largest_bytes(&self) -> usize {
        let inside = self
            .facts
            .iter()
            .filter(|fact| fact.home.is_none() && !fact.uses.is_empty());
        inside.map(|fact| fact.bytes).max().unwrap_or(0)
    }

    pub fn can_make(&self, slot: usize) -> bool {
        self.facts[slot].maker.is_some()
    }

    /// Whether anything stays inside the step when it ends.
    pub fn leaves_values(&self) -> bool {
        !self.unmade.is_empty() || self.program.slots.iter().any(|slot| slot.is_left())
    }

    /// Each exported slot, with its size and whether it is state.
    pub fn exports(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let slots = self.program.slots.iter().enumerate();
        let is_new = |number: usize| self.facts[number].home.is_none_or(|home| home == number);
        let exported =
            slots.filter(move |(number, slot)| slot.fate == Fate::Exported && is_new(*number));
        exported.map(|(number, slot)| (number, slot.bytes, slot.is_state))
    }

    /// For each input on the heap, and each export that has its own block.
    pub fn reliances(&self) -> impl Iterator<Item = Reliance> {
        let mut traffic = vec![[0_usize; 2]; self.facts.len()];
        for position in &self.order {
            for (input, reach) in self.program.works[*position]
                .inputs
                .iter()
                .zip(&self.steps[*position].reaches)
            {
                if let Some(home) = self.facts[input.value as usize].home {
                    traffic[home][usize::from(reach.is_none())] +=
                        reach.unwrap_or(input.meta.bytes());
                }
            }
        }
        let homes = traffic
            .into_iter()
            .enumerate()
            .filter(|(slot, _)| self.facts[*slot].home == Some(*slot));
        homes.map(|(slot, traffic)| Reliance { slot, traffic })
    }
}
