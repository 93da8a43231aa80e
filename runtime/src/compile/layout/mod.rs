//! Keeping images channels last from one convolution to the next.
//!
//! Each convolution is recorded between two permutations. The one after it is put off: work that
//! reads the permuted value is done on its source instead, and the result is permuted in turn. The
//! permutation before the next convolution then cancels it, and none between is read.

mod cut;

use std::sync::Arc;

use smallvec::SmallVec;

use self::cut::{Cut, Layout};
use super::{Fate, Program, Source, strided::Strided};
use crate::{
    graph::{Primitive, ValueId, ValueRef, Work},
    kernel::{Blend, Kernel, Resample, Window},
    shape::{Meta, Shape},
};

/// Where else a value's elements are.
#[derive(Clone, Copy)]
struct Twin {
    value: ValueId,
    layout: Layout,
}

struct Mover<'p> {
    recorded: &'p Program,
    producers: Vec<Option<usize>>,
    moved: Program,
    /// By recorded slot.
    twins: Vec<Option<Twin>>,
    /// By recorded slot: it is a fill, perhaps with pastes, and so has no layout to keep.
    is_fresh: Vec<bool>,
    queued: Vec<Work>,
}

/// The new program, and work that is to stay queued: each saved value is kept as its twin, and made
/// from that if anything needs it. `None` if the program has no images.
pub(super) fn keep_channels_last(program: &Program) -> Option<(Program, Vec<Work>)> {
    let is_of_image =
        |work: &Work| matches!(&work.primitive, Primitive::Slice(own) if own.is_of_image);
    program.works.iter().find(|work| is_of_image(work))?;
    let mut mover = Mover {
        recorded: program,
        producers: program.producers(),
        moved: Program {
            slots: program.slots.clone(),
            works: Vec::with_capacity(2 * program.works.len()),
        },
        twins: vec![None; program.slots.len()],
        is_fresh: vec![false; program.slots.len()],
        queued: Vec::new(),
    };
    program.works.iter().for_each(|work| mover.visit(work));
    mover.moved.prune();
    Some((mover.moved, mover.queued))
}

fn is_fill(work: &Work) -> bool {
    let is_number = |input: &ValueRef| input.meta.shape.numel() == 1;
    matches!(work.primitive, Primitive::Scalar(_)) && work.inputs.iter().all(is_number)
}

fn seen_as(value: ValueId, shape: Shape, like: &ValueRef) -> ValueRef {
    let meta = Meta { shape, ..like.meta };
    ValueRef { value, meta }
}

