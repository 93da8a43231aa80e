//! Choosing, for each value, between storing it and computing it wherever it is read.

use super::pastes::{self, Link};
use crate::{
    compile::program::{Fate, Program, Source},
    dtype::DType,
    graph::{Primitive, ValueRef, Work},
    kernel::Scalar,
};

/// Inputs wait for a reader across this many other kernels, even if they are larger than the value.
pub(super) const MAX_WAIT: usize = 2;

/// The most that a value may cost, in additions an element, to be computed a few times over, and to
/// be computed for each element that it is broadcast to.
const MAX_REPEATED: usize = 16;
const MAX_BROADCAST: usize = 2;
const FEW_TIMES: f32 = 4.0;

/// A reader computes every part of a chain of pastes at every element, so the chain must be slight.
const MAX_PARTS: usize = 4;
const MAX_PARTS_COST: usize = 24;

pub(super) struct Choices<'p> {
    pub program: &'p Program,
    pub producers: Vec<Option<usize>>,
    /// By position.
    pub links: Vec<Link>,
    /// By position: a stored paste writes all of its result, not just its window of the base.
    pub rewrites_all: Vec<bool>,
    /// By slot: its readers compute it.
    pub inlined: Vec<bool>,
    /// Work from here on is too late to cancel changes.
    pub last_check: usize,
}

/// What computing all of a value takes, starting from those that are likely to be stored.
#[derive(Clone, Copy, Default)]
struct Expense {
    /// For each element.
    cost: usize,
    bytes_read: usize,
}

/// What a value's readers ask of it.
#[derive(Clone, Copy, Default)]
struct Demand {
    is_stored: bool,
    /// The position of the last kernel that would compute it.
    reach: usize,
    /// That of the kernel which asked most recently, and how often it would compute each element
    /// for its elementwise readers, which share the result.
    kernel: usize,
    shared: f32,
    /// How often each element would be computed besides.
    apart: f32,
}

impl Demand {
    fn times(&self) -> f32 {
        self.shared + self.apart
    }

    fn add(&mut self, reader: &Demand, times: f32, is_shared: bool) {
        if self.kernel != reader.kernel {
            (self.kernel, self.apart, self.shared) = (reader.kernel, self.times(), 0.0);
        }
        self.reach = self.reach.max(reader.reach);
        match is_shared {
            true => self.shared = self.shared.max(times),
            false => self.apart += times,
        }
    }
}

pub(super) fn can_be_inlined(primitive: &Primitive) -> bool {
    primitive.is_elementwise()
        || matches!(
            primitive,
            Primitive::Slice(_) | Primitive::Gather(_) | Primitive::Paste { .. }
        )
}

fn ratio(of: &ValueRef, to: &ValueRef) -> f32 {
    of.meta.shape.numel() as f32 / to.meta.shape.numel().max(1) as f32
}

/// If anything is stored, it had better be the input.
fn widens(work: &Work) -> bool {
    let is_wider =
        |x: &ValueRef, y: &ValueRef| ratio(y, x) == 1.0 && y.meta.bytes() > x.meta.bytes();
    work.primitive == Primitive::Scalar(Scalar::Cast) && is_wider(&work.inputs[0], &work.outputs[0])
}

/// Whether it reads its input through a window or indices.
fn is_viewed(work: &Work, input: usize) -> bool {
    input == 0 && matches!(work.primitive, Primitive::Slice(_) | Primitive::Gather(_))
}

fn expenses(program: &Program, uses: &[usize]) -> Vec<Option<Expense>> {
    let mut expenses = vec![None::<Expense>; program.slots.len()];
    for work in (program.works.iter()).filter(|work| can_be_inlined(&work.primitive)) {
        let result = &work.outputs[0];
        let slowness = if result.meta.dtype == DType::F64 {
            4
        } else {
            1
        };
        let mut total = Expense {
            cost: work.primitive.cost() * slowness,
            bytes_read: 0,
        };
        for (i, input) in work.inputs.iter().enumerate() {
            let is_number = input.meta.shape.numel() == 1;
            let loaded = Expense {
                cost: 0,
                bytes_read: if is_number { 0 } else { input.meta.bytes() },
            };
            let is_sure =
                |own: &Expense| !is_number && (uses[input.value as usize] == 1 || own.cost == 0);
            let own = expenses[input.value as usize]
                .filter(is_sure)
                .unwrap_or(loaded);
            total.cost += own.cost;
            total.bytes_read = total.bytes_read.saturating_add(match is_viewed(work, i) {
                true => (own.bytes_read as f32 * ratio(result, input).min(1.0)) as usize,
                false => own.bytes_read,
            });
        }
        expenses[result.value as usize] = Some(total);
    }
    expenses
}

struct Chooser<'p> {
    choices: Choices<'p>,
    expenses: Vec<Option<Expense>>,
    demands: Vec<Demand>,
    last_use: Vec<usize>,
    /// By slot: the position of the work that writes it in place.
    overwritten: Vec<usize>,
    /// By position.
    kernels_before: Vec<usize>,
}

impl<'p> Choices<'p> {
    pub fn new(program: &'p Program, is_frugal: bool) -> Self {
        let (producers, uses, works) = (program.producers(), program.uses(), &program.works);
        let demand = |fate| Demand {
            is_stored: fate != Fate::Temporary,
            ..Demand::default()
        };
        let count = |kernels: &mut usize, work: &Work| {
            *kernels += usize::from(is_frugal || matches!(work.primitive, Primitive::Kernel(_)));
            Some(*kernels)
        };
        let last_check = works.iter().position(|work| work.effect().comes_last());
        let mut chooser = Chooser {
            expenses: expenses(program, &uses),
            demands: program.slots.iter().map(|slot| demand(slot.fate)).collect(),
            last_use: program.last_uses(),
            overwritten: vec![usize::MAX; program.slots.len()],
            kernels_before: works.iter().scan(0, count).collect(),
            choices: Choices {
                program,
                links: pastes::links(program, &producers, &uses),
                producers,
                rewrites_all: vec![false; works.len()],
                inlined: vec![false; program.slots.len()],
                last_check: last_check.unwrap_or(works.len()),
            },
        };
        (0..works.len())
            .rev()
            .for_each(|position| chooser.visit(position));
        chooser.choices
    }
}

