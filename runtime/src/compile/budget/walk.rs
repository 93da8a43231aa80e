//! Going through the kernels in order, and writing the program that stays within the budget.

use std::collections::BTreeSet;

use smallvec::smallvec;

use super::{
    Budget, Scene, Squeezed,
    link::Link,
    remake::Stretches,
    scene::{Need, Use, Uses, add_use},
    victims::Candidates,
};
use crate::{
    compile::{Fate, Program, Roofline, Slot, Source, Whereabouts},
    error::Site,
    graph::{Phase, Primitive, ValueRef, Work},
    kernel::Kernel,
    memory::{Choice, Saving},
    sorting::Sorting,
};

/// A walk gives up once the program has grown so many times, or it has looked at so many values for
/// each work. That keeps planning linear.
const MAX_GROWTH: usize = 12;
const MAX_LOOKS_PER_WORK: usize = 600;

/// A value may set out from the host as early as this share of the budget takes to fetch.
const LEAD: usize = 8;

/// How many far values are looked at, to see whether the first must set out.
const LOOKAHEAD: usize = 24;

/// One of the scene's slots, at this point of the walk.
#[derive(Clone, Default)]
pub(super) struct Value {
    /// The slots of its copies.
    pub near: Option<u32>,
    pub far: Option<u32>,
    pub uses: Uses,
    /// How many of the kernels that are being repeated have yet to read it.
    pub awaited: usize,
    /// The kernel in hand has it as an operand.
    pub is_locked: bool,
    /// When its near copy is complete, and how many works there were by then.
    pub ready: usize,
    pub born: usize,
    /// How a work has last named it, and that work's line.
    pub seen: Option<(ValueRef, Site)>,
    /// The use that it is listed under as far, and that for which it was last fetched early.
    listed: Option<usize>,
    fetched_for: Option<usize>,
}

impl Value {
    pub fn exists(&self) -> bool {
        self.near.is_some() || self.far.is_some()
    }

    pub fn next(&self) -> Option<Use> {
        self.uses.last().copied()
    }
}

pub(super) struct Walk<'s> {
    pub scene: &'s Scene,
    pub budget: Budget<'s>,
    pub values: Vec<Value>,
    /// By slot: how long kernels have waited for its fetches, in this walk and earlier ones.
    pub waits: &'s mut [usize],
    /// Among the scene's own kernels.
    pub at: usize,
    pub clock: usize,
    pub used: usize,
    pub far_used: usize,
    pub effort: usize,
    /// By kernel: the values that have a use there.
    pub due: Vec<Vec<usize>>,
    /// The values that are far and will be wanted near, by when.
    far_values: BTreeSet<(usize, usize)>,
    pub down: Link,
    /// In the scene's time, as a forecast. `up_idle` is when the fetches so far end.
    pub up: Link,
    up_idle: usize,
    pub candidates: Candidates,
    pub stretches: Stretches,
    /// When each work starts, and the stores, each with the position of the work that it goes before.
    starts: Vec<usize>,
    stores: Vec<(usize, Work)>,
    pub result: Squeezed,
}

impl<'s> Walk<'s> {
    pub fn through(
        scene: &'s Scene,
        budget: Budget<'s>,
        waits: &'s mut [usize],
    ) -> Option<Squeezed> {
        let mut walk = Walk::new(scene, budget, waits)?;
        for at in 0..=scene.order.len() {
            walk.visit(at)?;
        }
        Some(walk.finish())
    }

