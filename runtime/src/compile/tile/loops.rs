//! Gathering the work on split values into loops, so that a tile is used up before the next is made.
//!
//! Other work goes before a loop if it reads nothing from it. If it does, it joins the loop when it
//! can go by rows and the loop needs it, and otherwise comes after.

use super::{
    cuts::{Cuts, Member, Tiling},
    piece::Cut,
};
use crate::{
    compile::Program,
    graph::{ValueRef, Work},
    sorting::Sorting,
};

/// A loop ends after so many works on no split value, so that none moves far.
const MAX_GAP: usize = 64;

/// The positions of a loop's works, or of one work that is not cut.
pub(super) type Stretch = Vec<usize>;

#[derive(Clone, Copy, PartialEq)]
enum Made {
    Before,
    /// By rows of so many elements.
    Inside(usize),
    After,
}

struct Open {
    tiling: Tiling,
    /// Each with whether it is on a split value.
    members: Vec<(usize, bool)>,
    after: Vec<usize>,
    last: usize,
}

struct Gatherer<'p> {
    works: &'p [Work],
    cuts: &'p mut Cuts,
    /// By slot, for the open loop.
    made: Vec<Made>,
    is_needed: Vec<bool>,
    open: Option<Open>,
    order: Vec<Stretch>,
}

pub(super) fn order(program: &Program, cuts: &mut Cuts) -> Vec<Stretch> {
    let mut gatherer = Gatherer {
        works: &program.works,
        cuts,
        made: vec![Made::Before; program.slots.len()],
        is_needed: vec![false; program.slots.len()],
        open: None,
        order: Vec::new(),
    };
    (0..program.works.len()).for_each(|position| gatherer.visit(position));
    gatherer.close();
    gatherer.order
}

impl Gatherer<'_> {
    /// Whether the open loop has each of a work's inputs in time, as the work wants it.
    fn can_join(&self, work: &Work, member: &Member) -> bool {
        let has = |(input, cut): (&ValueRef, &Cut)| match self.made[input.value as usize] {
            Made::Before => true,
            Made::Inside(inner) => *cut == Cut::Rows(inner),
            Made::After => false,
        };
        self.open
            .as_ref()
            .is_some_and(|open| open.tiling == member.tiling)
            && work.inputs.iter().zip(&member.cuts).all(has)
    }

    fn visit(&mut self, position: usize) {
        let work = &self.works[position];
        let is_over = |open: &Open| work.is_barrier() || position > open.last + MAX_GAP;
        if self.open.as_ref().is_some_and(is_over) {
            self.close();
        }
        if let Some(member) = self.cuts.members[position].clone() {
            if !self.can_join(work, &member) {
                self.close();
            }
            return self.join(position, member, true);
        }
        let mut made = work
            .inputs
            .iter()
            .map(|input| self.made[input.value as usize])
            .enumerate();
        let Some((open, (operand, made))) = self
            .open
            .as_ref()
            .zip(made.find(|(_, made)| *made != Made::Before))
        else {
            return self.order.push(vec![position]);
        };
        if let Made::Inside(inner) = made
            && let Some(member) = Member::of(work, open.tiling, (operand, inner))
            && self.can_join(work, &member)
        {
            return self.join(position, member, false);
        }
        (work.outputs.iter()).for_each(|output| self.made[output.value as usize] = Made::After);
        self.open
            .iter_mut()
            .for_each(|open| open.after.push(position));
    }

    fn join(&mut self, position: usize, member: Member, is_on_split: bool) {
        let work = &self.works[position];
        for (output, cut) in work.outputs.iter().zip(&member.cuts[work.inputs.len()..]) {
            self.made[output.value as usize] = match cut {
                Cut::Rows(inner) => Made::Inside(*inner),
                _ => Made::After,
            };
        }
        let open = self.open.get_or_insert_with(|| Open {
            tiling: member.tiling,
            members: Vec::new(),
            after: Vec::new(),
            last: position,
        });
        open.members.push((position, is_on_split));
        if is_on_split {
            open.last = position;
        }
        self.cuts.members[position] = Some(member);
    }

    fn close(&mut self) {
        let Some(Open {
            members, mut after, ..
        }) = self.open.take()
        else {
            return;
        };
        let mut body = Vec::new();
        for (position, is_on_split) in members.into_iter().rev() {
            let work = &self.works[position];
            if is_on_split
                || (work.outputs.iter()).any(|output| self.is_needed[output.value as usize])
            {
                (work.inputs.iter()).for_each(|input| self.is_needed[input.value as usize] = true);
                body.push(position);
            } else {
                self.cuts.members[position] = None;
                after.push(position);
            }
        }
        body.reverse();
        after.order();
        for output in body
            .iter()
            .chain(&after)
            .flat_map(|position| &self.works[*position].outputs)
        {
            self.made[output.value as usize] = Made::Before;
        }
        self.order.push(body);
        self.order
            .extend(after.into_iter().map(|position| vec![position]));
    }
}
