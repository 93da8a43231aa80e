//! Turning chosen work into a closed program.

use std::sync::{Arc, atomic};

use rustc_hash::FxHashMap;

use super::Engine;
use crate::{
    compile::{Fate, Program, Slot, Source},
    graph::{Data, Graph, Primitive, ValueId, Work},
    kernel::Effect,
    memory::{Place, Storage},
};

pub(super) struct Lowered {
    pub program: Program,
    /// By slot. Arena blocks are moved here from the graph, so that the run can free them.
    pub inputs: Vec<Data>,
    /// The value in each slot, and then those that share a slot with another.
    pub values: Vec<ValueId>,
}

/// Where a program finds a value that is at hand. Small tensors on the device are copied in too if
/// `staged_bytes` allows, because a replay needs its addresses fixed and theirs change.
fn source(storage: &Storage, lasting: bool, place: Place, staged_bytes: usize) -> Source {
    if storage.pool.place != place {
        Source::Copied
    } else if storage.in_arena() {
        Source::Arena
    } else if !lasting && staged_bytes > 0 && storage.len() <= staged_bytes {
        Source::Copied
    } else {
        Source::Heap { donated: false }
    }
}

fn slot_of(graph: &Graph, value: ValueId) -> Option<usize> {
    (graph.values[value].mark as usize).checked_sub(1)
}

impl Engine {
    pub(super) fn lower(&self, mut works: Vec<Work>, staged_bytes: usize) -> Lowered {
        let graph = &mut *self.recorder.graph.borrow_mut();
        works.iter().for_each(|work| graph.withdraw(work));
        let most = works
            .iter()
            .map(|work| work.inputs.len() + work.outputs.len())
            .sum();
        let (mut slots, mut values) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let mut duplicates = Vec::new();
        let mut copies = FxHashMap::default();
        for operand in works
            .iter_mut()
            .flat_map(|work| work.inputs.iter_mut().chain(&mut work.outputs))
        {
            let value = &mut graph.values[operand.value];
            if value.mark == 0 {
                value.observed = true;
                let source = match &value.data {
                    Data::Pending => Source::Computed,
                    Data::Literal(_) => Source::Literal,
                    Data::Ready(storage) => {
                        source(storage, value.lasting, self.device.place(), staged_bytes)
                    }
                    Data::Failed(_) => unreachable!("no work is queued on a failed value"),
                };
                let fate = match source {
                    Source::Literal | Source::Copied => Fate::Temporary,
                    Source::Computed if self.promises.contains_key(&operand.value) => {
                        Fate::Exported
                    }
                    _ if value.holds > 0 => Fate::Held,
                    _ if value.saves > 0 => Fate::Saved,
                    _ => Fate::Temporary,
                };
                let next = slots.len() as u32 + 1;
                let copied = value.data.storage().filter(|_| source == Source::Copied);
                value.mark = copied.map_or(next, |storage| {
                    *copies.entry(Arc::as_ptr(storage)).or_insert(next)
                });
                if value.mark == next {
                    slots.push(Slot {
                        bytes: operand.meta.bytes(),
                        source,
                        fate,
                    });
                    values.push(operand.value);
                } else {
                    duplicates.push(operand.value);
                }
            }
            operand.value = value.mark - 1;
        }
        let mut program = Program { slots, works };
        self.mark_state(graph, &mut program, &values);
        let inputs = values
            .iter()
            .zip(&program.slots)
            .map(|(id, slot)| match slot.source {
                Source::Arena => std::mem::replace(&mut graph.values[*id].data, Data::Pending),
                _ => graph.values[*id].data.clone(),
            });
        let inputs = inputs.collect();
        values.extend(duplicates);
        values.iter().for_each(|id| graph.values[*id].mark = 0);
        Lowered {
            program,
            inputs,
            values,
        }
    }

    /// Exports the new state that the program computes, and lets it overwrite the old where nothing
    /// but the store and this program refers to that.
    fn mark_state(&self, graph: &Graph, program: &mut Program, values: &[ValueId]) {
        if self.uses.unsaved().next().is_none() {
            return;
        }
        let mut replaced = vec![None; program.slots.len()];
        for work in program
            .works
            .iter()
            .filter(|work| work.effect() == Effect::Changes)
        {
            let Primitive::Kernel(kernel) = &work.primitive else {
                continue;
            };
            for (input, output) in kernel.signature().in_place() {
                replaced[work.outputs[output].value as usize] =
                    Some(work.inputs[input].value as usize);
            }
        }
        for current in self.uses.unsaved() {
            let results = current.results().skip(usize::from(!current.is_queued()));
            for slot in results.filter_map(|value| slot_of(graph, value)) {
                if program.slots[slot].source != Source::Computed {
                    continue;
                }
                program.slots[slot].fate = Fate::Exported;
                let Some(old) = replaced[slot].filter(|old| {
                    current.is_queued() && program.slots[*old].fate == Fate::Temporary
                }) else {
                    continue;
                };
                let (Source::Heap { donated }, Some(storage)) = (
                    &mut program.slots[old].source,
                    graph.values[values[old]].data.storage(),
                ) else {
                    continue;
                };
                // The cell is claimed, so no reader can take the storage from here on.
                let cell = current.cell.peek();
                let is_stored = cell
                    .storage()
                    .into_iter()
                    .chain(&cell.mirror)
                    .any(|stored| Arc::ptr_eq(stored, storage));
                *donated = is_stored && Arc::strong_count(storage) == 2;
            }
        }
        // Orders our writes after the reads of any program that has just let go of the storage.
        atomic::fence(atomic::Ordering::Acquire);
    }
}
