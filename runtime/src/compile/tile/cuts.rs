//! Choosing the values that are split into tiles, and how each work on them is cut.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::{
    kernels::piece,
    piece::{Cut, Tile},
};
use crate::{
    compile::{Fate, Program},
    graph::{ValueRef, Work},
    shape::Shape,
    sorting::Sorting,
};

const MAX_TILES: usize = 64;

/// Tiling stops once it has added so many works, and this multiple of those that there were.
const MAX_ADDED_WORKS: (usize, usize) = (8192, 2);

/// `len` rows, so many at a time.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tiling {
    pub len: usize,
    pub each: usize,
}

/// How a work is cut.
#[derive(Clone)]
pub(super) struct Member {
    pub tiling: Tiling,
    /// An operand that is cut into rows, and the elements in each.
    pub lead: (usize, usize),
    /// For its inputs and then its outputs.
    pub cuts: SmallVec<[Cut; 4]>,
}

impl Member {
    pub fn of(work: &Work, tiling: Tiling, lead: (usize, usize)) -> Option<Member> {
        let mut tiles = Tile::all(tiling.len, tiling.each);
        let first = piece(work, lead.0, lead.1, &tiles.next()?)?;
        let cuts = first.operands.iter().map(|(cut, _)| *cut).collect();
        Some(Member { tiling, lead, cuts })
    }
}

pub(super) struct Cuts {
    /// By position.
    pub members: Vec<Option<Member>>,
    /// By slot.
    pub is_split: Vec<bool>,
}

struct Chooser<'p> {
    program: &'p Program,
    may_drop: &'p [bool],
    /// By slot: the position of each work that names it, and which operand it is there. Its maker is first.
    mentions: Vec<SmallVec<[(usize, usize); 3]>>,
    cuts: Cuts,
    added: usize,
}

impl Cuts {
    /// The largest values come first, and take along those beside them of like size.
    pub fn choose(program: &Program, most_bytes: usize, may_drop: &[bool]) -> Cuts {
        let mut chooser = Chooser {
            program,
            may_drop,
            mentions: vec![SmallVec::new(); program.slots.len()],
            cuts: Cuts {
                members: vec![None; program.works.len()],
                is_split: vec![false; program.slots.len()],
            },
            added: 0,
        };
        let mut seeds = Vec::<&ValueRef>::new();
        for (position, work) in program.works.iter().enumerate() {
            for (operand, value) in work.inputs.iter().chain(&work.outputs).enumerate() {
                chooser.mentions[value.value as usize].push((position, operand));
            }
            seeds.extend(
                work.outputs
                    .iter()
                    .filter(|output| output.meta.bytes() > most_bytes),
            );
        }
        seeds.order_by(|seed| Reverse(seed.meta.bytes()));
        for seed in seeds {
            if chooser.added < MAX_ADDED_WORKS.0 + MAX_ADDED_WORKS.1 * program.works.len() {
                let tiles = seed.meta.bytes().div_ceil(most_bytes).min(MAX_TILES);
                chooser.grow(seed.value as usize, seed.meta.shape, tiles);
            }
        }
        chooser.cuts
    }
}

/// Each way to see a shape as rows, as their number and the elements in each. Many rows come first.
fn row_choices(shape: Shape) -> impl Iterator<Item = (usize, usize)> {
    let inner = move |dim: usize| shape[dim..].iter().product::<usize>();
    let leading = (1..shape.len())
        .rev()
        .map(move |dim| (shape.numel() / inner(dim), inner(dim)));
    leading.chain(
        (1..shape.len().max(1) - 1)
            .rev()
            .map(move |dim| (shape[dim], inner(dim + 1))),
    )
}

impl Chooser<'_> {
    fn grow(&mut self, seed: usize, shape: Shape, tiles: usize) {
        let taken = self.mentions[seed].iter().find_map(|&(position, operand)| {
            let member = self.cuts.members[position].as_ref()?;
            let Cut::Rows(inner) = member.cuts[operand] else {
                return None;
            };
            Some((member.tiling, inner))
        });
        let fresh = row_choices(shape).map(|(len, inner)| {
            // Products are fastest, and stay aligned, at these multiples.
            let each = len.div_ceil(tiles);
            let unit = [128, 8]
                .into_iter()
                .find(|unit| each >= 2 * unit)
                .unwrap_or(1);
            (
                Tiling {
                    len,
                    each: each.next_multiple_of(unit),
                },
                inner,
            )
        });
        let mut ways = taken
            .into_iter()
            .chain(fresh)
            .filter(|(own, _)| own.each < own.len);
        let mut waiting = Vec::new();
        let Some((tiling, _)) =
            ways.find(|&(tiling, inner)| self.split(seed, tiling, inner, &mut waiting))
        else {
            return;
        };
        while let Some((slot, inner)) = waiting.pop() {
            if self.program.slots[slot].bytes > self.program.slots[seed].bytes / 4 {
                self.split(slot, tiling, inner, &mut waiting);
            }
        }
    }

    /// If all the work on a value can go by such rows. That work's other rows are added to `beside`.
    fn split(
        &mut self,
        slot: usize,
        tiling: Tiling,
        inner: usize,
        beside: &mut Vec<(usize, usize)>,
    ) -> bool {
        let (works, mentions) = (&self.program.works, &self.mentions[slot]);
        let is_made = mentions[0].1 >= works[mentions[0].0].inputs.len();
        let is_wanted = self.program.slots[slot].fate != Fate::Temporary && !self.may_drop[slot];
        if !is_made || is_wanted || self.cuts.is_split[slot] {
            return false;
        }
        let member = |&(position, operand): &(usize, usize)| {
            let work = &works[position];
            let member = (self.cuts.members[position].clone())
                .or_else(|| Member::of(work, tiling, (operand, inner)))?;
            let mut own = work.inputs.iter().chain(&work.outputs).zip(&member.cuts);
            let agrees =
                own.all(|(value, cut)| value.value as usize != slot || *cut == Cut::Rows(inner));
            (agrees && member.tiling == tiling).then_some((position, member))
        };
        let Some(members) = mentions.iter().map(member).collect::<Option<Vec<_>>>() else {
            return false;
        };
        self.cuts.is_split[slot] = true;
        for (position, member) in members {
            let operands = works[position]
                .inputs
                .iter()
                .chain(&works[position].outputs);
            for (value, cut) in operands.zip(&member.cuts) {
                if let Cut::Rows(inner) = cut {
                    beside.push((value.value as usize, *inner));
                }
            }
            if self.cuts.members[position].replace(member).is_none() {
                self.added += tiling.len.div_ceil(tiling.each);
            }
        }
        true
    }
}
