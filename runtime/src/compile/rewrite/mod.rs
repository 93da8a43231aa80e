//! Folding the work beside products, attention, norms and losses into them.

mod additions;
mod aliases;
mod biases;
mod factors;
mod fp8;
mod heads;
mod losses;
mod padding;
mod recurrence;
mod rounding;
mod saved;
mod scales;
mod sums;
mod views;

use super::{edits, program::Program};
use crate::graph::Primitive;

/// `program` is `recorded` after recomputation, and `redo` has the positions in `recorded` of the
/// work that stays queued.
pub(super) fn fold(
    recorded: &Program,
    program: &mut Program,
    redo: &mut Vec<usize>,
    is_frugal: bool,
) {
    // Recomputation leaves work that nothing reads, which would count as a use.
    program.prune();
    if !(program.works.iter()).any(|work| matches!(work.primitive, Primitive::Kernel(_))) {
        return;
    }
    heads::fold_views(program);
    aliases::forward(program);
    // These three need the factors to be whole values, as they were recorded.
    factors::fold_transposed_results(program);
    scales::move_to_small_factors(program);
    if !is_frugal {
        recurrence::join_time_steps(program);
    }
    factors::fold_views(program);
    if !is_frugal {
        padding::align_large_products(program);
    }
    fp8::quantize_factors(program, is_frugal);
    additions::fold(program);
    if !is_frugal {
        sums::join_products(program);
    }
    rounding::fold_into_norms(program);
    biases::fold_into_norm_gradients(program);
    losses::join_with_gradients(program);
    saved::leave_views_queued(recorded, program, redo);
    log::trace!("before fusion:\n{program}");
}
