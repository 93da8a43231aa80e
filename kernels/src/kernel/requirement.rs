//! What ops ask of values that only the device sees.

/// Its number is what a GPU reports, where zero stands for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Requirement {
    Predictions = 1,
    Targets,
    SoftTargets,
    Chances,
    ClassWeights,
    Divisors,
    GroupEnds,
    Starts,
}

impl Requirement {
    pub const ALL: [Requirement; 8] = [
        Self::Predictions,
        Self::Targets,
        Self::SoftTargets,
        Self::Chances,
        Self::ClassWeights,
        Self::Divisors,
        Self::GroupEnds,
        Self::Starts,
    ];

    /// What is wrong with the op at `site`, and what to do.
    pub fn complaint(self, site: impl std::fmt::Display) -> String {
        match self {
            Self::Predictions => format!(
                "`bce` at {site} takes probabilities, but a prediction is outside 0 to 1. For logits, use \
                 `bce_with_logits`, or `Loss::BceWithLogits` in a call of `loss`"
            ),
            Self::Targets => format!(
                "the binary cross-entropy at {site} has a target outside 0 to 1. Scale the targets to that \
                 range, or make them with a comparison such as `gt(0)`"
            ),
            Self::SoftTargets => format!(
                "the target probabilities of `cross_entropy` at {site} do not sum to 1 along the last \
                 dimension. Say where the classes are: `CrossEntropy::new().classes(1)` for [batch, classes, ..], \
                 or `.classes(-1)` if they are last and need not sum to 1"
            ),
            Self::Chances => format!(
                "`bernoulli` at {site} has a probability that is NaN or outside 0 to 1. For logits, take \
                 `sigmoid()` first"
            ),
            Self::ClassWeights => format!(
                "`multinomial` at {site} has a row of probabilities that is all zeros, or holds a NaN, an \
                 infinity or a negative number. For logits, take `softmax(-1)` first; \
                 `device.set_detect_nan(true)` finds the op that makes a NaN"
            ),
            Self::Divisors => format!("integers are divided by zero at {site}"),
            Self::GroupEnds => format!(
                "the `ends` of `grouped_linear` at {site} fall, or lie outside 0 to the number of rows. \
                 They are the running sum of the groups' sizes: `counts.cumsum(0)`"
            ),
            Self::Starts => format!(
                "`starting_at` puts the queries of the attention at {site} before the first key or past the \
                 last. Is the cache full?"
            ),
        }
    }
}
