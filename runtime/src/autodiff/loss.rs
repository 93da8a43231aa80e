//! Cross-entropy on class indices.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{ALL_INPUTS, Rule, output},
};
use crate::{
    error::mistake,
    kernel::{CrossEntropy, Kernel, Real},
    shape::Meta,
};

impl<'r> Expr<'r> {
    /// One loss for each target, with the classes along this value's last dimension.
    pub fn cross_entropy(self, targets: Self, ignored: Option<i64>, smoothing: f64) -> Self {
        let (logits, shape) = (self.to_float(), targets.shape());
        if logits
            .shape()
            .split_last()
            .is_none_or(|(_, rows)| *rows != *shape)
        {
            mistake!(
                "logits of shape {:?} do not fit targets of shape {shape:?}: the classes are the last \
                 dimension, and the others must match exactly. For [batch, classes, ..], use \
                 `cross_entropy_with` and `CrossEntropy::new().classes(1)`",
                logits.shape()
            );
        }
        let (rows, classes, _) = logits.shape().around(shape.len());
        let loss = CrossEntropy {
            rows,
            classes,
            ignored,
            smoothing: Real::new(smoothing),
        };
        let result = Meta {
            shape,
            dtype: logits.dtype().accumulator(),
        };
        let rule = Rule {
            needs: const { &[ALL_INPUTS | output(1)] },
            apply: gradient,
        };
        logits.record(
            Kernel::CrossEntropy(loss),
            &[logits, targets.into_indices()],
            &[result, result],
            rule,
        )
    }
}

fn composed<'r>(loss: CrossEntropy, logits: Expr<'r>, targets: Expr<'r>) -> Expr<'r> {
    let (shape, smoothing) = (targets.shape(), loss.smoothing.get());
    let ignored = loss
        .ignored
        .map(|ignored| targets.equals(targets.integer(ignored)));
    let targets = ignored.map_or(targets, |ignored| {
        ignored.select(targets.integer(0), targets)
    });
    let log_p = logits.widened().softmax(shape.len(), true);
    let mut losses = -log_p.gather(
        shape.len(),
        targets.reshape(shape.splice(shape.len(), 0, &[1])),
    );
    if smoothing > 0.0 {
        losses = losses * (1.0 - smoothing) - log_p.mean(&[shape.len()]) * smoothing;
    }
    let losses = losses.reshape(shape);
    ignored.map_or(losses, |ignored| losses.unless(ignored, 0.0))
}

fn gradient(p: &mut Pullback) {
    let Kernel::CrossEntropy(loss) = p.kernel() else {
        unreachable!()
    };
    if p.differentiable {
        return p.through(|inputs| composed(loss, inputs[0], inputs[1]));
    }
    let inputs = [p.input(0), p.input(1), p.output(1), p.gradient];
    p.give(0, |p| {
        p.gradient
            .recorder
            .launch(Kernel::CrossEntropyGrad(loss), &inputs, &[p.meta(0)])[0]
    });
}
