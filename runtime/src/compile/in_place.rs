//! Making an assignment cost only the part of a parameter or buffer that it changes.
//!
//! The writes go straight into the old value's memory, where later work reads their result. What
//! they overwrite is saved first, and put back at the end if changes are cancelled.

use smallvec::{SmallVec, smallvec};

use super::program::{Fate, Program, Source};
use crate::{
    graph::{Phase, Primitive, ValueRef, Work},
    kernel::{Kernel, Lookup},
    shape::Meta,
    sorting::Sorting,
};

pub(super) fn write_in_place(program: &mut Program) {
    if !(program.works.iter()).any(|work| work.primitive == Primitive::Assign) {
        return;
    }
    // A collective may stop a program partway, with nothing put back.
    let may_stop = program.works.iter().any(|work| work.exchange().is_some());
    let (producers, last_uses, uses) = (program.producers(), program.last_uses(), program.uses());
    // New work, by the position of the work that it goes before.
    let mut added = Vec::<(usize, Work)>::new();
    for position in 0..program.works.len() {
        let assign = &program.works[position];
        if assign.primitive != Primitive::Assign {
            continue;
        }
        let (old, new) = (assign.inputs[0], assign.inputs[1]);
        let writes = writes_between(program, old, new, position, &producers, &last_uses);
        if let Some(writes) =
            writes.filter(|writes| !may_stop && is_last_read(program, old, writes[0], position))
        {
            program.slots[old.value as usize].source = Source::Restorable;
            undo_if_cancelled(program, position, &writes, &mut added);
        } else if let Some(maker) = producers[new.value as usize]
            && program.works[maker].phase != Phase::Past
            && uses[new.value as usize] > 1
            && follows_from(&program.works[maker], old)
        {
            // Made again, it need not be kept beside the old value until the end.
            let mut again = program.works[maker].clone();
            again.outputs[0] = program.temporary(again.outputs[0].meta);
            program.works[position].inputs[1].value = again.outputs[0].value;
            added.push((position, again));
        }
    }
    let own = std::mem::take(&mut program.works).into_iter().enumerate();
    added.extend(own);
    added.order_by(|(position, _)| *position);
    program.works = added.into_iter().map(|(_, work)| work).collect();
}

/// Whether it is elementwise, and its inputs besides `old` are small.
fn follows_from(work: &Work, old: ValueRef) -> bool {
    let others = work.inputs.iter().filter(|input| input.value != old.value);
    work.primitive.is_elementwise()
        && others.map(|input| input.meta.bytes()).sum::<usize>() <= old.meta.bytes() / 2
}

/// Whether nothing reads `old` between the first write and the assignment.
fn is_last_read(program: &Program, old: ValueRef, first_write: usize, assign: usize) -> bool {
    let reads = |work: &Work| {
        work.inputs
            .iter()
            .filter(|input| input.value == old.value)
            .count()
    };
    // The past may run at any time.
    let past = program.works[..first_write]
        .iter()
        .filter(|work| work.phase == Phase::Past);
    let readers = past.chain(&program.works[first_write..assign]).map(reads);
    program.slot(&old).source == Source::Heap { donated: true } && readers.sum::<usize>() == 1
}

/// The positions, in order, of the partial writes that make `new` of `old`, if they touch less than
/// half of it.
fn writes_between(
    program: &Program,
    old: ValueRef,
    mut new: ValueRef,
    assign: usize,
    producers: &[Option<usize>],
    last_uses: &[usize],
) -> Option<Vec<usize>> {
    let (mut writes, mut written) = (Vec::new(), 0);
    while new.value != old.value {
        let (position, reader) = (
            producers[new.value as usize]?,
            writes.last().unwrap_or(&assign),
        );
        let write = &program.works[position];
        let is_spent = program.slot(&new).fate == Fate::Temporary
            && last_uses[new.value as usize] == *reader
            && write.phase != Phase::Past;
        written += part_written(write).filter(|_| is_spent)?.0.shape.numel();
        writes.push(position);
        new = write.inputs[0];
    }
    writes.reverse();
    let is_slight = !writes.is_empty() && written <= old.meta.shape.numel() / 2;
    (is_slight && last_uses[old.value as usize] == assign).then_some(writes)
}

/// What a write overwrites, and where if not in a window.
fn part_written(write: &Work) -> Option<(Meta, Option<(Lookup, ValueRef)>)> {
    let dtype = write.outputs[0].meta.dtype;
    let (part, indices) = match write.primitive {
        Primitive::Paste { .. } => (1, None),
        Primitive::Put(lookup) => (1, Some((lookup, write.inputs[2]))),
        Primitive::Kernel(Kernel::ScatterAdd(lookup)) => (2, Some((lookup, write.inputs[1]))),
        _ => return None,
    };
    let shape = write.inputs[part].meta.shape;
    Some((Meta { shape, dtype }, indices))
}

/// Turns the assignment at `position` into the last of the works that take `writes` back.
fn undo_if_cancelled(
    program: &mut Program,
    position: usize,
    writes: &[usize],
    added: &mut Vec<(usize, Work)>,
) {
    let assign = program.works[position].clone();
    let mut current = assign.inputs[1];
    for &at in writes.iter().rev() {
        let write = program.works[at].clone();
        let (part, indices) = part_written(&write).expect("it was found to be a write");
        let (save, restore) = match (&write.primitive, indices) {
            (Primitive::Paste { window, .. }, _) => {
                let (window, add) = (window.clone(), false);
                (
                    Primitive::Slice(window.clone()),
                    Primitive::Paste { window, add },
                )
            }
            (_, indices) => {
                let (lookup, _) = indices.expect("it has indices or a window");
                (Primitive::Gather(lookup), Primitive::Put(lookup))
            }
        };
        let (saved, indices) = (program.temporary(part), indices.map(|(_, indices)| indices));
        let save = Work {
            primitive: save,
            inputs: [write.inputs[0]].into_iter().chain(indices).collect(),
            outputs: smallvec![saved],
            ..write
        };
        added.push((at, save));
        let mut inputs = SmallVec::from_iter([current, saved].into_iter().chain(indices));
        inputs.extend(assign.inputs[2..].iter().copied());
        current = match at == writes[0] {
            true => assign.outputs[0],
            false => program.temporary(assign.outputs[0].meta),
        };
        let restore = Work {
            primitive: Primitive::Restore(Box::new(restore)),
            inputs,
            outputs: smallvec![current],
            ..assign
        };
        match at == writes[0] {
            true => program.works[position] = restore,
            false => added.push((position, restore)),
        }
    }
}
