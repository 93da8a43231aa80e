//! Primitives that rearrange elements.

use std::sync::Arc;

use super::{
    elementwise::IDENTITY,
    pullback::Pullback,
    recorder::Expr,
    tape::{Detail, Rule},
};
use crate::{
    error::mistake,
    graph::Primitive,
    kernel::Window,
    shape::{Meta, Shape},
    sorting::Sorting,
};

/// The part of `shape` that is `start..start + len` along `dim`.
pub(crate) fn band(shape: Shape, dim: usize, start: usize, len: usize) -> Window {
    if start.checked_add(len).is_none_or(|end| end > shape[dim]) {
        mistake!("{len} elements from {start} do not fit dimension {dim} of shape {shape:?}");
    }
    let strides = shape.strides();
    Window::with_strides(shape.with(dim, len), start * strides[dim] as usize, strides)
}

impl<'r> Expr<'r> {
    /// The same elements in another shape. Nothing is copied.
    pub fn reshape(self, shape: Shape) -> Self {
        if shape.numel() != self.numel() {
            mistake!(
                "shape {:?} has {} elements, but {shape:?} has {}",
                self.shape(),
                self.numel(),
                shape.numel()
            );
        }
        if shape == self.shape() {
            self
        } else {
            self.viewed(shape)
        }
    }

    /// The same value, one entry further on in its history.
    pub(super) fn alias(self) -> Self {
        self.viewed(self.shape())
    }

    fn viewed(self, shape: Shape) -> Self {
        let mut view = self;
        view.node.meta.shape = shape;
        if !self.is_tracked() {
            return view;
        }
        self.recorder
            .derive(&[view], &[self], IDENTITY, Detail::None)
    }

    pub fn slice(self, window: Window) -> Self {
        let result = Meta {
            shape: window.shape,
            ..self.meta()
        };
        let rule = Rule {
            needs: &[0],
            apply: |p| p.give(0, slice_gradient),
        };
        self.record(Primitive::Slice(Arc::new(window)), &[self], &[result], rule)
    }

    /// This value with `part` written over, or added to, a window of it.
    pub fn paste(self, window: Arc<Window>, part: Self, add: bool) -> Self {
        let apply = |p: &mut Pullback| {
            let Primitive::Paste { window, add } = p.primitive().clone() else {
                unreachable!()
            };
            let g = p.gradient;
            p.give(1, |_| g.slice((*window).clone()));
            p.give(0, |p| {
                if add {
                    g
                } else {
                    g.paste(window, g.recorder.zeros(p.meta(1)), false)
                }
            });
        };
        let inputs = [self, part.cast(self.dtype())];
        self.record(
            Primitive::Paste { window, add },
            &inputs,
            &[self.meta()],
            Rule { needs: &[0], apply },
        )
    }

    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Self {
        let window = band(self.shape(), dim, start, len);
        if window.shape == self.shape() {
            self
        } else {
            self.slice(window)
        }
    }

    pub fn permute(self, order: &[usize]) -> Self {
        let (from, from_strides) = (self.shape(), self.shape().strides());
        if order.len() != from.len() || !(0..from.len()).all(|dim| order.contains(&dim)) {
            mistake!("{order:?} does not name each dimension of shape {from:?} once");
        }
        let shape = order.iter().map(|dim| from[*dim]).collect();
        if order.iter().filter(|dim| from[**dim] != 1).is_sorted() {
            return self.reshape(shape);
        }
        let strides = std::array::from_fn(|i| order.get(i).map_or(0, |dim| from_strides[*dim]));
        self.slice(Window::with_strides(shape, 0, strides))
    }

    pub fn transpose(self, a: usize, b: usize) -> Self {
        let mut order = Vec::from_iter(0..self.shape().len());
        order.swap(a, b);
        self.permute(&order)
    }

    /// Applies `op`, which works along the last dimension, along `dim`.
    pub fn along(self, dim: usize, op: impl FnOnce(Self) -> Self) -> Self {
        let last = self.shape().len() - 1;
        op(self.transpose(dim, last)).transpose(dim, last)
    }

    pub fn flip(self, dim: usize) -> Self {
        let mut window = band(self.shape(), dim, 0, self.shape()[dim]);
        window.offset = self.shape()[dim].saturating_sub(1) * window.strides[dim] as usize;
        window.strides[dim] *= -1;
        self.slice(window)
    }

    /// Joins one or more values along `dim`.
    pub fn cat(parts: &[Self], dim: usize) -> Self {
        let (first, recorder) = (parts[0].shape(), parts[0].recorder);
        let fits =
            |shape: Shape| shape.len() == first.len() && shape.with(dim, 0) == first.with(dim, 0);
        if let Some(odd) = parts.iter().find(|part| !fits(part.shape())) {
            mistake!(
                "shapes {first:?} and {:?} differ outside dimension {dim}",
                odd.shape()
            );
        }
        let shape = first.with(dim, parts.iter().map(|part| part.shape()[dim]).sum());
        let dtype = parts
            .iter()
            .fold(parts[0].dtype(), |dtype, part| dtype.promote(part.dtype()));
        let (mut whole, mut start) = (recorder.zeros(Meta { shape, dtype }), 0);
        for part in parts {
            let len = part.shape()[dim];
            whole = whole.paste(
                Arc::new(band(shape, dim, start, len)),
                part.untracked(),
                false,
            );
            start += len;
        }
        // One entry for the whole chain, or each paste's gradient would copy the whole value.
        let apply = |p: &mut Pullback| {
            let (Detail::Dim(dim), mut start) = (p.detail, 0) else {
                unreachable!()
            };
            for part in 0..p.input_count() {
                let len = p.meta(part).shape[*dim];
                p.give(part, |p| p.gradient.narrow(*dim, start, len));
                start += len;
            }
        };
        recorder.derive(
            &[whole],
            parts,
            Rule { needs: &[0], apply },
            Detail::Dim(dim),
        )
    }
}

fn slice_gradient<'r>(p: &mut Pullback<'r, '_>) -> Expr<'r> {
    let Primitive::Slice(window) = p.primitive().clone() else {
        unreachable!()
    };
    if window.shape.numel() != p.meta(0).shape.numel() {
        return p.take_sum(0).paste(window, p.gradient, true);
    }
    // A window over everything only flips and permutes, which sorting by stride undoes.
    let mut order = Vec::from_iter(0..window.shape.len());
    let flipped = order.iter().filter(|dim| window.strides[**dim] < 0);
    let unflipped = flipped.fold(p.gradient, |gradient, dim| gradient.flip(*dim));
    order.order_by(|dim| -window.strides[*dim].abs());
    unflipped.permute(&order)
}
