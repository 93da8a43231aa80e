//! How a later program of the step could make again what this one leaves.

use super::{Fate, Program, Slot, Source};
use crate::graph::{ValueId, Work};

pub(crate) struct Recipe {
    /// As they were settled, so that they give the same bits again.
    pub works: Vec<Work>,
    /// The slots that they read and do not make.
    pub inputs: Vec<ValueId>,
    /// The slots that they make, and that the program leaves, each with its bytes.
    pub results: Vec<(ValueId, usize)>,
    /// No slot has this number, or a higher.
    pub slots: u32,
}

impl Recipe {
    /// `None` if nothing that it leaves is worth one, and can be made from what lasts.
    pub(super) fn of(program: &Program) -> Option<Recipe> {
        let is_wanted = |slot: &Slot| {
            let is_worth_it = slot.fate == Fate::Saved || slot.bytes >= Slot::WORTH_DROPPING;
            slot.source == Source::Computed && slot.is_left() && is_worth_it
        };
        program.slots.iter().find(|slot| is_wanted(slot))?;
        let mut lasts = Vec::from_iter(program.slots.iter().map(|slot| slot.lasts));
        for work in program.works.iter().filter(|work| work.is_repeatable()) {
            let can = work.inputs.iter().all(|input| lasts[input.value as usize]);
            (work.outputs.iter()).for_each(|output| lasts[output.value as usize] = can);
        }
        let (slots, count) = (&program.slots, program.slots.len() as u32);
        let results =
            (0..count).filter(|slot| lasts[*slot as usize] && is_wanted(&slots[*slot as usize]));
        let (results, mut is_needed) = (Vec::from_iter(results), vec![false; slots.len()]);
        results
            .iter()
            .for_each(|slot| is_needed[*slot as usize] = true);
        // A weight's bf16 copy goes to its store, and is found there.
        let is_at_hand = |slot: &Slot| slot.source != Source::Computed || slot.is_state;
        let mut works = Vec::new();
        for work in program.works.iter().rev() {
            let mut outputs = work.outputs.iter().map(|output| output.value as usize);
            if outputs.any(|slot| is_needed[slot] && !is_at_hand(&slots[slot])) {
                (work.inputs.iter()).for_each(|input| is_needed[input.value as usize] = true);
                works.push(work.clone());
            }
        }
        works.reverse();
        let inputs = (0..count)
            .filter(|slot| is_needed[*slot as usize] && is_at_hand(&slots[*slot as usize]));
        (!results.is_empty()).then(|| Recipe {
            works,
            inputs: inputs.collect(),
            results: results
                .iter()
                .map(|slot| (*slot, slots[*slot as usize].bytes))
                .collect(),
            slots: count,
        })
    }
}
