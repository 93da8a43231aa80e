//! Convolutions, and the moves to and from the channels-last order that they work in.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{Detail, Rule, input},
};
use crate::{
    kernel::{Convolution, Kernel, Side, Window},
    shape::{Meta, Shape},
};

impl<'r> Expr<'r> {
    /// From `[batch, channels, sizes..]` to `[batch, sizes.., channels]`.
    pub fn channels_last(self) -> Self {
        let rank = self.shape().len();
        let order = Vec::from_iter([0].into_iter().chain(2..rank).chain([1]));
        let apply = |p: &mut Pullback| p.give(0, |p| p.gradient.channels_first());
        let (moved, rule) = (
            self.untracked().permute(&order),
            Rule { needs: &[0], apply },
        );
        self.recorder.derive(&[moved], &[self], rule, Detail::None)
    }

    /// The inverse of [`Expr::channels_last`]. The compiler puts it off for as long as it can.
    pub fn channels_first(self) -> Self {
        let (from, last) = (self.shape(), self.shape().len() - 1);
        let (batch, channels, plane) = (from[0], from[last], from[1..last].iter().product());
        let shape = from.splice(last, 1, &[]).splice(1, 0, &[channels]);
        let moved = match channels > 1 && plane > 1 {
            true => (self.untracked()).slice(Window::channels_first([batch, channels, plane])),
            false => self.untracked(),
        };
        let apply = |p: &mut Pullback| p.give(0, |p| p.gradient.channels_last());
        let (moved, rule) = (moved.reshape(shape), Rule { needs: &[0], apply });
        self.recorder.derive(&[moved], &[self], rule, Detail::None)
    }

    /// Two operands in the type of their product, and whether that may use TF32.
    pub fn as_factors(operands: [Self; 2]) -> ([Self; 2], bool) {
        let dtype = Expr::product_dtype(&operands);
        let tf32 = operands[0].recorder.takes_tf32(dtype);
        (operands.map(|operand| operand.factor_as(dtype)), tf32)
    }

    /// The operands have one type.
    pub fn convolve(operands: [Self; 2], spec: Convolution, shape: Shape) -> Self {
        let dtype = operands[0].dtype();
        let rule = Rule {
            needs: const { &[input(1), input(0)] },
            apply: gradients,
        };
        let kernel = Kernel::Convolution(spec.into());
        operands[0].record(kernel, &operands, &[Meta { shape, dtype }], rule)
    }
}

/// Each of the three sides is the gradient of one sum of products, so they differentiate each other.
fn gradients(p: &mut Pullback) {
    let Kernel::Convolution(forward) = p.kernel() else {
        unreachable!()
    };
    for (position, gives) in forward.operands().into_iter().enumerate() {
        p.give(position, |p| {
            let spec = Convolution { gives, ..*forward };
            let operand = |side: Side| match side == forward.gives {
                true => p.gradient,
                false => p.input(1 - position),
            };
            Expr::convolve(spec.operands().map(operand), spec, p.meta(position).shape)
        });
    }
}