impl Mover<'_> {
    fn visit(&mut self, work: &Work) {
        let mut work = work.clone();
        for input in &mut work.inputs {
            let twin = self.twins[input.value as usize];
            let same = twin.filter(|twin| twin.layout == Layout::PLAIN);
            input.value = same.map_or(input.value, |twin| twin.value);
        }
        let is_empty = |operand: &ValueRef| operand.meta.bytes() == 0;
        let done = match &work.primitive {
            _ if work.inputs.iter().chain(&work.outputs).any(is_empty) => None,
            Primitive::Scalar(_) => self.elementwise(&work),
            Primitive::Reduce(..) => self.reduce(&work),
            Primitive::Slice(window) => self.slice(&work, window),
            Primitive::Paste { window, add } => self.paste(&work, window, *add),
            Primitive::Kernel(Kernel::Resample(spec)) => self.resample(&work, spec),
            _ => None,
        };
        if done.is_none() {
            let is_pasted = matches!(work.primitive, Primitive::Paste { .. });
            self.is_fresh[work.outputs[0].value as usize] =
                is_fill(&work) || is_pasted && self.is_fresh(&work.inputs[0]);
            self.moved.works.push(work);
        }
    }

    fn is_fresh(&self, operand: &ValueRef) -> bool {
        self.is_fresh.get(operand.value as usize) == Some(&true)
    }

    fn twin(&self, operand: &ValueRef) -> Option<Twin> {
        *self.twins.get(operand.value as usize)?
    }

    fn add(&mut self, model: &Work, primitive: Primitive, inputs: &[ValueRef], output: ValueRef) {
        self.moved
            .works
            .push(super::edits::like(model, primitive, inputs, output));
    }

    /// An input of `reader`, as it would be stored in that shape and layout.
    fn arranged(
        &mut self,
        reader: &Work,
        input: &ValueRef,
        (shape, layout): (Shape, Layout),
    ) -> ValueRef {
        match self.twin(input) {
            _ if layout == Layout::PLAIN => return seen_as(input.value, shape, input),
            Some(twin) if twin.layout == layout => return seen_as(twin.value, shape, input),
            _ => {}
        }
        let result = self.moved.temporary(Meta {
            shape,
            ..input.meta
        });
        let producer = self.producers.get(input.value as usize).copied().flatten();
        match producer
            .map(|at| &self.recorded.works[at])
            .filter(|work| is_fill(work))
        {
            Some(fill) => {
                let number = |own: &ValueRef| seen_as(own.value, Shape::SCALAR, own);
                let numbers = SmallVec::<[_; 3]>::from_iter(fill.inputs.iter().map(number));
                self.add(reader, fill.primitive.clone(), &numbers, result)
            }
            None => {
                let [outer, channels, plane] = layout.sizes(shape.numel());
                let strides = [channels * plane, 1, plane].map(|stride| stride as isize);
                let window = Window::new(0, [outer, plane, channels].into_iter().zip(strides));
                let copy = seen_as(result.value, window.shape, input);
                self.add(reader, Primitive::Slice(window.into()), &[*input], copy);
            }
        }
        result
    }

    /// Does `work` in other terms. Each output is stored in that shape and layout.
    fn replace(
        &mut self,
        work: &Work,
        primitive: Primitive,
        inputs: &[ValueRef],
        (shape, layout): (Shape, Layout),
    ) {
        let stored = |output: &ValueRef| match layout == Layout::PLAIN {
            true => seen_as(output.value, shape, output),
            false => self.moved.temporary(Meta {
                shape,
                ..output.meta
            }),
        };
        let outputs = SmallVec::<[_; 1]>::from_iter(work.outputs.iter().map(stored));
        self.moved.works.push(Work {
            primitive,
            inputs: inputs.into(),
            outputs: outputs.clone(),
            ..*work
        });
        if layout != Layout::PLAIN {
            for (output, source) in work.outputs.iter().zip(outputs) {
                self.pair(work, output, source, layout);
            }
        }
    }

    /// Has an output of `work` made from its twin.
    fn pair(&mut self, work: &Work, output: &ValueRef, source: ValueRef, layout: Layout) {
        let (slot, value) = (output.value as usize, source.value);
        self.twins[slot] = Some(Twin { value, layout });
        let window = Window::channels_first(layout.sizes(output.meta.shape.numel()));
        let copy = seen_as(output.value, window.shape, output);
        self.add(work, Primitive::Slice(window.into()), &[source], copy);
        let slots = &mut self.moved.slots;
        if slots[slot].fate == Fate::Saved {
            slots[slot].fate = Fate::Temporary;
            slots[value as usize].fate = slots[value as usize].fate.max(Fate::Saved);
            self.queued.extend(self.moved.works.last().cloned());
        }
    }

    fn elementwise(&mut self, work: &Work) -> Option<()> {
        let weight = |input: &&ValueRef| (input.meta.shape.numel(), self.twin(input).is_some());
        let leader = work.inputs.iter().max_by_key(weight)?;
        let (whole, layout) = (&work.outputs[0].meta.shape, self.twin(leader)?.layout);
        let cut = Cut::new(whole, &leader.meta.shape, layout)?;
        let arranged = |input: &ValueRef| {
            let has = |depth| input.meta.shape.size_from_end(depth) > 1;
            match input.meta.shape.numel() {
                1 => seen_as(input.value, Shape::SCALAR, input),
                _ => self.arranged(work, input, cut.of(has)),
            }
        };
        let inputs = SmallVec::<[_; 3]>::from_iter(work.inputs.iter().map(arranged));
        self.replace(work, work.primitive.clone(), &inputs, cut.of(|_| true));
        Some(())
    }

    fn reduce(&mut self, work: &Work) -> Option<()> {
        let (&Primitive::Reduce(reduction, dims), x) = (&work.primitive, &work.inputs[0]) else {
            unreachable!("the work is a reduction")
        };
        let (shape, twin) = (&x.meta.shape, self.twin(x)?);
        let cut = Cut::new(shape, shape, twin.layout)?;
        let is_reduced = |depth: usize| dims >> (shape.len() - 1 - depth) & 1 == 1;
        let reduced = cut
            .0
            .iter()
            .enumerate()
            .filter(|(_, part)| is_reduced(part.depth));
        let primitive = Primitive::Reduce(reduction, reduced.map(|(dim, _)| 1 << dim).sum());
        let x = seen_as(twin.value, cut.of(|_| true).0, x);
        self.replace(work, primitive, &[x], cut.of(|depth| !is_reduced(depth)));
        Some(())
    }

    fn slice(&mut self, work: &Work, window: &Window) -> Option<()> {
        let (x, output) = (&work.inputs[0], &work.outputs[0]);
        let (numel, picked) = (x.meta.shape.numel(), Strided::of(window));
        let (value, (layout, positions)) = match self.twin(x) {
            Some(Twin { value, layout }) => (
                value,
                layout.follow(&layout.positions(numel).pick(&picked)?),
            ),
            None => {
                // A copy of state lets an update overwrite that state before the copy's readers have run.
                let is_ours = matches!(self.moved.slot(x).source, Source::Computed | Source::Arena);
                let channels = picked.dims().last()?.1.unsigned_abs();
                let (layout, positions) = Layout { channels, plane: 1 }.follow(&picked);
                (is_ours && positions == Strided::dense(numel)).then_some(())?;
                (x.value, (layout, positions))
            }
        };
        let source = seen_as(value, Shape::new(&[numel]), x);
        if positions == Strided::dense(numel) {
            self.pair(work, output, source, layout);
        } else {
            let window = positions.window()?;
            let stored = (window.shape, layout);
            self.replace(work, Primitive::Slice(window.into()), &[source], stored);
        }
        Some(())
    }

    fn paste(&mut self, work: &Work, window: &Window, add: bool) -> Option<()> {
        let (base, part, shape) = (&work.inputs[0], &work.inputs[1], work.outputs[0].meta.shape);
        let like_its_part = || {
            let wanted = self.twin(part).filter(|_| self.is_fresh(base))?.layout;
            let along = |shape: &Shape, dim| Layout::new(shape[dim], shape.around(dim).2);
            let dim = (0..window.shape.len()).find(|dim| along(&window.shape, *dim) == wanted)?;
            (shape.len() == window.shape.len()).then(|| along(&shape, dim))
        };
        let layout = self
            .twin(base)
            .map(|twin| twin.layout)
            .or_else(like_its_part)?;
        let (own, positions) =
            layout.follow(&layout.positions(shape.numel()).pick(&Strided::of(window))?);
        let window = Arc::new(positions.window()?);
        let [outer, channels, plane] = layout.sizes(shape.numel());
        let whole = (Shape::new(&[outer, plane, channels]), layout);
        let inputs = [(base, whole), (part, (window.shape, own))];
        let inputs = inputs.map(|(input, stored)| self.arranged(work, input, stored));
        self.replace(work, Primitive::Paste { window, add }, &inputs, whole);
        Some(())
    }

    fn resample(&mut self, work: &Work, spec: &Resample) -> Option<()> {
        let [from, to] = spec.planes();
        let choices = match spec.blend {
            Blend::Weighted | Blend::Largest => None,
            Blend::Chosen => Some((2, to)),
            Blend::Choosers => Some((2, from)),
        };
        let images = || [(0, from)].into_iter().chain(choices);
        let channels = images().find_map(|(input, plane)| {
            let layout = self.twin(&work.inputs[input])?.layout;
            (layout.plane == plane && spec.inner == 1).then_some(layout.channels)
        })?;
        let (outer, inner) = (spec.outer / channels, channels);
        let stored = |plane| {
            (
                Shape::new(&[outer, plane, inner]),
                Layout::new(inner, plane),
            )
        };
        let mut inputs = work.inputs.clone();
        for (input, plane) in images() {
            inputs[input] = self.arranged(work, &work.inputs[input], stored(plane));
        }
        let kernel = Kernel::Resample(
            Resample {
                outer,
                inner,
                ..*spec
            }
            .into(),
        );
        self.replace(work, kernel.into(), &inputs, stored(to));
        Some(())
    }
}
