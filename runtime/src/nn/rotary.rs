//! Rotary position embeddings.

use stepscope_macros::Module;

use crate::{
    autodiff::Expr,
    dtype::{DType, Number},
    error::mistake,
    kernel::Unary,
    ops,
    shape::Shape,
    step::{Operand, Var},
};

/// Turns pairs of features by angles in proportion to their position, so that the product of a query
/// and a key depends on their distance alone. It has no weights and no longest length.
///
/// ```
/// use stepscope::prelude::*;
///
/// // The newest query, after `cached` earlier positions.
/// #[eval_step]
/// fn place(query: &Tensor, cached: usize) -> Tensor {
///     nn::Rotary::new(64).forward_at(&step.input(query), cached).detach()
/// }
/// assert_eq!(place(&Tensor::ones([1, 8, 1, 64]), 41).shape(), [1, 8, 1, 64]);
/// ```
#[derive(Clone, Copy, Debug, Module)]
pub struct Rotary {
    features: usize,
    base: f64,
    interleaved: bool,
}

impl Rotary {
    /// Turns the first `features` of each head, usually all. Feature `i` pairs with
    /// `i + features / 2`, as in the `transformers` Llama, and the base is 10,000.
    pub fn new(features: usize) -> Self {
        Rotary {
            features,
            base: 1e4,
            interleaved: false,
        }
    }

    /// Pair `i` turns by `base^(-2i / features)` for each position. Configurations call it `rope_theta`.
    #[must_use]
    pub fn base(self, base: impl Number) -> Self {
        Rotary {
            base: base.literal().float(),
            ..self
        }
    }

    /// Pairs each even feature with the next, as GPT-J does.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Rotary {
            interleaved: true,
            ..self
        }
    }

    /// Keeps the shape `[.., length, head size]`. Positions count from zero.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.forward_at(x, 0)
    }

    /// At other positions. For an input of `[batch, heads, length, head size]`:
    ///
    /// | `positions` | Meaning |
    /// | --- | --- |
    /// | A number, or a value with no dimensions | The first, from which the rest count up |
    /// | `[length]` | Each token's |
    /// | `[batch, length]` | Each token's in each item: the `position_ids` of `transformers` |
    /// | Three dimensions | They broadcast to `[batch, heads, length]` |
    #[track_caller]
    pub fn forward_at<'s>(&self, x: &Var<'s>, positions: impl Operand<Var<'s>>) -> Var<'s> {
        let first = positions.argument().number();
        ops::op2(x, "rotary", positions.argument(), |x, positions| {
            // As an operand of `x`, a number would be an f32.
            let positions = first.map_or(positions, |first| x.recorder.number(first, DType::F64));
            self.rotate(x.to_float(), positions)
        })
    }

    fn rotate<'r>(self, x: Expr<'r>, positions: Expr<'r>) -> Expr<'r> {
        let (shape, features, last) = (x.shape(), self.features, x.shape().dim(-2) + 1);
        if features % 2 == 1 || features > shape[last] {
            mistake!(
                "shape {shape:?} does not end in an even number of at least {features} features"
            );
        }
        let rows = Shape::new(&shape[..last]);
        let given = positions.shape();
        let placed = match given.len() {
            rank @ 2.. if rank < last => given.splice(rank - 1, 0, &vec![1; last - rank]),
            _ => given,
        };
        let is_short =
            (1..last).contains(&given.len()) && given.size_from_end(0) != shape[last - 1];
        if is_short || placed.broadcast(&rows) != Some(rows) {
            mistake!(
                "positions of shape {given:?} do not fit an input of shape {shape:?}: give the first one with no \
                 dimensions, or all as [length] or [batch, length]"
            );
        }
        // The angles are f64, since an f32 one is off by 0.01 at position 100,000.
        let count = |sizes: &[usize]| x.recorder.positions(Shape::new(sizes)).cast(DType::F64);
        let mut at = positions.reshape(placed).cast(DType::F64);
        if given.is_empty() {
            at = at + count(&[shape[last - 1]]);
        }
        let (pairs, sides, side) = match self.interleaved {
            false => ([1, features / 2], [2, 1], last),
            true => ([features / 2, 1], [1, 2], last + 1),
        };
        let speeds = (count(&pairs) * (-2.0 * self.base.ln() / features as f64)).exp();
        let angles = at.reshape(at.shape().splice(at.shape().len(), 0, &[1, 1])) * speeds;
        let wide = x.dtype().accumulator();
        let (cos, sin) = (
            angles.unary(Unary::Cos),
            angles.unary(Unary::Sin) * (count(&sides) * 2.0 - 1.0),
        );

        let split = rows.splice(last, 0, &[pairs[0] * sides[0], pairs[1] * sides[1]]);
        let own = x.narrow(last, 0, features).reshape(split);
        let turned = (own * cos.cast(wide) + own.flip(side) * sin.cast(wide)).cast(x.dtype());
        let turned = turned.reshape(shape.with(last, features));
        match shape[last] - features {
            0 => turned,
            rest => Expr::cat(&[turned, x.narrow(last, features, rest)], last),
        }
    }
}
