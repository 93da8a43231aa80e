//! Noticing a loss that is given the wrong kind of scores, by the op that made them.

use std::panic::Location;

use super::apply::{Value, op};
use crate::{
    autodiff::{Expr, Maker},
    engine::Recording,
    explain::{Cause, notice},
    graph::Primitive,
    kernel::{Kernel, Scalar, Unary},
    step::Argument,
};

#[derive(Clone, Copy)]
pub(super) enum Scores {
    Logits,
    LogProbabilities,
    Any,
}

impl Scores {
    fn complaint(self, maker: Maker) -> Option<&'static str> {
        Some(match (self, maker) {
            (Scores::Logits, Maker::Softmax) => {
                "takes logits, and is given the result of a `softmax`; remove the `softmax`"
            }
            (
                Scores::Logits,
                Maker::Primitive(Primitive::Scalar(Scalar::Unary(Unary::Sigmoid))),
            ) => "takes logits, and is given the result of a `sigmoid`; remove the `sigmoid`",
            (Scores::LogProbabilities, Maker::Softmax) => {
                "takes log-probabilities, and is given the result of a `softmax`; write `log_softmax` in its place"
            }
            (Scores::LogProbabilities, Maker::Primitive(Primitive::Kernel(Kernel::Matmul(_)))) => {
                "takes log-probabilities, and is given the result of a product; put `log_softmax(-1)` between them"
            }
            _ => return None,
        })
    }

    /// As [`op`], for a loss whose first operand should be scores of this kind.
    #[track_caller]
    pub fn loss<V: Value>(
        self,
        value: &V,
        name: &str,
        arguments: &[Argument],
        mut loss: impl for<'r> FnMut(&Recording<'r>, &[Expr<'r>]) -> Expr<'r>,
    ) -> V {
        let mut complaint = None;
        let result = op(value, name, arguments, |recording, x| {
            complaint = x[0].made_by().and_then(|maker| self.complaint(maker));
            loss(recording, x)
        });
        if let Some(complaint) = complaint {
            let site = Location::caller();
            notice(
                Cause::WrongScores,
                Some(site),
                format!("`{name}` at {site} {complaint}."),
                || true,
            );
        }
        result
    }
}
