//! Writing out each loop, once for each tile.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    cuts::{Cuts, Member},
    kernels::piece,
    loops::Stretch,
    piece::{Cut, Tile, rows_of, seen_as},
};
use crate::{
    compile::{
        Fate, Program,
        edits::{ADD, CAST, ZERO, like, product, set_product, slice},
    },
    graph::{Primitive, ValueId, ValueRef, Work},
    kernel::Matmul,
    shape::Meta,
};

struct Unroller<'p> {
    program: &'p mut Program,
    cuts: &'p Cuts,
    /// By slot.
    needs_whole: Vec<bool>,
    /// By slot, the elements in a row, the tile's first row, and its loop if it is not split.
    parts: FxHashMap<(ValueId, usize, usize, Option<usize>), ValueRef>,
    /// By slot: what the tiles so far have made of it.
    totals: FxHashMap<ValueId, ValueRef>,
}

pub(super) fn unroll(program: &mut Program, cuts: &Cuts, order: &[Stretch], was_stored: &[bool]) {
    let works = std::mem::take(&mut program.works);
    let slots = program.slots.iter().zip(was_stored);
    let mut needs_whole =
        Vec::from_iter(slots.map(|(slot, was)| *was || slot.fate != Fate::Temporary));
    let mut scopes = vec![None; program.slots.len()];
    for (number, position) in order
        .iter()
        .enumerate()
        .flat_map(|(number, own)| own.iter().map(move |at| (number, *at)))
    {
        let work = &works[position];
        let scope = Some(number);
        (work.inputs.iter()).for_each(|input| {
            needs_whole[input.value as usize] |= scopes[input.value as usize] != scope
        });
        (work.outputs.iter()).for_each(|output| scopes[output.value as usize] = scope);
    }
    for slot in (0..needs_whole.len()).filter(|slot| cuts.is_split[*slot]) {
        (needs_whole[slot], program.slots[slot].fate) = (false, Fate::Temporary);
    }
    let mut unroller = Unroller {
        program,
        cuts,
        needs_whole,
        parts: FxHashMap::default(),
        totals: FxHashMap::default(),
    };
    for (number, stretch) in order.iter().enumerate() {
        let Some(Member { tiling, .. }) = &cuts.members[stretch[0]] else {
            unroller.program.works.push(works[stretch[0]].clone());
            continue;
        };
        for tile in Tile::all(tiling.len, tiling.each) {
            for position in stretch {
                let member = cuts.members[*position].as_ref().expect("it is in a loop");
                unroller.emit(&works[*position], member, &tile, number);
            }
        }
    }
}

impl Unroller<'_> {
    fn compute(
        &mut self,
        model: &Work,
        primitive: Primitive,
        inputs: &[ValueRef],
        meta: Meta,
    ) -> ValueRef {
        let output = self.program.temporary(meta);
        self.program
            .works
            .push(like(model, primitive, inputs, output));
        output
    }

    fn cast(&mut self, model: &Work, value: ValueRef, like: Meta) -> ValueRef {
        match value.meta.dtype == like.dtype {
            true => value,
            false => self.compute(model, CAST, &[seen_as(value, like.shape)], like),
        }
    }

    fn emit(&mut self, work: &Work, member: &Member, tile: &Tile, number: usize) {
        let piece =
            piece(work, member.lead.0, member.lead.1, tile).expect("all tiles are cut alike");
        let is_split = &self.cuts.is_split;
        let key = |value: &ValueRef, inner: usize| {
            let scope = (!is_split[value.value as usize]).then_some(number);
            (value.value, inner, tile.range.start, scope)
        };
        let (taken, given) = piece.operands.split_at(work.inputs.len());
        let mut part = Work {
            primitive: piece.primitive.clone(),
            inputs: SmallVec::new(),
            outputs: SmallVec::new(),
            ..*work
        };
        for (input, &(cut, shape)) in work.inputs.iter().zip(taken) {
            let value = match cut {
                Cut::Rows(inner) => {
                    self.parts
                        .get(&key(input, inner))
                        .copied()
                        .unwrap_or_else(|| {
                            let window = rows_of(input, inner, tile);
                            let meta = seen_as(*input, window.shape).meta;
                            let rows = self.compute(work, slice(window), &[*input], meta);
                            *self.parts.entry(key(input, inner)).or_insert(rows)
                        })
                }
                Cut::Carried => *self.totals.get(&work.outputs[0].value).unwrap_or(input),
                Cut::Whole | Cut::Summed => *input,
            };
            part.inputs.push(seen_as(value, shape));
        }
        let mut metas = Vec::from_iter(
            work.outputs
                .iter()
                .zip(given)
                .map(|(own, (_, shape))| seen_as(*own, *shape).meta),
        );
        // A product adds its terms up itself, and rounds only their sum.
        let summed = product(&part).filter(|_| given[0].0 == Cut::Summed);
        if let Some(spec) = summed {
            metas[0].dtype = metas[0].dtype.accumulator();
            let own = spec.addend.then(|| part.inputs.remove(2));
            let addend = self.totals.get(&work.outputs[0].value).copied().or(own);
            part.inputs
                .extend(addend.map(|addend| self.cast(work, addend, metas[0])));
            set_product(
                &mut part,
                Matmul {
                    addend: addend.is_some(),
                    ..spec
                },
            );
        }
        part.outputs = metas
            .into_iter()
            .map(|meta| self.program.temporary(meta))
            .collect();
        let (parts, own) = (part.outputs.clone(), self.program.works.len());
        self.program.works.push(part);
        for (at, ((output, &(cut, _)), part)) in
            work.outputs.iter().zip(given).zip(parts).enumerate()
        {
            let (before, whole) = (
                self.totals.get(&output.value).copied(),
                seen_as(part, output.meta.shape),
            );
            let mut total = match (cut, before) {
                (Cut::Rows(inner), _) => {
                    self.parts.insert(key(output, inner), part);
                    if !self.needs_whole[output.value as usize] {
                        continue;
                    }
                    let base = before.unwrap_or_else(|| self.compute(work, ZERO, &[], output.meta));
                    let window = Arc::new(rows_of(output, inner, tile));
                    let inputs = [base, seen_as(part, window.shape)];
                    self.compute(
                        work,
                        Primitive::Paste { window, add: false },
                        &inputs,
                        output.meta,
                    )
                }
                (Cut::Summed, Some(before)) if summed.is_none() => {
                    self.compute(work, ADD, &[before, whole], output.meta)
                }
                _ => whole,
            };
            if tile.range.end == tile.len {
                total = self.cast(work, total, output.meta);
                let (position, at) = match total.value == part.value {
                    true => (own, at),
                    false => (self.program.works.len() - 1, 0),
                };
                self.program.works[position].outputs[at].value = output.value;
            }
            self.totals.insert(output.value, total);
        }
    }
}
