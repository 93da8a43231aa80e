//! History for ops that are written outside the crate.

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{ALL_INPUTS, Detail, MAX_SAVED_INPUTS, Rule, output},
};
use crate::error::mistake;

impl Expr<'_> {
    /// This value as the result of the step's custom op number `op`.
    pub fn custom(self, op: usize, inputs: &[Self]) -> Self {
        if inputs.len() > MAX_SAVED_INPUTS {
            mistake!(
                "a custom op takes at most {MAX_SAVED_INPUTS} inputs, not {}",
                inputs.len()
            );
        }
        if self.is_tracked() {
            mistake!(
                "its result has history that its inputs did not give it, and that gradient would be lost. Pass each parameter as an input, with `step.param(..)`"
            );
        }
        let rule = Rule {
            needs: const { &[ALL_INPUTS | output(0)] },
            apply: |_| unreachable!("the walk asks the op itself"),
        };
        self.recorder
            .derive(&[self], inputs, rule, Detail::Custom(op))
    }

    /// This value as the result of code that has no gradient, and so refuses to be differentiated.
    pub fn opaque(self, inputs: &[Self]) -> Self {
        let apply = |p: &mut Pullback| {
            mistake!(
                "the kernel or host code at {} has no gradient. Call it from a `CustomOp`, or give it inputs after `stop_grad()`",
                p.gradient.recorder.site.get()
            )
        };
        self.recorder
            .derive(&[self], inputs, Rule { needs: &[0], apply }, Detail::None)
    }
}
