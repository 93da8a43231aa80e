//! Taking a weight's gradient over many time steps as one product.
//!
//! `Σ aₜᵀ · bₜ` is the product of the stacked `aₜ` and the stacked `bₜ`. Step by step, each short
//! product would read and write the whole gradient.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    aliases,
    edits::{ADD, CAST, Edits, product, set_product},
};
use crate::{
    compile::Program,
    graph::{Phase, Primitive, ValueRef, Work},
    kernel::{Matmul, Reduction, Window},
    shape::Meta,
    sorting::Sorting,
};

/// Fewer products than this stay apart.
const FEWEST: usize = 3;
/// The two stacks hold at most this many times the gradient's bytes, within the bounds below. A
/// longer recurrence takes several products.
const GROWTH: usize = 8;
const MIN_ROOM: usize = 1 << 20;
const MAX_ROOM: usize = 128 << 20;

/// Values one below the other, as rows of one width.
struct Stack {
    parts: Vec<u32>,
    value: ValueRef,
    /// It is complete before the work at this position.
    ready: usize,
}

struct Joiner {
    producers: Vec<Option<usize>>,
    /// For each slot, the last sum that it is a term of, by way of sums that nothing else reads.
    totals: Vec<u32>,
    stacks: Vec<Stack>,
    /// The slots of terms that another now includes.
    gone: Vec<bool>,
    edits: Edits,
}

/// The product, if it has the form of a weight's gradient over a few rows.
fn short_gradient(work: &Work) -> Option<Matmul> {
    let spec = product(work).filter(|_| work.phase == Phase::Backward)?;
    let stacks = spec.batch == 1 && spec.a.transposed && !spec.b.transposed && spec.flops() > 0;
    (stacks && work.inputs.len() == 2 && GROWTH * factor_bytes(work) <= room(work)).then_some(spec)
}

fn factor_bytes(work: &Work) -> usize {
    work.inputs.iter().map(|input| input.meta.bytes()).sum()
}

fn room(work: &Work) -> usize {
    (GROWTH * work.outputs[0].meta.bytes()).clamp(MIN_ROOM, MAX_ROOM)
}

fn totals(program: &Program) -> Vec<u32> {
    let (uses, mut totals) = (
        program.uses(),
        Vec::from_iter(0..program.slots.len() as u32),
    );
    for sum in program
        .works
        .iter()
        .rev()
        .filter(|work| work.primitive == ADD)
    {
        let result = sum.outputs[0];
        if sum.inputs.iter().all(|term| term.meta == result.meta) {
            for term in sum
                .inputs
                .iter()
                .filter(|term| uses[term.value as usize] == 1)
            {
                totals[term.value as usize] = totals[result.value as usize];
            }
        }
    }
    totals
}

/// The positions of each set of products that is to become one, in the order of their last.
fn runs(program: &Program, totals: &[u32]) -> Vec<Vec<usize>> {
    let (mut open, mut runs) = (FxHashMap::<_, (usize, Vec<usize>)>::default(), Vec::new());
    for (position, work) in program.works.iter().enumerate() {
        let Some(spec) = short_gradient(work) else {
            continue;
        };
        let total = totals[work.outputs[0].value as usize];
        let kind = (total, spec.m, spec.rounding, work.inputs[0].meta.dtype);
        let (bytes, run) = open.entry(kind).or_default();
        if *bytes + factor_bytes(work) > room(work) {
            runs.push(std::mem::take(run));
            *bytes = 0;
        }
        *bytes += factor_bytes(work);
        run.push(position);
    }
    runs.extend(open.into_values().map(|(_, run)| run));
    runs.retain(|run| run.len() >= FEWEST);
    runs.order_by(|run| run.last().copied());
    runs
}

pub(super) fn join_time_steps(program: &mut Program) {
    let totals = totals(program);
    let runs = runs(program, &totals);
    if runs.is_empty() {
        return;
    }
    let mut joiner = Joiner {
        producers: program.producers(),
        totals,
        stacks: Vec::new(),
        gone: vec![false; program.slots.len()],
        edits: Edits::default(),
    };
    runs.iter()
        .for_each(|run| joiner.join_products(program, run));
    joiner.join_biases(program);
    joiner.shorten_sums(program);
    joiner.edits.apply(program);
    aliases::forward(program);
}

