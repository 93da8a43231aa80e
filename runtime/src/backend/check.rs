//! What a look at one part of the machine has found.

use std::fmt;

/// One line of a [`Checkup`](crate::Checkup).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// Such as `Driver`, `GPU 0`, `cuDNN` or `CPU`.
    pub subject: String,
    /// Whether it is there, and will do.
    pub is_usable: bool,
    /// What was found; or else what its absence costs, and how to fix it.
    pub detail: String,
}

impl Check {
    pub(crate) fn new(
        subject: impl Into<String>,
        found: Result<String, impl fmt::Display>,
        cost: &str,
    ) -> Check {
        Check {
            subject: subject.into(),
            is_usable: found.is_ok(),
            detail: found.unwrap_or_else(|why| format!("not usable, so {cost}\n{why}")),
        }
    }
}