impl Chooser<'_> {
    fn visit(&mut self, position: usize) {
        let work = &self.choices.program.works[position];
        let result = &work.outputs[0];
        let mut demand = self.demands[result.value as usize];
        let is_inlined = !demand.is_stored && self.is_worth_inlining(position, &demand);
        self.choices.inlined[result.value as usize] = is_inlined || self.is_free(result);
        if !is_inlined {
            demand = Demand {
                reach: position,
                kernel: position,
                shared: 1.0,
                ..Demand::default()
            };
        }
        let is_fresh = self.choices.links[position].is_fresh;
        let in_place = match &work.primitive {
            Primitive::Paste { .. } if is_inlined || is_fresh => false,
            Primitive::Paste { .. } => {
                let base = &work.inputs[0];
                let rewrites_all = self.is_free(base) || !self.is_spent_by(position, base);
                self.choices.rewrites_all[position] = rewrites_all;
                !rewrites_all
            }
            Primitive::Put(_) => true,
            _ => false,
        };
        if in_place {
            self.overwritten[work.inputs[0].value as usize] = position;
        }
        if let Primitive::Kernel(_) = work.primitive
            && !work.effect().comes_last()
        {
            for (input, _) in work.in_place() {
                self.overwritten[work.inputs[input].value as usize] = position;
            }
        }
        for (i, input) in work.inputs.iter().enumerate().skip(usize::from(is_fresh)) {
            let asked = &mut self.demands[input.value as usize];
            match (&work.primitive, i) {
                (Primitive::Kernel(_), _) | (Primitive::Assign | Primitive::Restore(_), 0) => {
                    asked.is_stored = true
                }
                (_, 0) if in_place => asked.is_stored = true,
                (primitive, _) if primitive.is_elementwise() => {
                    asked.add(&demand, demand.times() * ratio(result, input), true)
                }
                (Primitive::Slice(_) | Primitive::Gather(_), _) => {
                    asked.add(&demand, demand.times() * ratio(result, input), false)
                }
                _ => asked.add(&demand, demand.times(), false),
            }
        }
    }

    /// Whether it is made from numbers alone, and at once.
    fn is_free(&self, value: &ValueRef) -> bool {
        let producer = self.choices.producers[value.value as usize];
        producer.is_some_and(|position| {
            let work = &self.choices.program.works[position];
            let is_literal = |input| self.choices.program.slot(input).source == Source::Literal;
            work.primitive.is_elementwise()
                && work.primitive.cost() <= 1
                && work.inputs.iter().all(is_literal)
        })
    }

    /// Whether the work at `position` may overwrite `value`.
    fn is_spent_by(&self, position: usize, value: &ValueRef) -> bool {
        let slot = self.choices.program.slot(value);
        !matches!(slot.source, Source::Literal | Source::Heap { .. })
            && slot.fate == Fate::Temporary
            && self.last_use[value.value as usize] == position
    }

    fn is_worth_inlining(&self, position: usize, demand: &Demand) -> bool {
        let program = self.choices.program;
        let work = &program.works[position];
        let result = &work.outputs[0];
        let Some(Expense { cost, bytes_read }) = self.expenses[result.value as usize] else {
            return false;
        };
        let is_gone = |input: &ValueRef| self.overwritten[input.value as usize] <= demand.reach;
        let is_bulky = matches!(work.primitive, Primitive::Paste { .. })
            && (self.choices.links[position].depth > MAX_PARTS || cost > MAX_PARTS_COST);
        if is_bulky || work.inputs.iter().any(is_gone) || self.would_hold_more(position, demand) {
            return false;
        }
        let (times, read, own) = (
            demand.times(),
            bytes_read as f32,
            result.meta.bytes() as f32,
        );
        if times <= 1.001 || matches!(work.primitive, Primitive::Slice(_)) || widens(work) {
            true
        } else if result.meta.shape.numel() == 1 {
            cost <= MAX_REPEATED
        } else if times > FEW_TIMES {
            cost <= MAX_BROADCAST && !work.stretches_briefly()
        } else {
            cost <= MAX_REPEATED && times * read <= read + (1.0 + times) * own
        }
    }

    /// Whether a distant reader would keep inputs alive that are larger than the result.
    fn would_hold_more(&self, position: usize, demand: &Demand) -> bool {
        let program = self.choices.program;
        let (work, reach) = (&program.works[position], demand.reach.max(position));
        let is_near = self.kernels_before[reach] - self.kernels_before[position] <= MAX_WAIT
            && program.works[reach].phase.is_forward() == work.phase.is_forward();
        let is_held = |input: &&ValueRef| {
            let slot = program.slot(input);
            !matches!(slot.source, Source::Literal | Source::Heap { .. })
                && slot.fate == Fate::Temporary
                && self.last_use[input.value as usize] < reach
                && !self.is_free(input)
        };
        let held = work.inputs.iter().filter(is_held);
        let own = work.outputs[0].meta.bytes();
        // The margin is for the statistics of rows, and the like.
        !is_near && held.map(|input| input.meta.bytes()).sum::<usize>() > own + own / 8
    }
}
