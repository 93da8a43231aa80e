//! Products of rows in groups.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{Rule, input},
};
use crate::{
    kernel::{Grouped, Kernel, Side},
    shape::Meta,
};

impl Expr<'_> {
    /// The factors have one type.
    pub fn grouped_product(
        spec: Grouped,
        [left, right]: [Self; 2],
        ends: Self,
        result: Meta,
    ) -> Self {
        let rule = Rule {
            needs: const { &[input(1) | input(2), input(0) | input(2)] },
            apply: gradients,
        };
        left.record(
            Kernel::Grouped(spec.into()),
            &[left, right, ends],
            &[result],
            rule,
        )
    }
}

/// As with a convolution, the three sides differentiate each other.
fn gradients(p: &mut Pullback) {
    let Kernel::Grouped(forward) = p.kernel() else {
        unreachable!()
    };
    let gradient = p.gradient.cast(p.meta(0).dtype);
    for (position, gives) in forward.gives.others().into_iter().enumerate() {
        p.give(position, |p| {
            let factor = |side: Side| match side == forward.gives {
                true => gradient,
                false => p.input(1 - position),
            };
            let result = Meta {
                dtype: p.gradient_dtype(position),
                ..p.meta(position)
            };
            let spec = Grouped { gives, ..*forward };
            Expr::grouped_product(spec, gives.others().map(factor), p.input(2), result)
        });
    }
}