    fn new(scene: &'s Scene, budget: Budget<'s>, waits: &'s mut [usize]) -> Option<Self> {
        let (slots, end) = (&scene.program.slots, scene.order.len());
        let mut walk = Walk {
            scene,
            budget,
            waits,
            values: vec![Value::default(); slots.len()],
            at: 0,
            clock: 0,
            used: scene.literal_bytes,
            far_used: 0,
            effort: 0,
            due: vec![Vec::new(); end + 1],
            far_values: BTreeSet::new(),
            down: Link::new(Roofline::DOWN),
            up: Link::new(Roofline::UP),
            up_idle: 0,
            candidates: Candidates::new(slots.len()),
            stretches: Stretches::new(scene),
            starts: Vec::new(),
            stores: Vec::new(),
            result: Squeezed {
                program: Program {
                    slots: slots.clone(),
                    works: Vec::with_capacity(2 * end),
                },
                originals: (0..slots.len() as u32).collect(),
                dropped: scene.unmade.clone(),
                choices: Vec::new(),
                peak: 0,
                nanoseconds: 0,
                cost: 0,
                shed: Vec::new(),
            },
        };
        for work in scene.program.works.iter().rev() {
            for operand in work.inputs.iter().chain(&work.outputs) {
                walk.values[operand.value as usize].seen = Some((*operand, work.site));
            }
        }
        (0..slots.len()).for_each(|slot| walk.admit(slot));
        let inherited = (0..slots.len()).filter(|slot| slots[*slot].source == Source::Arena);
        let made = scene
            .program
            .works
            .iter()
            .filter(|work| work.phase == Phase::Past);
        let made = made
            .flat_map(|work| &work.outputs)
            .map(|output| output.value as usize);
        for slot in inherited.clone().chain(made) {
            walk.provide_for(slot)?;
        }
        (0..slots.len()).for_each(|slot| walk.review(slot));
        Some(walk)
    }

    fn admit(&mut self, slot: usize) {
        let (fact, given) = (&self.scene.facts[slot], self.scene.program.slots[slot]);
        let whereabouts = self.whereabouts(fact.home.unwrap_or(slot));
        let (value, own) = (&mut self.values[slot], &mut self.result.program.slots[slot]);
        value.uses.clone_from(&fact.uses);
        if given.source == Source::Arena
            && fact.maker.is_none()
            && self.budget.is_for_floor
            && !value.uses.is_empty()
        {
            add_use(&mut value.uses, self.scene.order.len(), Need::Anywhere);
        }
        value
            .uses
            .iter()
            .for_each(|own| self.due[own.at].push(slot));
        if given.source != Source::Computed || given.fate == Fate::Exported {
            own.whereabouts = whereabouts;
        }
        match (given.source, whereabouts) {
            (Source::Computed, _) | (_, Whereabouts::Dropped) => {}
            (_, Whereabouts::Near) => {
                value.near = Some(slot as u32);
                self.used += if fact.home.is_none() { fact.bytes } else { 0 };
            }
            (_, Whereabouts::Far) => value.far = Some(slot as u32),
        }
        if let Some((_, location)) = value
            .seen
            .filter(|_| fact.home == Some(slot) && whereabouts == Whereabouts::Far)
        {
            let (saving, bytes) = (Saving::Streamed, given.bytes);
            self.result.choices.push(Choice {
                saving,
                bytes,
                location,
            });
            for own in fact.uses.iter().filter(|own| own.need == Need::Near) {
                self.up
                    .book_within(fact.bytes, self.fetching_time(own.at, bytes));
            }
        }
    }

    fn whereabouts(&self, slot: usize) -> Whereabouts {
        (self.budget.whereabouts.get(slot).copied()).unwrap_or(Whereabouts::Near)
    }

    /// Whether it is on the device's heap, where it costs the arena nothing.
    pub fn is_at_home(&self, slot: usize) -> bool {
        (self.scene.facts[slot].home)
            .is_some_and(|home| self.whereabouts(home) == Whereabouts::Near)
    }

    /// When, in the scene's time, a value could be on its way for a use.
    pub fn fetching_time(&self, at: usize, bytes: usize) -> std::ops::Range<usize> {
        let (starts, ahead) = (
            &self.scene.starts,
            self.up.duration((self.budget.bytes / LEAD).max(bytes)),
        );
        starts[at].saturating_sub(ahead).max(starts[self.at])..starts[at]
    }

