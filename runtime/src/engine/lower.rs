//! Turning chosen work into a closed program.

use std::{
    panic::Location,
    sync::{Arc, atomic},
};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Engine;
use crate::{
    compile::{Fate, Program, Slot, Source, Whereabouts},
    dtype::DType,
    error::Site,
    graph::{Data, Goal, Graph, Value, ValueId, ValueRef, Work},
    kernel::Effect,
    memory::{Block, Place, Storage},
    shape::Meta,
};

pub(super) struct Lowered {
    pub program: Program,
    /// By slot. All but those to be copied are moved here from the graph, and must be put back.
    pub inputs: Vec<Data>,
    pub names: Names,
}

/// How a program's slots stand to the graph.
pub(super) struct Names {
    /// A value of the past that is gone has none.
    pub by_slot: Vec<Option<ValueId>>,
    /// Those that share a slot with another.
    pub duplicates: Vec<ValueId>,
    /// Those that the past can no longer make, once the program has run.
    pub expiring: FxHashSet<ValueId>,
}

/// Where a program finds a value that has been computed. Small tensors on the device are copied in too if
/// `staged_bytes` allows, because a replay needs its addresses fixed and theirs change.
#[inline(always)]
pub(super) fn source(value: &Value, place: Place, staged_bytes: usize) -> Source {
    let storage = match &value.data {
        Data::Ready(storage) => storage,
        Data::Dropped => return Source::Arena,
        Data::Literal(_) => return Source::Literal,
        Data::Pending => unreachable!("work follows that which it reads"),
        Data::Failed(_) => unreachable!("no work is queued on a failed value"),
    };
    if storage.pool.place != place {
        Source::Copied
    } else if storage.is_left {
        Source::Arena
    } else if !value.lasting && staged_bytes > 0 && storage.len() <= staged_bytes {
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
    values: Vec<Option<ValueId>>,
    duplicates: Vec<ValueId>,
    copies: FxHashMap<*const Block, u32>,
    literals: FxHashMap<(*const Location<'static>, DType, SmallVec<[u8; 8]>), u32>,
}

pub(super) fn fate_of(value: &Value) -> Fate {
    match (value.holds, value.saves) {
        (0, 0) => Fate::Temporary,
        (0, _) => Fate::Saved,
        _ => Fate::Held,
    }
}

impl Numbering<'_> {
    #[inline(always)]
    fn add(&mut self, operand: &ValueRef, source: Source, fate: Fate, data: Data) -> u32 {
        let mut slot = Slot::new(operand.meta.bytes(), source, fate);
        if matches!(data, Data::Dropped) {
            slot.whereabouts = Whereabouts::Dropped;
        }
        self.slots.push(slot);
        self.inputs.push(data);
        self.values.push(Some(operand.value));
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
        let source = source(value, self.engine.device.place(), self.staged_bytes);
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
    /// With `is_moot`, the program will not run, and is taken for the step's last.
    pub(super) fn lower(
        &self,
        mut works: Vec<Work>,
        goal: Goal,
        staged_bytes: usize,
        is_moot: bool,
    ) -> Lowered {
        let graph = &mut *self.recorder.graph.borrow_mut();
        let is_last = self.finished || is_moot;
        let changes = works
            .iter()
            .filter(|work| !is_last && work.effect() == Effect::Changes);
        let overwritten = changes.flat_map(|work| {
            work.in_place()
                .into_iter()
                .map(|(input, _)| work.inputs[input].value)
        });
        let overwritten = FxHashSet::from_iter(overwritten);
        let expiring = match is_last {
            true => Vec::new(),
            false => self.past.expiring(graph, &overwritten),
        };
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
        let asked = match goal {
            Goal::Values(ids) => ids,
            _ => &[],
        };
        let due = expiring
            .iter()
            .filter(|id| matches!(graph.values[**id].data, Data::Dropped));
        for id in Vec::from_iter(
            due.chain(
                asked
                    .iter()
                    .filter(|id| self.must_remake(&graph.values[**id])),
            )
            .copied(),
        ) {
            let value = &mut graph.values[id];
            if let Some((_, bytes)) = value.origin.filter(|_| value.mark == 0) {
                let meta = Meta::new(&[bytes], DType::U8);
                value.mark = numbering.input(&ValueRef { value: id, meta }, value, self.began_at);
            }
        }
        let mut program = Program {
            slots: numbering.slots,
            works,
        };
        let (inputs, names) = (
            numbering.inputs,
            Names {
                by_slot: numbering.values,
                duplicates: numbering.duplicates,
                expiring: expiring.into_iter().collect(),
            },
        );
        for (slot, id) in program.slots.iter_mut().zip(names.by_slot.iter().flatten()) {
            slot.fate = match slot.fate {
                Fate::Held | Fate::Saved if is_moot && slot.source == Source::Computed => {
                    Fate::Temporary
                }
                Fate::Held if goal == Goal::Everything => Fate::Wanted,
                fate => fate,
            };
            if !is_last && slot.source != Source::Computed {
                let has_origin = graph.values[*id].origin.is_some();
                // A small value with no origin is kept, in case what is made from it is dropped.
                let is_kept = slot.source == Source::Arena
                    && !has_origin
                    && slot.bytes < Slot::WORTH_DROPPING;
                let is_gone = overwritten.contains(id) || names.expiring.contains(id);
                slot.lasts = !is_gone && (slot.source != Source::Arena || has_origin || is_kept);
                slot.fate = slot
                    .fate
                    .max(if is_kept { Fate::Held } else { Fate::Temporary });
            }
        }
        for slot in asked.iter().filter_map(|id| slot_of(graph, *id)) {
            if program.slots[slot].fate == Fate::Held {
                program.slots[slot].fate = Fate::Wanted;
            }
        }
        self.mark_state(graph, &mut program, &inputs, is_moot);
        (names.by_slot.iter().flatten().chain(&names.duplicates))
            .for_each(|id| graph.values[*id].mark = 0);
        Lowered {
            program,
            inputs,
            names,
        }
    }

    /// Whether a read of a value that has been computed takes a program. In a plan it does whenever it
    /// would under some limit, since that program has a floor too.
    pub(super) fn must_remake(&self, value: &Value) -> bool {
        let is_here = |storage: &Storage| storage.pool.place == self.device.place();
        matches!(value.data, Data::Dropped)
            || self.dry_run.is_some()
                && value.origin.is_some()
                && value.data.storage().is_some_and(is_here)
    }

    /// Exports the new state that the program computes, and lets it overwrite the old where nothing
    /// but the store and this program refers to that.
    fn mark_state(&self, graph: &Graph, program: &mut Program, inputs: &[Data], is_moot: bool) {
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
                (program.slots[slot].fate, program.slots[slot].is_state) = (Fate::Exported, true);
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
                    *donated = (is_stored || is_moot) && Arc::strong_count(storage) == 2;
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
