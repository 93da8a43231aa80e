//! Saving the source of a view for the backward pass, where a read has cut that off.

use rustc_hash::FxHashMap;

use super::views::copied;
use crate::{
    compile::{Fate, Program, Source},
    graph::{Phase, ValueRef},
    sorting::Sorting,
};

/// A copy that nothing here reads any more is not made. Its work stays queued, so that the program
/// with the backward pass finds it there and folds it in its turn.
pub(super) fn leave_views_queued(recorded: &Program, program: &mut Program, redo: &mut Vec<usize>) {
    if program.slots.iter().all(|slot| slot.fate != Fate::Saved) {
        return;
    }
    let (uses, computed, producers) = (program.uses(), program.producers(), recorded.producers());
    let copy_of = |value: &ValueRef| {
        let position = (*producers.get(value.value as usize)?)?;
        let work = &recorded.works[position];
        let (source, _) = copied(work).filter(|_| matches!(work.phase, Phase::Forward { .. }))?;
        Some((position, source))
    };
    let (mut unread, mut replaces) = (Vec::new(), FxHashMap::<u32, usize>::default());
    for work in program.works.iter().filter(|work| copied(work).is_some()) {
        let copy = work.outputs[0];
        if program.slot(&copy).fate != Fate::Saved || uses[copy.value as usize] > 1 {
            continue;
        }
        let is_passing =
            |(_, source): &&(usize, ValueRef)| program.slot(source).fate == Fate::Temporary;
        let next = |link: &(usize, ValueRef)| copy_of(&Some(link).filter(is_passing)?.1);
        let chain = Vec::from_iter(std::iter::successors(copy_of(&copy), next));
        if let Some(&(_, source)) = chain.last() {
            *replaces.entry(source.value).or_default() += copy.meta.bytes();
            unread.push((copy, source, chain));
        }
    }
    unread.retain(|(_, source, _)| {
        let slot = program.slot(source);
        let pays = slot.fate != Fate::Temporary || replaces[&source.value] >= slot.bytes;
        match slot.source {
            Source::Computed => pays && computed[source.value as usize].is_some(),
            Source::Arena => pays,
            Source::Heap { donated } => !donated,
            Source::Literal | Source::Copied | Source::Restorable => false,
        }
    });
    for (_, source, chain) in &unread {
        let fate = &mut program.slots[source.value as usize].fate;
        *fate = Fate::Saved.max(*fate);
        redo.extend(chain.iter().map(|(position, _)| position));
    }
    for (copy, ..) in &unread {
        program.slots[copy.value as usize].fate = Fate::Temporary;
    }
    redo.order();
    redo.dedup();
    program.prune();
}
