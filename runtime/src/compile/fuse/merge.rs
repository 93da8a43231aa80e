//! Finding the nests that can run as one: a value's maker with its readers, and readers together.

use smallvec::SmallVec;

use super::{
    choose::MAX_WAIT,
    group::MAX_WAITING_BYTES,
    join::join,
    nest::{Nest, Unit},
};
use crate::{
    compile::program::{Fate, Program, Source},
    graph::{Phase, ValueId},
    kernel::When,
    sorting::Sorting,
};

/// A nest looks for a partner among this many earlier readers of each of its inputs.
const READERS_TRIED: usize = 3;

/// Units are named by their positions. Two that merge take the position of either.
struct Merger<'p> {
    program: &'p Program,
    units: Vec<Option<Unit<'p>>>,
    /// By slot.
    makers: Vec<Option<usize>>,
    /// By slot, in order. Literals have none.
    readers: Vec<SmallVec<[u32; 4]>>,
    /// By position, counting that one.
    kernels: Vec<usize>,
    barriers: Vec<usize>,
    /// By position: where the earliest part of the unit there began.
    origins: Vec<usize>,
}

pub(super) fn merge<'p>(
    program: &'p Program,
    units: Vec<Unit<'p>>,
    is_frugal: bool,
) -> Vec<Unit<'p>> {
    let running_count = |counts: &dyn Fn(&Unit) -> bool| {
        let count = |count: &mut usize, unit| {
            *count += usize::from(counts(unit));
            Some(*count)
        };
        Vec::from_iter(units.iter().scan(0, count))
    };
    let mut merger = Merger {
        program,
        makers: vec![None; program.slots.len()],
        readers: vec![SmallVec::new(); program.slots.len()],
        kernels: running_count(&|unit| is_frugal || matches!(unit, Unit::Kernel(_))),
        barriers: running_count(&|unit| unit.is_barrier()),
        origins: (0..units.len()).collect(),
        units: units.iter().map(|_| None).collect(),
    };
    for (position, unit) in units.into_iter().enumerate() {
        merger.enter(position, unit);
    }
    for mut position in 0..merger.units.len() {
        while let Some(merged) = merger.merge_earlier(position) {
            position = merged;
        }
    }
    merger.units.into_iter().flatten().collect()
}

impl<'p> Merger<'p> {
    fn enter(&mut self, position: usize, unit: Unit<'p>) {
        for output in unit.outputs() {
            self.makers[output as usize] = Some(position);
        }
        for input in unit.inputs() {
            let readers = &mut self.readers[input as usize];
            if self.program.slots[input as usize].source != Source::Literal
                && let Err(at) = readers.binary_search(&(position as u32))
            {
                readers.insert(at, position as u32);
            }
        }
        self.units[position] = Some(unit);
    }

    fn remove(&mut self, position: usize) {
        for input in self.units[position].take().iter().flat_map(Unit::inputs) {
            let readers = &mut self.readers[input as usize];
            if let Ok(at) = readers.binary_search(&(position as u32)) {
                readers.remove(at);
            }
        }
    }

    fn nest(&self, position: usize) -> Option<&Nest> {
        match self.units[position].as_ref()? {
            Unit::Nest(nest) => Some(nest),
            Unit::Kernel(_) => None,
        }
    }

    /// The positions of its readers that lie in `range`.
    fn readers_in(&self, value: ValueId, range: std::ops::Range<usize>) -> &[u32] {
        let readers = &self.readers[value as usize];
        let edge = |edge: usize| readers.partition_point(|reader| (*reader as usize) < edge);
        &readers[edge(range.start)..edge(range.end)]
    }

    /// Gives the position of the result.
    fn merge_earlier(&mut self, position: usize) -> Option<usize> {
        let later = self.nest(position)?;
        let mut partners = SmallVec::<[usize; 16]>::new();
        for input in later.inputs() {
            let readers = self.readers_in(input, 0..position).iter().rev();
            partners.extend(readers.take(READERS_TRIED).map(|reader| *reader as usize));
            partners.extend(self.makers[input as usize]);
        }
        partners.order();
        partners.dedup();
        let (partner, place, nest) = partners.into_iter().rev().find_map(|partner| {
            let earlier = self.nest(partner)?;
            let place = self.meeting_place([partner, position], [earlier, later])?;
            let is_wanted = |value: ValueId| {
                let mut readers = self.readers[value as usize].iter();
                self.program.slots[value as usize].fate != Fate::Temporary
                    || readers.any(|reader| *reader as usize != position)
            };
            Some((partner, place, join(earlier, later, &is_wanted)?))
        })?;
        self.remove(partner);
        self.remove(position);
        self.origins[place] = self.origins[partner].min(self.origins[position]);
        self.enter(place, Unit::Nest(nest));
        Some(place)
    }

    fn meeting_place(
        &self,
        [first, second]: [usize; 2],
        [earlier, later]: [&Nest; 2],
    ) -> Option<usize> {
        let is_cut_off =
            later.when == When::Always && self.barriers[first] != self.barriers[second];
        let period = |nest: &Nest| (nest.phase.is_forward(), nest.phase == Phase::Past);
        if is_cut_off || period(earlier) != period(later) {
            return None;
        }
        let between = |value| self.readers_in(value, first + 1..second);
        let is_near = self.kernels[second] - self.kernels[first] <= MAX_WAIT;
        let can_rise = later
            .inputs()
            .all(|input| self.makers[input as usize] <= Some(first))
            && later.bases().all(|base| between(base).is_empty());
        if can_rise && (is_near || self.frees_its_room(second, later)) {
            return Some(first);
        }
        let is_overwritten = |input: ValueId| {
            let last = between(input)
                .last()
                .and_then(|last| self.units[*last as usize].as_ref());
            last.is_some_and(|unit| unit.bases().contains(&input))
        };
        // A chain of pastes could otherwise sink link by link, and keep all its parts waiting.
        let is_bulky =
            |input: ValueId| self.program.slots[input as usize].bytes > MAX_WAITING_BYTES;
        let has_waited = self.kernels[second] - self.kernels[self.origins[first]] > MAX_WAIT
            && earlier.outputs.iter().any(|output| output.is_pasted)
            && earlier.loads().any(|(_, input, _)| is_bulky(input));
        let can_sink = is_near
            && !has_waited
            && earlier
                .outputs
                .iter()
                .all(|output| between(output.value).is_empty())
            && !earlier.inputs().any(is_overwritten);
        can_sink.then_some(second)
    }

    /// Whether it takes little more memory than it frees, so that it may as well run early.
    fn frees_its_room(&self, position: usize, nest: &Nest) -> bool {
        let slot = |value: ValueId| self.program.slots[value as usize];
        let new = nest.outputs.iter().filter(|output| output.base.is_none());
        let mut spent = SmallVec::<[ValueId; 16]>::from_iter(nest.inputs().filter(|input| {
            (slot(*input).source, slot(*input).fate) == (Source::Computed, Fate::Temporary)
                && self.readers[*input as usize].last() == Some(&(position as u32))
                && !nest.bases().any(|base| base == *input)
        }));
        spent.order();
        spent.dedup();
        let freed: usize = spent.into_iter().map(|input| slot(input).bytes).sum();
        let taken: usize = new.map(|output| slot(output.value).bytes).sum();
        taken <= freed + nest.map.domain.numel() / 4
    }
}
