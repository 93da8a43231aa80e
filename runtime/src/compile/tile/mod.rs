//! Doing work for some rows at a time, so that a large value is never whole.
//!
//! `piece` and `kernels` say what one work does for a tile. `biases` uses that for the gradient of
//! attention's bias. Under a memory limit, `cuts` chooses the values to split, `loops` orders their work,
//! and `unroll` writes it out.

mod biases;
mod cuts;
mod kernels;
mod loops;
mod piece;
mod unroll;

pub(super) use self::biases::bias_gradients;
use self::cuts::Cuts;
use super::Program;

/// Splits values of more than `most_bytes`, and gives the slots that were split. These are computed no
/// more. One that outlasts the program is split only if it `may_drop`. One that `was_stored` is
/// otherwise still made whole.
pub(super) fn split_large(
    program: &mut Program,
    most_bytes: usize,
    may_drop: &[bool],
    was_stored: &[bool],
) -> Vec<usize> {
    let mut cuts = Cuts::choose(program, most_bytes, may_drop);
    let split = Vec::from_iter((0..program.slots.len()).filter(|slot| cuts.is_split[*slot]));
    if !split.is_empty() {
        let order = loops::order(program, &mut cuts);
        unroll::unroll(program, &cuts, &order, was_stored);
    }
    split
}
