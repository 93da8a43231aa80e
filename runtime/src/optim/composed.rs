//! Recording a rule op by op for each parameter. The compiler gives like kernels one launch.

use super::{
    replica::Round,
    rule::{Terms, clip},
    updater::{Target, Updater},
};
use crate::{autodiff::Expr, dtype::DType, engine::Written, graph::Primitive, shape::Shape};

fn element(vector: Expr<'_>, position: usize) -> Expr<'_> {
    vector.narrow(0, position, 1).reshape(Shape::SCALAR)
}

fn with_a_dimension(value: Expr<'_>) -> Expr<'_> {
    match value.shape().is_empty() {
        true => value.flat(),
        false => value,
    }
}

impl Updater {
    /// Replaces each of `state` by its next version.
    pub fn record_each<'r>(
        &self,
        targets: &[Target<'r>],
        square_sum: Expr<'r>,
        state: &mut [Written<'r>],
        round: Option<&Round>,
    ) {
        let (recorder, at, counts) = (square_sum.recorder, self.offsets(), state[0].value);
        let (mut numbers, mut checks) = (self.numbers(recorder, targets), vec![square_sum]);
        if let Some(round) = round {
            // The ranks decide after the step's last check, so only the changes may wait for that.
            numbers = round.leaders(numbers);
            checks.push(round.decide(recorder.zeros(square_sum.meta())));
        }
        let keys = self.rounding_keys(targets, state);
        let assign = |old: &mut Expr<'r>, new: Expr<'r>| {
            let new = new.cast(old.dtype()).reshape(old.shape());
            let inputs = [&[*old, new][..], &checks].concat();
            *old = recorder.queue(Primitive::Assign, &inputs, &[old.meta()])[0];
        };
        let own = Vec::from_iter((at.own..numbers.numel()).map(|own| element(numbers, own)));
        let clip = clip(square_sum, element(numbers, at.max_norm));
        let advances = numbers.narrow(0, at.advances, counts.numel());
        let counts = counts.cast(DType::F64) + advances;
        for target in targets.iter().filter(|target| target.gradient.numel() > 0) {
            let own_state = &mut state[target.state.clone()];
            let old = Vec::from_iter(
                own_state
                    .iter()
                    .map(|old| with_a_dimension(old.value.widened())),
            );
            let new = (self.hyper.rule.update)(&Terms {
                hyper: &self.hyper,
                own: &own,
                rate: element(numbers, at.rates + target.position),
                decay: element(numbers, at.decays + target.position),
                count: element(counts, target.position),
                clip,
                gradient: with_a_dimension(target.gradient),
                weight: old[0],
                moments: &old[1..],
            });
            // Each is assigned before the old values that it is computed from are overwritten.
            for (written, mut new) in own_state.iter_mut().zip(new) {
                if let Some(keys) = keys.filter(|_| written.value.dtype() == DType::Bf16) {
                    new = new
                        .cast(DType::F32)
                        .rounded_at_random(element(keys, target.position));
                }
                if let Some(mut mirror) = written.mirror() {
                    assign(&mut mirror, new);
                    written.mirror = Some(mirror.node.value);
                }
                assign(&mut written.value, new);
            }
        }
        assign(&mut state[0].value, counts);
    }
}
