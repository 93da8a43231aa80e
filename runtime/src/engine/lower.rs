//! Turning chosen work into a closed program.

use std::{
    panic::Location,
    sync::{Arc, atomic},
};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Engine;
use crate::{
    compile::{Fate, Program, Slot, Source},
    dtype::DType,
    error::Site,
    graph::{Data, Goal, Graph, Value, ValueId, ValueRef, Work},
    kernel::Effect,
    memory::{Block, Place, Storage},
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

/// The slots so far. A value's mark is its slot plus one.
struct Numbering<'a> {
    engine: &'a Engine,
    staged_bytes: usize,
    slots: Vec<Slot>,
    inputs: Vec<Data>,
    values: Vec<ValueId>,
    duplicates: Vec<ValueId>,
    copies: FxHashMap<*const Block, u32>,
    literals: FxHashMap<(*const Location<'static>, DType, SmallVec<[u8; 8]>), u32>,
}

fn fate_of(value: &Value) -> Fate {
    match (value.holds, value.saves) {
        (0, 0) => Fate::Temporary,
        (0, _) => Fate::Saved,
        _ => Fate::Held,
    }
}

impl Numbering<'_> {
    #[inline(always)]
    fn add(&mut self, operand: &ValueRef, source: Source, fate: Fate, data: Data) -> u32 {
        let bytes = operand.meta.bytes();
        self.slots.push(Slot {
            bytes,
            source,
            fate,
        });
        self.inputs.push(data);
        self.values.push(operand.value);
        self.values.len() as u32
    }

    /// Each of these gives the mark of a value that has none yet.
    #[inline(always)]
    fn output(&mut self, operand: &ValueRef, value: &mut Value) -> u32 {
        (value.awaited, value.observed) = (false, true);
        let fate = match value.is_claimed() && self.engine.promises.contains_key(&operand.value) {
            true => Fate::Exported,
            false => fate_of(value),
        };
        self.add(operand, Source::Computed, fate, Data::Pending)
    }

    #[inline(always)]
    fn input(&mut self, operand: &ValueRef, value: &mut Value, site: Site) -> u32 {
        value.observed = true;
        let place = self.engine.device.place();
        let source = match &value.data {
            Data::Ready(storage) => source(storage, value.lasting, place, self.staged_bytes),
            Data::Literal(_) => Source::Literal,
            Data::Pending => unreachable!("work follows that which it reads"),
            Data::Failed(_) => unreachable!("no work is queued on a failed value"),
        };
        if matches!(source, Source::Literal | Source::Copied) {
            return self.copied(operand, value, source, site);
        }
        let data = std::mem::replace(&mut value.data, Data::Pending);
        self.add(operand, source, fate_of(value), data)
    }

    /// Equal numbers share a slot, so that repeated work can be seen to be so. Across lines they
    /// would be equal by chance too often, and each time be another program.
    #[inline(never)]
    fn copied(&mut self, operand: &ValueRef, value: &mut Value, source: Source, site: Site) -> u32 {
        let next = self.slots.len() as u32 + 1;
        let mark = match &value.data {
            Data::Literal(bytes) if operand.meta.shape.is_empty() => {
                let key = (std::ptr::from_ref(site), operand.meta.dtype, bytes.clone());
                *self.literals.entry(key).or_insert(next)
            }
            Data::Ready(storage) => *self.copies.entry(Arc::as_ptr(storage)).or_insert(next),
            _ => next,
        };
        if mark != next {
            self.duplicates.push(operand.value);
            return mark;
        }
        let data = match source {
            Source::Copied => value.data.clone(),
            _ => std::mem::replace(&mut value.data, Data::Pending),
        };
        self.add(operand, source, Fate::Temporary, data)
    }
}

impl Engine {
    pub(super) fn lower(&self, mut works: Vec<Work>, goal: Goal, staged_bytes: usize) -> Lowered {
        let graph = &mut *self.recorder.graph.borrow_mut();
        let mut most = 0;
        for work in &works {
            graph.withdraw(work);
            most += work.inputs.len() + work.outputs.len();
        }
        let mut numbering = Numbering {
            engine: self,
            staged_bytes,
            slots: Vec::with_capacity(most),
            inputs: Vec::with_capacity(most),
            values: Vec::with_capacity(most),
            duplicates: Vec::new(),
            copies: FxHashMap::default(),
            literals: FxHashMap::default(),
        };
        for work in &mut works {
            for input in &mut work.inputs {
                let value = &mut graph.values[input.value];
                if value.mark == 0 {
                    value.mark = numbering.input(input, value, work.site);
                }
                input.value = value.mark - 1;
            }
            for output in &mut work.outputs {
                let value = &mut graph.values[output.value];
                value.mark = numbering.output(output, value);
                output.value = value.mark - 1;
            }
        }
        let Numbering {
            slots,
            inputs,
            mut values,
            duplicates,
            ..
        } = numbering;
        let mut program = Program { slots, works };
        let want = |slot: &mut Slot| {
            if slot.fate == Fate::Held {
                slot.fate = Fate::Wanted;
            }
        };
        match goal {
            Goal::Values(ids) => (ids.iter().filter_map(|id| slot_of(graph, *id)))
                .for_each(|slot| want(&mut program.slots[slot])),
            Goal::Everything => program.slots.iter_mut().for_each(want),
            Goal::SinceLastChange => {}
        }
        self.mark_state(graph, &mut program, &inputs);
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
    fn mark_state(&self, graph: &Graph, program: &mut Program, inputs: &[Data]) {
        if self.uses.unsaved().next().is_none() {
            return;
        }
        let mut replaced = vec![None; program.slots.len()];
        for work in program
            .works
            .iter()
            .filter(|work| work.effect() == Effect::Changes)
        {
            let (read, written) = (&work.inputs[..], &work.outputs[..]);
            for (input, output) in work.in_place() {
                replaced[written[output].value as usize] = Some(read[input].value);
            }
        }
        for current in self.uses.unsaved() {
            let mut export = |value| {
                let Some(slot) = slot_of(graph, value) else {
                    return;
                };
                if program.slots[slot].source != Source::Computed {
                    return;
                }
                program.slots[slot].fate = Fate::Exported;
                if let Some(old) = replaced[slot].filter(|_| current.is_queued())
                    && let Slot {
                        source: Source::Heap { donated },
                        fate: Fate::Temporary,
                        ..
                    } = &mut program.slots[old as usize]
                    && let Some(storage) = inputs[old as usize].storage()
                {
                    // The cell is claimed, so no reader can take the storage from here on.
                    let is_stored = current.claimed.contains(&Arc::as_ptr(storage).addr());
                    *donated = is_stored && Arc::strong_count(storage) == 2;
                }
            };
            if current.is_queued() {
                export(current.value);
            }
            if let Some(mirror) = current.mirror {
                export(mirror);
            }
        }
        // Orders our writes after the reads of any program that has just let go of the storage.
        atomic::fence(atomic::Ordering::Acquire);
    }
}