    fn visit(&mut self, at: usize) -> Option<()> {
        self.at = at;
        let is_due = |value: &Value, need| {
            value
                .next()
                .is_some_and(|next| next.at == at && next.need >= need)
        };
        let due = self.due[at].iter().copied();
        let missing = due.filter(|slot| {
            !self.values[*slot].exists() && is_due(&self.values[*slot], Need::Anywhere)
        });
        self.remake(missing.collect())?;
        match self.scene.order.get(at) {
            Some(position) => self.launch(*position, false)?,
            None => {
                for slot in self.due[at].clone() {
                    if is_due(&self.values[slot], Need::Near) {
                        self.lock_near(slot)?;
                    }
                }
                return Some(());
            }
        }
        let due = std::mem::take(&mut self.due[at]);
        for slot in &due {
            let uses = &mut self.values[*slot].uses;
            uses.truncate(uses.partition_point(|own| own.at > at));
        }
        due.iter().try_for_each(|slot| self.provide_for(*slot))?;
        due.into_iter().for_each(|slot| self.review(slot));
        Some(())
    }

    pub fn is_exhausted(&self) -> bool {
        let size = self.scene.program.works.len() + 64;
        self.effort > MAX_LOOKS_PER_WORK * size || self.starts.len() > MAX_GROWTH * size
    }

    /// Frees it if nothing wants it, and lists it where it now belongs.
    pub fn review(&mut self, slot: usize) {
        if self.is_at_home(slot) {
            return;
        }
        let (value, fact) = (&mut self.values[slot], &self.scene.facts[slot]);
        if value.uses.is_empty() && value.awaited == 0 && !value.is_locked {
            self.used -= value.near.take().map_or(0, |_| fact.bytes);
            if value.far.take_if(|_| fact.home.is_none()).is_some() {
                self.far_used = self.far_used.saturating_sub(fact.bytes);
            }
        }
        if let Some(at) = value.listed.take() {
            self.far_values.remove(&(at, slot));
        }
        let will_be_fetched = |next: &Use| {
            next.need == Need::Near || next.need == Need::Source && next.at != self.scene.horizon
        };
        if value.near.is_none() && value.far.is_some() {
            value.listed = value.next().filter(will_be_fetched).map(|next| next.at);
            self.far_values.extend(value.listed.map(|at| (at, slot)));
        }
        self.candidates.note_change(slot);
    }

    fn new_copy(&mut self, slot: usize, whereabouts: Whereabouts) -> u32 {
        let bytes = self.scene.program.slots[slot].bytes;
        self.result.program.slots.push(Slot {
            whereabouts,
            ..Slot::new(bytes, Source::Computed, Fate::Temporary)
        });
        self.result.originals.push(slot as u32);
        self.result.originals.len() as u32 - 1
    }

    /// From one copy of a value to another.
    fn transfer(&self, slot: usize, from: u32, to: u32) -> Option<Work> {
        let (seen, site) = self.values[slot].seen?;
        Some(Work {
            primitive: Kernel::Transfer.into(),
            inputs: smallvec![ValueRef {
                value: from,
                ..seen
            }],
            outputs: smallvec![ValueRef { value: to, ..seen }],
            phase: Phase::Backward,
            site,
        })
    }

    fn push(&mut self, work: Work) {
        self.starts.push(self.clock);
        self.result.program.works.push(work);
    }

    /// It has room.
    fn fetch(&mut self, slot: usize) -> Option<()> {
        let (bytes, near) = (
            self.scene.facts[slot].bytes,
            self.new_copy(slot, Whereabouts::Near),
        );
        let fetch = self.transfer(slot, self.values[slot].far?, near)?;
        self.push(fetch);
        self.up_idle = self.up_idle.max(self.clock) + self.up.duration(bytes);
        self.used += bytes;
        let value = &mut self.values[slot];
        (value.near, value.ready, value.born) = (Some(near), self.up_idle, self.starts.len());
        self.review(slot);
        Some(())
    }

