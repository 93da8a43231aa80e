//! Reading, writing and adding at indices.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{ALL_INPUTS, Detail, Rule, input, output},
};
use crate::{
    dtype::DType,
    error::mistake,
    graph::{Primitive, RowWrite},
    kernel::{Axis, Combine, Kernel, Lookup},
    shape::{Meta, Shape},
};

impl<'r> Expr<'r> {
    pub(super) fn into_indices(self) -> Self {
        if self.dtype().category() != DType::I64.category() {
            mistake!("indices must be integers, not {:?}", self.meta());
        }
        self.cast(DType::I64)
    }

    /// The geometry of whole slices along `dim`, and their shape: `indices`' takes that dimension's place.
    fn slices_at(self, dim: usize, indices: Self) -> (Lookup, Shape) {
        let axis = Axis::of(&self.shape(), dim);
        let lookup = Lookup {
            axis,
            picks: indices.numel(),
            per_element: false,
        };
        (lookup, self.shape().splice(dim, 1, &indices.shape()))
    }

    /// The geometry of one index for each element picked along `dim`.
    fn elements_at(self, dim: usize, indices: Self) -> Lookup {
        let (own, picked) = (self.shape(), indices.shape());
        if own.len() != picked.len() || own.with(dim, 0) != picked.with(dim, 0) {
            mistake!(
                "shape {own:?} and the indices' shape {picked:?} differ outside dimension {dim}"
            );
        }
        Lookup {
            axis: Axis::of(&own, dim),
            picks: picked[dim],
            per_element: true,
        }
    }

    pub fn index_select(self, dim: usize, indices: Self) -> Self {
        let (lookup, shape) = self.slices_at(dim, indices);
        self.look_up(lookup, indices, shape)
    }

    /// The rows at `indices`, in the type that products take. Only those rows are rounded.
    pub fn rows_for_products(self, indices: Self) -> Self {
        let (lookup, shape) = self.slices_at(0, indices);
        let narrows = self.dtype() == DType::F32 && self.recorder.takes_bf16();
        let dtype = if narrows { DType::Bf16 } else { self.dtype() };
        self.look_up_as(lookup, indices, Meta { shape, dtype })
    }

    pub fn gather(self, dim: usize, indices: Self) -> Self {
        self.look_up(self.elements_at(dim, indices), indices, indices.shape())
    }

    pub fn index_add(self, dim: usize, indices: Self, part: Self) -> Self {
        let (lookup, shape) = self.slices_at(dim, indices);
        self.add_at(lookup, indices, part.require_shape(shape))
    }

    /// Of the slices that meet at one index the last stays, and has the whole gradient.
    pub fn index_copy(self, dim: usize, indices: Self, part: Self) -> Self {
        let (lookup, shape) = self.slices_at(dim, indices);
        let Axis { outer, len, inner } = lookup.axis;
        if len == 0 {
            // Any index is bad, and a put with nowhere to store would check none.
            return self.index_add(dim, indices, part.cast(self.dtype()));
        }
        let (indices, slices) = (indices.into_indices().flat(), [outer, lookup.picks, inner]);
        let part = part.require_shape(shape).reshape(Shape::new(&slices));
        if lookup.picks <= 1 {
            return self.put(lookup, indices, part);
        }
        // All that meet are made equal, so it does not matter which the device writes last.
        let last = indices.last_alike();
        let mut kept = part.untracked().index_select(1, last);
        if part.is_tracked() {
            let stays = last.equals(self.recorder.positions(last.shape()));
            kept = stays
                .reshape(Shape::new(&[lookup.picks, 1]))
                .select(part, kept);
        }
        self.put(lookup, indices, kept)
    }

    /// Of `old` and of this value, the rows that the pending `write` between them touches. Those of
    /// `old` are read before it, so it can still work in place.
    pub fn rows_changed_from(self, old: Self, write: &RowWrite) -> [Self; 2] {
        let (indices, shape) = (self.recorder.operand(write.indices), write.part.meta.shape);
        let rows = |of: Self| of.untracked().look_up(write.lookup, indices, shape);
        let before = rows(old);
        (self.recorder.graph.borrow_mut()).move_newest_before(self.node.value);
        [before, rows(self)]
    }

    pub fn scatter_add(self, dim: usize, indices: Self, part: Self) -> Self {
        self.add_at(
            self.elements_at(dim, indices),
            indices,
            part.require_shape(indices.shape()),
        )
    }

    /// These i64 values, each raised to the largest of `part` that `indices` send to it.
    pub fn scatter_max(self, dim: usize, indices: Self, part: Self) -> Self {
        let kernel = Kernel::ScatterReduce(Combine::Max, self.elements_at(dim, indices));
        let inputs = [
            self,
            indices.into_indices(),
            part.require_shape(indices.shape()),
        ];
        self.recorder.launch(kernel, &inputs, &[self.meta()])[0]
    }

    /// This f32, f64 or i64 value, combined with the slices of `part` at the indices. The gradient of
    /// a product holds only if no factor is zero.
    pub fn index_combine(self, how: Combine, dim: usize, indices: Self, part: Self) -> Self {
        let (lookup, shape) = self.slices_at(dim, indices);
        let inputs = [
            self,
            indices.into_indices(),
            part.require_shape(shape).cast(self.dtype()),
        ];
        let rule = Rule {
            needs: match how {
                Combine::Product => const { &[ALL_INPUTS | output(0)] },
                Combine::Max | Combine::Min => &[ALL_INPUTS],
            },
            apply: combined_gradients,
        };
        self.record(
            Kernel::ScatterReduce(how, lookup),
            &inputs,
            &[self.meta()],
            rule,
        )
    }

