//! Updating only some rows of a table.
//!
//! A gradient that lookups alone have made is a sum of rows on zeros. While that is pending, the
//! update can take the rows instead, and the sum is never computed.

use std::sync::atomic::Ordering;

use super::updater::{Target, Trained, Updater};
use crate::{
    autodiff::Expr,
    engine::Written,
    graph::RowWrite,
    kernel::{Axis, Binary, Reduction, Unary},
    shape::Shape,
};

/// One pass over a smaller table, or over one with fewer rows for each pick, takes less time than
/// sorting the picks out.
const MIN_ELEMENTS: usize = 1 << 16;
const MIN_ROWS_A_PICK: usize = 4;

/// For a gradient that is `[rows, width]`.
pub(super) struct Rows<'r> {
    /// Which of the table's they are, unless they are all. Rows with one index are equal.
    pub indices: Option<Expr<'r>>,
    /// Bools. The rest are left as they are.
    pub used: Option<Expr<'r>>,
}

impl Trained {
    pub fn is_sparse(&self) -> bool {
        self.param.0.sparse.load(Ordering::Relaxed)
    }
}

impl Updater {
    /// Whether the parameter's rows with no gradient are to be left alone, though the rule would
    /// change them.
    pub fn is_lazy(&self, trained: &Trained) -> bool {
        trained.is_sparse() && self.moments(trained).next().is_some()
    }

    /// Whether rows with no gradient stay as they are, and are worth leaving out.
    pub fn may_pick_rows(&self, position: usize) -> bool {
        let trained = &self.trained[position];
        let is_still = || self.moments(trained).next().is_none() && self.decay_of(position) == 0.0;
        (self.is_lazy(trained) || is_still()) && trained.param.0.shape.numel() >= MIN_ELEMENTS
    }

    /// Narrows the targets to rows where it can, and gives values with their gradients' squares.
    pub fn narrow_to_rows<'r>(
        &self,
        targets: &mut [Target<'r>],
        state: &[Written<'r>],
    ) -> Vec<Expr<'r>> {
        let (recorder, mut sums) = (state[0].value.recorder, None);
        let narrow = |target: &mut Target<'r>| {
            let (mut squared, mut indices) = (target.gradient, None);
            if self.may_pick_rows(target.position)
                && let sums = sums.get_or_insert_with(|| recorder.graph.borrow().row_sums())
                && let Some(writes) = sums.get(&target.gradient.node.value)
                && let Some((picked, parts)) = few_rows(target.gradient, writes)
            {
                // Each row's total goes to its last pick, so that its square counts once.
                let last = picked.last_alike();
                squared = recorder.zeros(parts.meta()).index_add(0, last, parts);
                (target.gradient, indices) = (squared.index_select(0, last), Some(picked));
            }
            let is_lazy = self.is_lazy(&self.trained[target.position]) && squared.numel() > 0;
            if is_lazy || indices.is_some() {
                let rows = as_rows(target.gradient);
                let used = is_lazy.then(|| {
                    let largest = rows.unary(Unary::Abs).reduce(Reduction::Max, &[1]);
                    largest.binary(Binary::Ne, largest.number(0.0))
                });
                (target.gradient, target.rows) = (rows, Some(Box::new(Rows { indices, used })));
            }
            squared
        };
        targets.iter_mut().map(narrow).collect()
    }
}

fn as_rows(value: Expr<'_>) -> Expr<'_> {
    let (_, rows, width) = value.shape().around(0);
    value.reshape(Shape::new(&[rows, width]))
}

/// The indices and the parts of all the `writes` that make `gradient`, if they are few.
fn few_rows<'r>(gradient: Expr<'r>, writes: &[RowWrite]) -> Option<(Expr<'r>, Expr<'r>)> {
    let (recorder, axis) = (gradient.recorder, Axis::of(&gradient.shape(), 0));
    let picks: usize = writes.iter().map(|write| write.lookup.picks).sum();
    let is_few = (1..=axis.len / MIN_ROWS_A_PICK).contains(&picks);
    if !is_few || writes.iter().any(|write| write.lookup.axis != axis) {
        return None;
    }
    let joined = |piece: &dyn Fn(&RowWrite) -> Expr<'r>| match writes {
        [only] => piece(only),
        _ => Expr::cat(&Vec::from_iter(writes.iter().map(piece)), 0),
    };
    let parts = joined(&|write| {
        let dtype = gradient.dtype();
        let shape = Shape::new(&[write.lookup.picks, axis.inner]);
        recorder.operand(write.part).reshape(shape).cast(dtype)
    });
    Some((
        joined(&|write| recorder.operand(write.indices).flat()),
        parts,
    ))
}