    /// Gives it a far copy, made as early as the link allowed.
    pub fn store(&mut self, slot: usize) -> Option<()> {
        let (value, bytes) = (self.values[slot].clone(), self.scene.facts[slot].bytes);
        let (near, time) = (value.near?, self.down.book_from(bytes, value.ready));
        self.clock = self.clock.max(time.end);
        self.far_used += bytes;
        let own = &mut self.result.program.slots[near as usize];
        if own.source == Source::Arena && (self.starts.is_empty() || value.seen.is_none()) {
            (own.whereabouts, self.values[slot].far) = (Whereabouts::Far, Some(near));
            self.result.shed.push((slot, Whereabouts::Far));
            return Some(());
        }
        let far = self.new_copy(slot, Whereabouts::Far);
        let store = self.transfer(slot, near, far)?;
        let position = self
            .starts
            .partition_point(|start| *start <= time.start)
            .saturating_sub(1)
            .max(value.born);
        self.stores.push((position, store.clone()));
        self.push(Work {
            primitive: Primitive::Hold,
            outputs: smallvec![],
            ..store
        });
        self.values[slot].far = Some(far);
        Some(())
    }

    fn lock_near(&mut self, slot: usize) -> Option<()> {
        self.values[slot].is_locked = true;
        if self.values[slot].near.is_none() {
            self.make_room(self.scene.facts[slot].bytes, 0)?;
            self.fetch(slot)?;
        }
        Some(())
    }

    /// Starts the fetches that would be late if they waited for a kernel of this length.
    fn fetch_ahead(&mut self, nanoseconds: usize, reserved: usize) {
        loop {
            let (starts, mut busy) = (&self.scene.starts, self.up_idle.saturating_sub(self.clock));
            let is_fresh =
                |(at, slot): &&(usize, usize)| self.values[*slot].fetched_for != Some(*at);
            let mut waiting = self.far_values.iter().take(LOOKAHEAD).filter(is_fresh);
            let Some(&(at, slot)) = waiting.clone().next() else {
                return;
            };
            let has_backlog = busy > nanoseconds.max(self.up.duration(self.budget.bytes / 4));
            let is_late = |(at, slot): &(usize, usize)| {
                busy += self.up.duration(self.scene.facts[*slot].bytes);
                busy + nanoseconds >= (starts[*at] - starts[self.at]) * 3 / 4
            };
            let bytes = self.scene.facts[slot].bytes;
            if has_backlog
                || !waiting.any(is_late)
                || self.make_room(bytes + reserved, at + 1).is_none()
            {
                return;
            }
            self.values[slot].fetched_for = Some(at);
            self.fetch(slot);
        }
    }

