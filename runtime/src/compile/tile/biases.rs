//! Taking the gradient of attention's bias some queries at a time.
//!
//! It has an element for each score, but is soon summed into a table, a slope or the like. So the
//! work from attention to that sum is done for one tile of rows after another, together with any
//! large value that it reads on the way, such as the table's indices.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::piece::{Cut, Piece, Tile, rows_of, seen_as};
use crate::compile::{
    Fate, Program,
    edits::{ADD, Edits, like, slice},
};
use crate::{
    graph::{Primitive, ValueId, ValueRef, Work},
    kernel::Kernel,
};

/// A tile has a multiple of so many queries, as attention's blocks do.
const ROWS: usize = 64;

/// A smaller tile would not keep a GPU busy.
const MIN_BYTES: usize = 32 << 20;

/// How a value that comes from a bias's gradient is cut.
#[derive(Clone, Copy, PartialEq)]
struct Rows {
    len: usize,
    inner: usize,
    /// In a tile.
    each: usize,
    /// A value of more bytes is not stored whole, if that can be helped.
    most_bytes: usize,
}

impl Rows {
    fn of_gradient(work: &Work) -> Option<Rows> {
        let Primitive::Kernel(Kernel::AttentionBiasGrad(spec, _)) = &work.primitive else {
            return None;
        };
        let bytes = work.outputs[0].meta.bytes();
        let most_bytes = MIN_BYTES.max(2 * work.inputs.last()?.meta.bytes());
        let each = spec
            .queries
            .div_ceil(bytes.div_ceil(most_bytes).max(1))
            .next_multiple_of(ROWS);
        (each < spec.queries).then_some(Rows {
            len: spec.queries,
            inner: spec.keys,
            each,
            most_bytes,
        })
    }

    fn tiles(self) -> impl Iterator<Item = Tile> {
        Tile::all(self.len, self.each)
    }

    fn first_piece(self, work: &Work, operand: usize) -> Option<Piece> {
        Piece::of(work, operand, self.inner, &self.tiles().next()?)
    }
}

pub(in crate::compile) fn bias_gradients(program: &mut Program) {
    if !(program.works.iter()).any(|work| Rows::of_gradient(work).is_some()) {
        return;
    }
    // By slot, the rows of a large value that a tile can give. By position, an input that has some.
    let mut rows = vec![None::<Rows>; program.slots.len()];
    let mut leads = vec![None::<(usize, Rows)>; program.works.len()];
    let mut is_needed_whole = Vec::from_iter(
        program
            .slots
            .iter()
            .map(|slot| slot.fate != Fate::Temporary),
    );
    for (position, work) in program.works.iter().enumerate() {
        let (result, inputs) = (work.outputs[0], work.inputs.iter().enumerate());
        let mut led =
            inputs.filter_map(|(operand, input)| Some((operand, rows[input.value as usize]?)));
        let follow =
            |(operand, own): (usize, Rows)| Some((operand, own, own.first_piece(work, operand)?));
        let Some((operand, own, piece)) = led.find_map(follow) else {
            (work.inputs.iter()).for_each(|input| is_needed_whole[input.value as usize] = true);
            rows[result.value as usize] = Rows::of_gradient(work);
            continue;
        };
        leads[position] = Some((operand, own));
        match piece.operands[work.inputs.len()].0 {
            Cut::Rows(inner) if result.meta.bytes() > own.most_bytes => {
                rows[result.value as usize] = Some(Rows { inner, ..own })
            }
            _ => is_needed_whole[result.value as usize] = true,
        }
    }
    let mut tiler = Tiler {
        producers: program.producers(),
        program,
        edits: Edits::default(),
    };
    for (position, lead) in leads.into_iter().enumerate() {
        let result = tiler.program.works[position].outputs[0].value as usize;
        if let Some((operand, own)) = lead.filter(|_| is_needed_whole[result]) {
            let is_stored = |slot: usize| rows[slot].is_some() && is_needed_whole[slot];
            let cone = tiler.cone(position, operand, own, is_stored);
            tiler.replace(&cone, own);
        }
    }
    tiler.edits.apply(tiler.program);
}

