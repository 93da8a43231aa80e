//! The largest values of a program, as users see them.

use std::{cmp::Reverse, fmt, panic::Location};

use super::{Bytes, MemoryKind, Resident};
use crate::{dtype::DType, sorting::Sorting};

/// A value that is live when a step needs the most memory.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn score() -> Result<f32> {
///     step.randn([1024, 1024]).softmax(-1).max().item()
/// }
///
/// assert_eq!(Device::cpu().plan(score)?.largest[0].shape, [1024, 1024]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedValue {
    /// Its size.
    pub bytes: usize,
    /// The kind of op that makes it.
    pub op: &'static str,
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// The line that asked for it, or for the value whose gradient it is.
    pub location: &'static Location<'static>,
}

impl PlannedValue {
    pub(crate) fn largest<'a>(
        residents: impl Iterator<Item = &'a Resident>,
        count: usize,
    ) -> Vec<Self> {
        let mut residents = Vec::from_iter(residents);
        residents.order_by(|resident| Reverse(resident.bytes));
        let values = residents.iter().take(count).map(|resident| PlannedValue {
            bytes: resident.bytes,
            op: resident.op,
            dtype: resident.meta.dtype,
            shape: match resident.kind {
                MemoryKind::Workspace => vec![resident.bytes],
                _ => resident.meta.shape.to_vec(),
            },
            location: resident.site,
        });
        values.collect()
    }
}

impl fmt::Display for PlannedValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:>11}  {} {:?} from {} at {}",
            Bytes(self.bytes),
            self.dtype,
            self.shape,
            self.op,
            self.location
        )
    }
}