    /// Writes the kernel at `position`, whose inputs all exist.
    pub fn launch(&mut self, position: usize, is_repeat: bool) -> Option<()> {
        let scene = self.scene;
        let (mut work, step) = (
            scene.program.works[position].clone(),
            &scene.steps[position],
        );
        let inputs = Vec::from_iter(work.inputs.iter().map(|input| input.value as usize));
        let outputs = Vec::from_iter(work.outputs.iter().map(|output| output.value as usize));
        let mut reaches = step.reaches.clone();
        for (input, _) in work
            .in_place()
            .into_iter()
            .filter(|(input, _)| scene.facts[inputs[*input]].home.is_some())
        {
            reaches[input] = Some(scene.facts[inputs[input]].bytes);
        }
        let near = Vec::from_iter(
            inputs
                .iter()
                .zip(&reaches)
                .filter(|(_, reach)| reach.is_none())
                .map(|(slot, _)| *slot),
        );
        near.iter()
            .for_each(|slot| self.values[*slot].is_locked = true);
        near.iter().try_for_each(|slot| self.lock_near(*slot))?;

        let is_inside = |slot: usize| is_repeat || scene.facts[slot].home.is_none();
        let mut sizes = Vec::from_iter(outputs.iter().map(|slot| {
            if is_inside(*slot) {
                scene.facts[*slot].bytes
            } else {
                0
            }
        }));
        let mut overwritten = Vec::new();
        for &(input, output) in &step.overwrites {
            let (slot, value) = (inputs[input], &self.values[inputs[input]]);
            let is_last = match is_repeat {
                true => value.awaited == 1 && value.uses.is_empty(),
                false => value.uses.len() == 1,
            };
            if is_last
                && value.is_locked
                && sizes[output] > 0
                && !self.is_at_home(slot)
                && !overwritten.contains(&slot)
                && scene.program.slots[outputs[output]].fate != Fate::Exported
            {
                sizes[output] = 0;
                overwritten.push(slot);
            }
        }
        let needed = step.workspace + sizes.iter().sum::<usize>();
        self.make_room(needed, 0)?;
        self.fetch_ahead(step.nanoseconds, needed);
        self.result.peak = self.result.peak.max(self.used + needed);

        let mut far_bytes = 0;
        for (input, reach) in work.inputs.iter_mut().zip(&reaches) {
            let (slot, value) = (input.value as usize, &self.values[input.value as usize]);
            let home = value
                .far
                .filter(|_| reach.is_some() && scene.facts[slot].home.is_some());
            input.value = home.or(value.near).or(value.far)?;
            match value.far == Some(input.value) {
                true => far_bytes += reach.unwrap_or(0),
                false => {
                    self.waits[slot] += value.ready.saturating_sub(self.clock);
                    self.clock = self.clock.max(value.ready);
                }
            }
        }
        let mut made = Vec::new();
        for (output, slot) in work.outputs.iter_mut().zip(&outputs) {
            if is_repeat {
                output.value = self.new_copy(*slot, Whereabouts::Near);
            }
            made.push(output.value);
        }
        if is_repeat {
            work.phase = Phase::Redo;
        }
        self.push(work);
        self.clock += step.nanoseconds + far_bytes / Roofline::IN_PLACE;
        for (slot, copy) in outputs.iter().copied().zip(made) {
            let (fact, is_at_home) = (&scene.facts[slot], self.is_at_home(slot));
            let value = &mut self.values[slot];
            if is_repeat && (value.near.is_some() || fact.home.is_some()) {
                continue;
            } else if fact.home.is_some() && !is_at_home {
                value.far = Some(copy);
            } else {
                (value.near, value.ready, value.born) = (Some(copy), self.clock, self.starts.len());
                self.used += if is_at_home { 0 } else { fact.bytes };
                self.stretches.leave(slot);
            }
        }
        for slot in &inputs {
            let value = &mut self.values[*slot];
            (value.is_locked, value.awaited) = (false, value.awaited - usize::from(is_repeat));
        }
        inputs
            .into_iter()
            .chain(outputs)
            .for_each(|slot| self.review(slot));
        (!self.is_exhausted()).then_some(())
    }

    fn finish(mut self) -> Squeezed {
        let slots = &mut self.result.program.slots;
        for (slot, value) in self
            .values
            .iter()
            .enumerate()
            .filter(|(slot, _)| self.scene.facts[*slot].home.is_none())
        {
            let fate = std::mem::replace(&mut slots[slot].fate, Fate::Temporary);
            let is_spared = slots[slot].source == Source::Arena && !value.uses.is_empty();
            match value.near.or(value.far) {
                Some(copy) if fate != Fate::Temporary => slots[copy as usize].fate = fate,
                Some(copy) if is_spared && copy as usize == slot => slots[slot].fate = Fate::Held,
                None if fate != Fate::Temporary => self.result.dropped.push(slot),
                _ => {}
            }
        }
        let own = std::mem::take(&mut self.result.program.works)
            .into_iter()
            .enumerate();
        self.stores.extend(own);
        self.stores.order_by(|(position, _)| *position);
        self.result.program.works = self.stores.into_iter().map(|(_, work)| work).collect();
        self.result.nanoseconds = self.clock;
        self.result.cost += self.clock;
        self.result.tidy();
        self.result
    }
}