/// Work by its position, with an operand and the `inner` of that operand's rows.
type Member = (usize, usize, usize);

struct Tiler<'p> {
    program: &'p mut Program,
    producers: Vec<Option<usize>>,
    edits: Edits,
}

impl Tiler<'_> {
    /// The work at `position`, last, after all that gives it large values by rows.
    fn cone(
        &self,
        position: usize,
        operand: usize,
        rows: Rows,
        is_stored: impl Fn(usize) -> bool,
    ) -> Vec<Member> {
        let (mut waiting, mut cone) = (
            BTreeSet::from([(position, operand, rows.inner)]),
            Vec::new(),
        );
        while let Some(member @ (position, operand, inner)) = waiting.pop_last() {
            let work = &self.program.works[position];
            let Some(piece) = Rows { inner, ..rows }.first_piece(work, operand) else {
                continue;
            };
            cone.push(member);
            for (input, (cut, _)) in work.inputs.iter().zip(piece.operands) {
                let slot = input.value as usize;
                // Masks and indices have fewer bytes than the gradient, but grow as fast.
                let is_large = input.meta.bytes() > rows.most_bytes / 8 && !is_stored(slot);
                if let (Cut::Rows(inner), Some(at), true) = (cut, self.producers[slot], is_large) {
                    waiting.insert((at, self.program.works[at].inputs.len(), inner));
                }
            }
        }
        cone.reverse();
        cone
    }

    fn replace(&mut self, cone: &[Member], rows: Rows) {
        let &(position, ..) = cone.last().expect("it has the work itself");
        let (result, mut total) = (self.program.works[position].outputs[0], None);
        for tile in rows.tiles() {
            let (mut parts, mut newest) = (FxHashMap::default(), None);
            for &member in cone {
                newest = Some(self.emit(position, member, &tile, &mut parts, total));
            }
            let (cut, part) = newest.expect("it has the work itself");
            let (program, edits) = (&mut *self.program, &mut self.edits);
            let whole = |part| seen_as(part, result.meta.shape);
            total = Some(match (cut, total) {
                (Cut::Rows(inner), _) => {
                    let base = total.unwrap_or_else(|| edits.zeros(program, position, result.meta));
                    edits.paste(
                        program,
                        position,
                        [base, part],
                        rows_of(&result, inner, &tile),
                    )
                }
                (Cut::Summed, Some(total)) => {
                    edits.compute(program, position, ADD, &[total, whole(part)], result.meta)
                }
                _ => whole(part),
            });
        }
        self.edits.rename_newest(result.value);
        self.edits.remove(position);
    }

    /// Does a member's piece before the work at `position`, and gives its result.
    fn emit(
        &mut self,
        position: usize,
        (at, operand, inner): Member,
        tile: &Tile,
        parts: &mut FxHashMap<(ValueId, Cut), ValueRef>,
        carried: Option<ValueRef>,
    ) -> (Cut, ValueRef) {
        let work = self.program.works[at].clone();
        let piece = Piece::of(&work, operand, inner, tile).expect("all tiles are cut alike");
        let mut inputs = SmallVec::<[ValueRef; 4]>::new();
        for (input, &(cut, shape)) in work.inputs.iter().zip(&piece.operands) {
            let part = match cut {
                Cut::Rows(inner) => *parts.entry((input.value, cut)).or_insert_with(|| {
                    let window = rows_of(input, inner, tile);
                    let meta = seen_as(*input, window.shape).meta;
                    (self.edits).compute(self.program, position, slice(window), &[*input], meta)
                }),
                Cut::Carried => carried.unwrap_or(*input),
                Cut::Whole | Cut::Summed => *input,
            };
            inputs.push(seen_as(part, shape));
        }
        let (cut, shape) = piece.operands[inputs.len()];
        let part = self.program.temporary(seen_as(work.outputs[0], shape).meta);
        let model = Work {
            phase: self.program.works[position].phase,
            ..work
        };
        self.edits
            .insert(position, like(&model, piece.primitive, &inputs, part));
        parts.insert((model.outputs[0].value, cut), part);
        (cut, part)
    }
}