    pub fn require_shape(self, shape: Shape) -> Self {
        if self.shape() != shape && !self.shape().is_empty() {
            mistake!(
                "the indices call for values of shape {shape:?}, not {:?}",
                self.shape()
            );
        }
        self.expand(shape)
    }

    fn look_up(self, lookup: Lookup, indices: Self, shape: Shape) -> Self {
        self.look_up_as(
            lookup,
            indices,
            Meta {
                shape,
                ..self.meta()
            },
        )
    }

    /// The cast shares the lookup's history, so that a bf16 gradient is added as it is.
    fn look_up_as(self, lookup: Lookup, indices: Self, result: Meta) -> Self {
        let apply = |p: &mut Pullback| {
            let &Primitive::Gather(lookup) = p.primitive() else {
                unreachable!()
            };
            p.give(0, |p| match lookup.per_element && lookup.picks == 1 {
                true => p
                    .gradient
                    .at_its_index(lookup, p.input(1))
                    .reshape(p.meta(0).shape),
                false => p.take_sum(0).add_at(lookup, p.input(1), p.gradient),
            });
        };
        let (inputs, gather) = ([self, indices.into_indices()], Primitive::Gather(lookup));
        let picked = Meta {
            dtype: self.dtype(),
            ..result
        };
        let picked = self.recorder.queue(gather.clone(), &inputs, &[picked])[0];
        let rule = Rule {
            needs: const { &[input(1)] },
            apply,
        };
        let detail = Detail::Primitive(gather);
        self.recorder
            .derive(&[picked.cast(result.dtype)], &inputs, rule, detail)
    }

    /// Zeros, but for one of these along each line of the axis. Unlike a scatter, this fuses.
    fn at_its_index(self, lookup: Lookup, indices: Self) -> Self {
        let Axis { outer, len, inner } = lookup.axis;
        let (places, line) = (
            self.recorder.positions(Shape::new(&[len, 1])),
            Shape::new(&[outer, 1, inner]),
        );
        // Looking the places up checks the indices, even if nothing else does.
        let chosen = places.index_select(0, indices.flat()).reshape(line);
        places
            .equals(chosen)
            .select(self.reshape(line), self.number(0.0))
    }

    /// Each slice of `part` gets the gradient at its index, even if another replaces it.
    fn put(self, lookup: Lookup, indices: Self, part: Self) -> Self {
        let apply = |p: &mut Pullback| {
            let &Primitive::Put(lookup) = p.primitive() else {
                unreachable!()
            };
            let (g, shape) = (p.gradient, p.meta(1).shape);
            p.give(1, |p| g.look_up(lookup, p.input(2), shape));
            p.give(0, |p| {
                let zeros = g.recorder.zeros(Meta { shape, ..g.meta() });
                g.put(lookup, p.input(2), zeros)
            });
        };
        let rule = Rule {
            needs: const { &[input(2)] },
            apply,
        };
        let inputs = [self, part.cast(self.dtype()), indices];
        self.record(Primitive::Put(lookup), &inputs, &[self.meta()], rule)
    }

    fn add_at(self, lookup: Lookup, indices: Self, part: Self) -> Self {
        let apply = |p: &mut Pullback| {
            let Kernel::ScatterAdd(lookup) = p.kernel() else {
                unreachable!()
            };
            p.give(2, |p| {
                p.gradient.look_up(lookup, p.input(1), p.meta(2).shape)
            });
            p.give(0, |p| p.gradient);
        };
        if part.dtype().category() > self.dtype().category() {
            mistake!("{:?} cannot be added into {:?}", part.meta(), self.meta());
        }
        let base = self.cast(self.dtype().accumulator());
        let narrow = (base.dtype(), part.dtype()) == (DType::F32, DType::Bf16);
        let inputs = [
            base,
            indices.into_indices(),
            if narrow {
                part
            } else {
                part.cast(base.dtype())
            },
        ];
        let rule = Rule {
            needs: const { &[0, 0, input(1)] },
            apply,
        };
        self.record(Kernel::ScatterAdd(lookup), &inputs, &[base.meta()], rule)
            .cast(self.dtype())
    }
}

fn combined_gradients(p: &mut Pullback) {
    let Kernel::ScatterReduce(how, lookup) = p.kernel() else {
        unreachable!()
    };
    let (g, base, indices, part) = (p.gradient, p.input(0), p.input(1), p.input(2));
    if how == Combine::Product {
        let scaled = g * p.output(0);
        p.give(0, |_| scaled / base);
        p.give(2, |_| scaled.look_up(lookup, indices, part.shape()) / part);
        return;
    }
    // Equal extremes share the gradient. They are found again, since recomputed operands may differ
    // in their last bits.
    let kernel = Kernel::ScatterReduce(how, lookup);
    let result = (g.recorder).launch(kernel, &[base, indices, part], &[base.meta()])[0];
    let reached = result.look_up(lookup, indices, part.shape());
    let [own, given] = [base.equals(result), part.equals(reached)].map(|wins| wins.cast(g.dtype()));
    let share = g / own.add_at(lookup, indices, given);
    p.give(0, |_| share * own);
    p.give(2, |_| share.look_up(lookup, indices, part.shape()) * given);
}
