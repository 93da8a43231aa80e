//! Turning chosen work into a closed program.

use std::sync::{Arc, atomic};

use rustc_hash::FxHashMap;

use super::Engine;
use crate::{
    compile::{Fate, Program, Slot, Source},
    error::Site,
    graph::{Data, Graph, ValueId, ValueRef, Work},
    kernel::Effect,
    memory::{Place, Storage},
};

pub(super) struct Lowered {
    pub program: Program,
    /// By slot. All but those to be copied are moved here from the graph, and must be put back.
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
        let mut most = 0;
        for work in &works {
            graph.withdraw(work);
            most += work.inputs.len() + work.outputs.len();
        }
        let (mut slots, mut values) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let mut duplicates = Vec::new();
        let (mut copies, place) = (FxHashMap::default(), self.device.place());
        let mut literals = FxHashMap::default();
        let mut number = |operands: &mut [ValueRef], site: Site| {
            for operand in operands {
                let value = &mut graph.values[operand.value];
                if value.mark != 0 {
                    operand.value = value.mark - 1;
                    continue;
                }
                let next = slots.len() as u32 + 1;
                value.mark = next;
                value.observed = true;
                let source = match &value.data {
                    Data::Pending => {
                        value.awaited = false;
                        Source::Computed
                    }
                    // Equal numbers share a slot, so that repeated work can be seen to be so. Across
                    // lines they would be equal by chance too often, and each time be another program.
                    Data::Literal(bytes) => {
                        if operand.meta.shape.is_empty() {
                            let key = (std::ptr::from_ref(site), operand.meta.dtype, bytes.clone());
                            value.mark = *literals.entry(key).or_insert(next);
                        }
                        Source::Literal
                    }
                    Data::Ready(storage) => {
                        let source = source(storage, value.lasting, place, staged_bytes);
                        if source == Source::Copied {
                            value.mark = *copies.entry(Arc::as_ptr(storage)).or_insert(next);
                        }
                        source
                    }
                    Data::Failed(_) => unreachable!("no work is queued on a failed value"),
                };
                let fate = match source {
                    Source::Literal | Source::Copied => Fate::Temporary,
                    _ if !value.is_claimed() => Fate::Temporary,
                    Source::Computed if self.promises.contains_key(&operand.value) => {
                        Fate::Exported
                    }
                    _ if value.holds > 0 => Fate::Held,
                    _ => Fate::Saved,
                };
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
                operand.value = value.mark - 1;
            }
        };
        for work in &mut works {
            number(&mut work.inputs, work.site);
            number(&mut work.outputs, work.site);
        }
        let mut program = Program { slots, works };
        self.mark_state(graph, &mut program, &values);
        let inputs = values.iter().zip(&program.slots).map(|(id, slot)| {
            let value = &mut graph.values[*id];
            value.mark = 0;
            match slot.source {
                Source::Computed => Data::Pending,
                Source::Copied => value.data.clone(),
                _ => std::mem::replace(&mut value.data, Data::Pending),
            }
        });
        let inputs = inputs.collect();
        duplicates.iter().for_each(|id| graph.values[*id].mark = 0);
        values.extend(duplicates);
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
            for (input, output) in work.in_place() {
                replaced[work.outputs[output].value as usize] =
                    Some(work.inputs[input].value as usize);
            }
        }
        for current in self.uses.unsaved() {
            for result in [current.is_queued().then_some(current.value), current.mirror] {
                let Some(slot) = result.and_then(|value| slot_of(graph, value)) else {
                    continue;
                };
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
                let cell = current.cell().peek();
                let is_it = |stored: &Storage| Arc::ptr_eq(stored, storage);
                let is_stored =
                    cell.storage().is_some_and(is_it) || cell.mirror.as_ref().is_some_and(is_it);
                *donated = is_stored && Arc::strong_count(storage) == 2;
            }
        }
        // Orders our writes after the reads of any program that has just let go of the storage.
        atomic::fence(atomic::Ordering::Acquire);
    }
}
