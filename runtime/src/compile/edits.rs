//! Reading works, and changes to their list that leave positions valid until all are made.

use std::sync::Arc;

use smallvec::smallvec;

use crate::{
    compile::Program,
    graph::{Primitive, ValueId, ValueRef, Work},
    kernel::{Binary, Kernel, Matmul, Scalar, Window},
    shape::Meta,
    sorting::Sorting,
};

pub(super) const CAST: Primitive = Primitive::Scalar(Scalar::Cast);
pub(super) const ZERO: Primitive = Primitive::Scalar(Scalar::Zero);
pub(super) const ADD: Primitive = Primitive::Scalar(Scalar::Binary(Binary::Add));

/// A value that is made or kept this few works early or late hardly changes the peak.
pub(super) const NEAR: usize = 8;

pub(super) fn product(work: &Work) -> Option<Matmul> {
    match &work.primitive {
        Primitive::Kernel(Kernel::Matmul(product)) => Some(**product),
        _ => None,
    }
}

pub(super) fn set_product(work: &mut Work, product: Matmul) {
    work.primitive = Primitive::Kernel(Kernel::Matmul(Arc::new(product)));
}

/// Work with the phase and site of `model`.
pub(super) fn like(
    model: &Work,
    primitive: Primitive,
    inputs: &[ValueRef],
    output: ValueRef,
) -> Work {
    Work {
        primitive,
        inputs: inputs.into(),
        outputs: smallvec![output],
        ..*model
    }
}

pub(super) fn slice(window: Window) -> Primitive {
    Primitive::Slice(Arc::new(window))
}

#[derive(Default)]
pub(super) struct Edits {
    /// Each goes before the work at its position, and after those that were put there earlier.
    inserted: Vec<(usize, Work)>,
    removed: Vec<usize>,
}

impl Edits {
    pub fn insert(&mut self, position: usize, work: Work) {
        self.inserted.push((position, work));
    }

    /// Has the work that was inserted last give this value, which nothing else then may.
    pub fn rename_newest(&mut self, value: ValueId) {
        let (_, work) = self.inserted.last_mut().expect("some was inserted");
        work.outputs[0].value = value;
    }

    pub fn remove(&mut self, position: usize) {
        self.removed.push(position);
    }

    /// A new value, computed just before the work at `position` and on its behalf.
    pub fn compute(
        &mut self,
        program: &mut Program,
        position: usize,
        primitive: Primitive,
        inputs: &[ValueRef],
        meta: Meta,
    ) -> ValueRef {
        let output = program.temporary(meta);
        self.insert(
            position,
            like(&program.works[position], primitive, inputs, output),
        );
        output
    }

    pub fn zeros(&mut self, program: &mut Program, position: usize, meta: Meta) -> ValueRef {
        self.compute(program, position, ZERO, &[], meta)
    }

    /// `base` with its window overwritten by `part`.
    pub fn paste(
        &mut self,
        program: &mut Program,
        position: usize,
        [base, mut part]: [ValueRef; 2],
        window: Window,
    ) -> ValueRef {
        part.meta.shape = window.shape;
        let paste = Primitive::Paste {
            window: Arc::new(window),
            add: false,
        };
        self.compute(program, position, paste, &[base, part], base.meta)
    }

    /// Also removes the work that nothing reads any more.
    pub fn apply(mut self, program: &mut Program) {
        if self.inserted.is_empty() {
            if !self.removed.is_empty() {
                program.remove(self.removed);
                program.prune();
            }
            return;
        }
        self.inserted.order_by(|(position, _)| *position);
        let mut kept = vec![true; program.works.len()];
        self.removed
            .iter()
            .for_each(|position| kept[*position] = false);
        let mut works = Vec::with_capacity(kept.len() + self.inserted.len());
        let mut inserted = self.inserted.into_iter().peekable();
        for (position, work) in program.works.drain(..).enumerate() {
            while let Some((_, new)) = inserted.next_if(|(before, _)| *before == position) {
                works.push(new);
            }
            if kept[position] {
                works.push(work);
            }
        }
        works.extend(inserted.map(|(_, new)| new));
        program.works = works;
        program.prune();
    }
}