impl Joiner {
    fn join_products(&mut self, program: &mut Program, run: &[usize]) {
        let last = run[run.len() - 1];
        let Matmul { m, n, rounding, .. } =
            product(&program.works[last]).expect("a run has products");
        let stacks = [(0, m), (1, n)].map(|(side, width)| self.stack(program, run, side, width));
        let joined = Matmul::dense([1, m, n, stacks[0].meta.shape[0]], [true, false]);
        set_product(&mut program.works[last], Matmul { rounding, ..joined });
        program.works[last].inputs = stacks.into();
        self.drop_terms(program, &run[..run.len() - 1]);
    }

    /// The factors on one side. A cell's two weights share those of its gates' gradient.
    fn stack(
        &mut self,
        program: &mut Program,
        run: &[usize],
        side: usize,
        width: usize,
    ) -> ValueRef {
        let factors = Vec::from_iter(run.iter().map(|at| program.works[*at].inputs[side]));
        let parts = Vec::from_iter(factors.iter().map(|factor| factor.value));
        let is_same = |stack: &&Stack| stack.parts == parts && stack.value.meta.shape[1] == width;
        if let Some(stack) = self.stacks.iter().find(is_same) {
            return stack.value;
        }
        let (mut pastes, mut rows) = (Vec::new(), 0);
        for (factor, reader) in factors.iter().zip(run) {
            // A gradient goes in as soon as it is made, so that the stack is ready for the bias too.
            let producer = self.producers[factor.value as usize];
            let made = producer.filter(|at| program.works[*at].phase == Phase::Backward);
            pastes.push((made.map_or(*reader, |at| at + 1), rows, *factor));
            rows += factor.meta.shape.numel() / width;
        }
        pastes.order_by(|(position, ..)| *position);
        let meta = Meta::new(&[rows, width], factors[0].meta.dtype);
        let (mut value, mut ready) = (self.edits.zeros(program, pastes[0].0, meta), 0);
        for (position, row, factor) in pastes {
            let window = Window::with_strides(
                meta.shape.with(0, factor.meta.shape.numel() / width),
                row * width,
                meta.shape.strides(),
            );
            (value, ready) = (
                self.edits.paste(program, position, [value, factor], window),
                position,
            );
        }
        self.stacks.push(Stack {
            parts,
            value,
            ready,
        });
        value
    }

    /// Where one total has the column sums of every part of a stack, it takes those of the stack.
    fn join_biases(&mut self, program: &mut Program) {
        // By the value and its width: each sum's total and position.
        let mut sums = FxHashMap::<_, Vec<(u32, usize)>>::default();
        for (position, work) in program.works.iter().enumerate() {
            if let Primitive::Reduce(Reduction::Sum, dims) = work.primitive
                // Over the leading dimensions.
                && dims.count_ones() == dims.trailing_ones()
            {
                let inner = work.outputs[0].meta.shape.numel();
                let total = self.totals[work.outputs[0].value as usize];
                sums.entry((work.inputs[0].value, inner))
                    .or_default()
                    .push((total, position));
            }
        }
        let mut taken = FxHashSet::default();
        for stack in std::mem::take(&mut self.stacks) {
            let (shape, parts) = (stack.value.meta.shape, &stack.parts);
            let sums_of = |part: &u32| sums.get(&(*part, shape[1])).into_iter().flatten();
            for (total, _) in sums_of(&parts[0]) {
                let free = |(own, at): &&(u32, usize)| own == total && !taken.contains(at);
                let mut run = Vec::from_iter(
                    parts
                        .iter()
                        .filter_map(|part| Some(sums_of(part).find(free)?.1)),
                );
                run.order();
                run.dedup();
                if run.len() == parts.len()
                    && let Some((&last, others)) = run.split_last()
                    && stack.ready <= last
                {
                    program.works[last].primitive = Primitive::Reduce(Reduction::Sum, 1);
                    program.works[last].inputs[0] = stack.value;
                    self.drop_terms(program, others);
                    taken.extend(run);
                }
            }
        }
    }

    fn drop_terms(&mut self, program: &Program, positions: &[usize]) {
        for &position in positions {
            self.gone[program.works[position].outputs[0].value as usize] = true;
            self.edits.remove(position);
        }
    }

    fn shorten_sums(&mut self, program: &mut Program) {
        for position in 0..program.works.len() {
            let work = &mut program.works[position];
            if work.primitive == ADD {
                work.inputs.retain(|term| !self.gone[term.value as usize]);
                match work.inputs.len() {
                    0 => self.drop_terms(program, &[position]),
                    1 => work.primitive = CAST,
                    _ => {}
                }
            }
        }
    }
}
