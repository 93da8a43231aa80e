//! Finding the pending values that differ from another in a few rows.

use rustc_hash::FxHashMap;

use super::{Graph, Primitive, ValueId, ValueRef, Work};
use crate::kernel::{Kernel, Lookup, Scalar};

/// Work that puts or adds `part` at `indices`.
#[derive(Clone, Copy)]
pub(crate) struct RowWrite {
    pub lookup: Lookup,
    pub base: ValueId,
    pub indices: ValueRef,
    pub part: ValueRef,
}

impl RowWrite {
    fn of(work: &Work) -> Option<Self> {
        let (lookup, indices, part) = match work.primitive {
            Primitive::Kernel(Kernel::ScatterAdd(lookup)) => (lookup, 1, 2),
            Primitive::Put(lookup) => (lookup, 2, 1),
            _ => return None,
        };
        Some(RowWrite {
            lookup,
            base: work.inputs[0].value,
            indices: work.inputs[indices],
            part: work.inputs[part],
        })
    }
}

impl Graph {
    /// The pending values that are zeros with whole slices added, and those additions.
    pub fn row_sums(&self) -> FxHashMap<ValueId, Vec<RowWrite>> {
        let mut sums = FxHashMap::<_, Vec<_>>::default();
        for work in &self.pending {
            if let Primitive::Scalar(Scalar::Zero) = work.primitive {
                sums.insert(work.outputs[0].value, Vec::new());
            } else if let Primitive::Kernel(Kernel::ScatterAdd(lookup)) = work.primitive
                && !lookup.per_element
                && let Some(mut writes) = sums.remove(&work.inputs[0].value)
            {
                writes.extend(RowWrite::of(work));
                sums.insert(work.outputs[0].value, writes);
            }
        }
        sums
    }

    /// By their results.
    pub fn row_writes(&self) -> FxHashMap<ValueId, RowWrite> {
        let write = |work: &Work| RowWrite::of(work).map(|write| (work.outputs[0].value, write));
        self.pending.iter().filter_map(write).collect()
    }

    /// Moves the newest work to before the work that makes `value`, and must not need that.
    pub fn move_newest_before(&mut self, value: ValueId) {
        let makes = |work: &Work| work.outputs.iter().any(|output| output.value == value);
        if let Some(place) = self.pending.iter().rposition(makes) {
            self.pending[place..].rotate_right(1);
        }
    }
}
