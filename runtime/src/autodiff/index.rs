//! Reading and adding at indices.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{Rule, input},
};
use crate::{
    dtype::DType,
    error::mistake,
    graph::Primitive,
    kernel::{Axis, Kernel, Lookup},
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

    pub fn gather(self, dim: usize, indices: Self) -> Self {
        self.look_up(self.elements_at(dim, indices), indices, indices.shape())
    }

    pub fn index_add(self, dim: usize, indices: Self, part: Self) -> Self {
        let (lookup, shape) = self.slices_at(dim, indices);
        self.add_at(lookup, indices, part.require_shape(shape))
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
        let kernel = Kernel::ScatterMax(self.elements_at(dim, indices));
        let inputs = [
            self,
            indices.into_indices(),
            part.require_shape(indices.shape()),
        ];
        self.recorder.launch(kernel, &inputs, &[self.meta()])[0]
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
        let (inputs, result) = (
            [self, indices.into_indices()],
            Meta {
                shape,
                ..self.meta()
            },
        );
        self.record(
            Primitive::Gather(lookup),
            &inputs,
            &[result],
            Rule {
                needs: const { &[input(1)] },
                apply,
            },
        )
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
