//! Telling repeated indices apart, in time and memory that follow their number and not their range.

use super::recorder::Expr;
use crate::{
    kernel::{Binary, Kernel, Reduction, Sort},
    shape::Shape,
};

/// Up to this many, one kernel compares every pair.
const FEW: usize = 128;

impl Expr<'_> {
    /// For each of these i64 `[picks]`, the position of the last that equals it.
    pub fn last_alike(self) -> Self {
        let (recorder, picks) = (self.recorder, self.numel());
        let positions = recorder.positions(self.shape());
        if picks <= 1 {
            return positions;
        } else if picks <= FEW {
            let is_alike = self.reshape(Shape::new(&[picks, 1])).equals(self);
            let candidates = is_alike.select(positions, self.integer(0));
            return candidates.reduce(Reduction::Max, &[1]).flat();
        }
        let sort = Sort {
            rows: 1,
            width: picks,
            kept: picks,
            descending: false,
        };
        let order = recorder.launch(Kernel::Sort(sort), &[self], &[self.meta()])[0];
        let (sorted, end) = (self.index_select(0, order), self.integer(picks as i64 - 1));
        // Bisects for the last sorted index that is no larger. Equal ones have kept their order.
        let mut found = recorder.zeros(self.meta());
        for bit in (0..=(picks - 1).ilog2()).rev() {
            let further = (found + self.integer(1 << bit)).binary(Binary::Min, end);
            let is_within = sorted.index_select(0, further).binary(Binary::Le, self);
            found = is_within.select(further, found);
        }
        order.index_select(0, found)
    }
}
