//! Norms whose weights may be plain numbers.

use crate::{
    autodiff::{Expr, Population},
    error::mistake,
    shape::Shape,
};

/// Layer norm, or RMS norm if there is no `bias`.
pub(super) fn last<'r>(
    x: Expr<'r>,
    weight: Expr<'r>,
    bias: Option<Expr<'r>>,
    eps: f64,
) -> Expr<'r> {
    let row = Shape::new(&[x.shape().size_from_end(0)]);
    let spread = |affine: Expr<'r>| {
        if affine.node.weak {
            affine.expand(row)
        } else {
            affine
        }
    };
    let x = x.narrowed_for(weight);
    x.normalise(Some(spread(weight)), bias.map(spread), eps, bias.is_some())
}

pub(super) fn groups<'r>(x: Expr<'r>, groups: usize, affine: [Expr<'r>; 2], eps: f64) -> Expr<'r> {
    let (x, shape) = (x.to_float().narrowed_for(affine[0]), x.shape());
    if shape.len() < 2 || groups == 0 || !shape[1].is_multiple_of(groups) {
        mistake!(
            "shape {shape:?} is not [batch, channels, ..] with channels that {groups} groups divide"
        );
    }
    let (batch, channels, plane) = shape.around(1);
    let affine = affine.map(|affine| match *affine.shape() {
        [] if affine.node.weak => affine,
        [size] if size == channels => affine.reshape(Shape::new(&[channels, 1])),
        _ => mistake!(
            "an input of shape {shape:?} does not fit a weight or bias of shape {:?}",
            affine.shape()
        ),
    });
    let (planes, result) = (
        x.reshape(Shape::new(&[batch, channels, plane])),
        x.kept_wide().dtype(),
    );
    let standardised = planes.standardise(Population::Groups(groups), affine, eps, result);
    standardised.y.reshape(shape)
}
