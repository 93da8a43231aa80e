//! What a gradient rule sees of its op.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    recorder::{Expr, Node},
    tape::{Detail, Link, TapeId},
    walk::Walk,
};
use crate::{
    dtype::DType,
    graph::Primitive,
    kernel::{Kernel, Scalar},
    shape::Meta,
};

/// One op's part in a backward pass.
pub(super) struct Pullback<'r, 'a> {
    /// The gradient of the op's first output.
    pub gradient: Expr<'r>,
    /// Whether the gradients will themselves have history. Fused gradient kernels give none.
    pub differentiable: bool,
    pub detail: &'a Detail,
    pub id: TapeId,
    pub inputs: &'a [Link],
    pub outputs: &'a [Link],
    /// `None` stands for all.
    pub wanted: Option<&'a FxHashSet<TapeId>>,
    pub sums: &'a mut FxHashMap<TapeId, Node>,
}

impl<'r, 'a> Pullback<'r, 'a> {
    pub fn primitive(&self) -> &'a Primitive {
        match self.detail {
            Detail::Primitive(primitive) => primitive,
            _ => unreachable!("the rule belongs to a primitive"),
        }
    }

    pub fn kernel(&self) -> Kernel {
        match self.detail {
            Detail::Primitive(Primitive::Kernel(kernel)) => kernel.clone(),
            _ => unreachable!("the rule belongs to a kernel"),
        }
    }

    pub fn scalar(&self) -> Scalar {
        match self.detail {
            Detail::Primitive(Primitive::Scalar(scalar)) => *scalar,
            _ => unreachable!("the rule belongs to an elementwise op"),
        }
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    #[inline]
    pub fn meta(&self, input: usize) -> Meta {
        self.inputs[input].meta
    }

    /// The type of an input's gradient: f32 for an f32 value that the op took as bf16.
    pub fn gradient_dtype(&self, input: usize) -> DType {
        let tape = self.gradient.recorder.tape.borrow();
        self.inputs[input]
            .tape
            .map_or(self.meta(input).dtype, |id| tape.entries[id].dtype)
    }

    #[inline]
    pub fn input(&self, position: usize) -> Expr<'r> {
        self.saved(&self.inputs[position], self.inputs[position].tape)
    }

    pub fn inputs(&self) -> Vec<Expr<'r>> {
        (0..self.inputs.len()).map(|i| self.input(i)).collect()
    }

    pub fn output(&self, position: usize) -> Expr<'r> {
        self.saved(
            &self.outputs[position],
            Some(self.id).filter(|_| position == 0),
        )
    }

    #[inline]
    fn saved(&self, link: &Link, tape: Option<TapeId>) -> Expr<'r> {
        self.gradient.recorder.expr(Node {
            value: link.saved.expect("the rule declared what it reads"),
            tape: tape.filter(|_| self.differentiable),
            meta: link.meta,
            weak: link.weak,
        })
    }

    #[inline]
    fn target(&self, input: usize) -> Option<TapeId> {
        self.inputs[input]
            .tape
            .filter(|id| self.wanted.is_none_or(|wanted| wanted.contains(id)))
    }

    /// Adds to an input's gradient, if it is wanted. Broadcasting and casts are undone here.
    pub fn give(&mut self, input: usize, gradient: impl FnOnce(&mut Self) -> Expr<'r>) {
        let Some(id) = self.target(input) else { return };
        let mut gradient = gradient(self);
        let shape = &self.inputs[input].meta.shape;
        if gradient.node.meta.shape != *shape {
            gradient = gradient.sum_to(*shape);
        }
        self.add(id, &gradient);
    }

    fn add(&mut self, id: TapeId, gradient: &Expr<'r>) {
        let recorder = gradient.recorder;
        let dtype = recorder.tape.borrow().entries[id].dtype;
        if gradient.dtype() != dtype {
            return self.add(id, &gradient.cast(dtype));
        }
        match self.sums.entry(id) {
            Entry::Occupied(mut sum) => {
                *sum.get_mut() = (recorder.expr(*sum.get()) + *gradient).node
            }
            Entry::Vacant(place) => _ = place.insert(gradient.node),
        }
    }

    /// Adds gradients that were computed elsewhere, one or none for each input.
    pub fn give_all(&mut self, gradients: &[Option<Expr<'r>>]) {
        for (input, gradient) in gradients.iter().enumerate() {
            if let Some(gradient) = *gradient {
                self.give(input, |p| {
                    if p.differentiable {
                        gradient
                    } else {
                        gradient.untracked()
                    }
                });
            }
        }
    }

    /// Takes an input's gradient so far, for a rule that adds to a few of its elements in place.
    pub fn take_sum(&mut self, input: usize) -> Expr<'r> {
        let recorder = self.gradient.recorder;
        match self.target(input).and_then(|id| self.sums.remove(&id)) {
            Some(sum) => recorder.expr(sum),
            None => recorder.zeros(Meta {
                dtype: self.gradient_dtype(input),
                ..self.meta(input)
            }),
        }
    }

    /// Differentiates a fused op by way of the same op written in simpler ones.
    pub fn through(&mut self, composed: impl FnOnce(&[Expr<'r>]) -> Expr<'r>) {
        // Aliases keep the inputs apart even if one was computed from another.
        let inputs: Vec<_> = self.inputs().into_iter().map(Expr::alias).collect();
        let result = composed(&inputs);
        let targets: Vec<_> = inputs.iter().filter_map(|input| input.node.tape).collect();
        let recorder = result.recorder;
        let mut walk = Walk::new(result, self.gradient.cast(result.dtype()), Some(&targets));
        walk.advance(recorder, None);
        for (position, input) in inputs.iter().enumerate() {
            if let Some(sum) = input.node.tape.and_then(|id| walk.sums.get(&id)) {
                self.give(position, |_| recorder.expr(*sum));
            }
        }
    }
}
