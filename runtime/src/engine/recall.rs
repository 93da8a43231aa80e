//! Showing the planner the whole step so far: a program's past, and all that the step has in the arena.

use rustc_hash::FxHashMap;

use super::{
    Engine,
    lower::{Names, fate_of, source},
};
use crate::{
    compile::{Fate, Program, Slot, Source},
    graph::{Data, Graph, ValueId},
};

struct Extender<'a> {
    engine: &'a Engine,
    graph: &'a mut Graph,
    program: Program,
    inputs: &'a mut Vec<Data>,
    names: &'a mut Names,
    slots: FxHashMap<ValueId, u32>,
}

impl Extender<'_> {
    fn add(&mut self, slot: Slot, data: Data, value: Option<ValueId>) -> u32 {
        self.program.slots.push(slot);
        self.inputs.push(data);
        self.names.by_slot.push(value);
        self.program.slots.len() as u32 - 1
    }

    /// That of a value which is at hand, or dropped.
    fn slot_of(&mut self, id: ValueId, bytes: usize) -> u32 {
        if let Some(slot) = self.slots.get(&id) {
            return *slot;
        }
        let value = &mut self.graph.values[id];
        let source = source(value, self.engine.device.place(), 0);
        let (fate, data) = match source {
            Source::Copied => (Fate::Temporary, value.data.clone()),
            Source::Literal => (
                Fate::Temporary,
                std::mem::replace(&mut value.data, Data::Pending),
            ),
            _ if value.pins > 0 => (
                Fate::Held,
                std::mem::replace(&mut value.data, Data::Pending),
            ),
            _ => (
                fate_of(value),
                std::mem::replace(&mut value.data, Data::Pending),
            ),
        };
        let lasts = value.origin.is_some() && !self.names.expiring.contains(&id);
        let slot = self.add(
            Slot {
                lasts,
                ..Slot::new(bytes, source, fate)
            },
            data,
            Some(id),
        );
        self.slots.insert(id, slot);
        slot
    }
}

impl Engine {
    /// As [`crate::execute::Recall`].
    pub(super) fn recall(
        &self,
        program: &Program,
        inputs: &mut Vec<Data>,
        names: &mut Names,
    ) -> Option<Program> {
        let graph = &mut *self.recorder.graph.borrow_mut();
        let is_here = |data: &Data| {
            data.storage()
                .is_some_and(|own| own.is_left && own.pool.place == self.device.place())
        };
        let left = graph
            .values
            .iter()
            .filter(|(_, value)| is_here(&value.data));
        let left =
            Vec::from_iter(left.filter_map(|(id, value)| Some((id, value.data.storage()?.len()))));
        if left.is_empty() && self.past.is_empty() {
            return None;
        }
        let named = names
            .by_slot
            .iter()
            .zip(0..)
            .filter_map(|(id, slot)| Some(((*id)?, slot)));
        let mut extender = Extender {
            slots: named.collect(),
            engine: self,
            graph,
            program: program.clone(),
            inputs,
            names,
        };
        left.into_iter()
            .for_each(|(id, bytes)| _ = extender.slot_of(id, bytes));
        // By number: the values that are in the program, or could be.
        let (values, slots) = (&extender.graph.values, &extender.program.slots);
        let source_of = |id: &ValueId| Some(slots[*extender.slots.get(id)? as usize].source);
        let live = values
            .iter()
            .filter(|(id, value)| source_of(id).is_some() || matches!(value.data, Data::Dropped));
        let live = FxHashMap::from_iter(live.filter_map(|(id, value)| Some((value.origin?.0, id))));
        let wanted = live
            .iter()
            .filter(|(_, id)| source_of(id) == Some(Source::Arena))
            .map(|(number, _)| *number);
        let is_copied = |number: u32| live.get(&number).and_then(source_of) == Some(Source::Copied);
        let mut lineage = self.past.lineage(wanted, is_copied);
        let mut renamed = FxHashMap::default();
        for work in &mut lineage.works {
            let count = work.inputs.len();
            for (at, operand) in work.inputs.iter_mut().chain(&mut work.outputs).enumerate() {
                let (number, bytes) = (operand.value, operand.meta.bytes());
                let known = lineage.pinned.get(&number).or(live.get(&number));
                let slot = renamed
                    .get(&number)
                    .copied()
                    .filter(|_| at < count)
                    .or(known.map(|id| extender.slot_of(*id, bytes)));
                let is_remade = |slot: &u32| {
                    at < count || extender.program.slots[*slot as usize].source == Source::Arena
                };
                let passing = Slot::new(bytes, Source::Computed, Fate::Temporary);
                operand.value = slot
                    .filter(is_remade)
                    .unwrap_or_else(|| extender.add(passing, Data::Pending, None));
                renamed.insert(number, operand.value);
            }
        }
        let mut extended = extender.program;
        extended.works.splice(..0, lineage.works);
        (extended.works.len() > program.works.len() || extended.slots.len() > program.slots.len())
            .then_some(extended)
    }
}
