//! The values that are made again even when memory is plentiful, because that costs next to nothing.

use super::{Usage, forward_outputs};
use crate::{
    compile::program::{Fate, Program, Source},
    graph::Primitive,
};

/// A smaller value is kept if making it again would take a kernel of its own.
const WORTH_A_KERNEL: usize = 8 << 20;

/// In additions an element.
const MAX_COST: usize = 24;

/// What making a value again takes.
#[derive(Clone, Copy, Default)]
struct Remake {
    /// Of the values that would be kept for its sake alone.
    bytes_kept: usize,
    bytes_read: usize,
    cost: usize,
}

/// By slot. These are the values made from numbers alone, such as dropout masks, and those that one
/// short pass makes from less memory than they take, not counting what is kept anyway.
pub(super) fn cheap(program: &Program, usage: &Usage) -> Vec<bool> {
    // Whether a later reader would not fuse with the work that makes it again.
    let mut needs_storing = Vec::from_iter(
        program
            .slots
            .iter()
            .map(|slot| slot.fate != Fate::Temporary),
    );
    for work in &program.works {
        if !work.phase.is_forward() && matches!(work.primitive, Primitive::Kernel(_)) {
            (work.inputs.iter()).for_each(|input| needs_storing[input.value as usize] = true);
        }
    }
    let mut remakes = vec![None::<Remake>; program.slots.len()];
    for (_, work, value) in forward_outputs(program) {
        let is_one_pass =
            work.primitive.is_elementwise() || matches!(work.primitive, Primitive::Slice(_));
        if !is_one_pass || program.slots[value].fate > Fate::Saved {
            continue;
        }
        let mut total = Remake {
            cost: work.primitive.cost(),
            ..Remake::default()
        };
        for input in work.inputs.iter().map(|input| input.value as usize) {
            let (slot, is_kept) = (program.slots[input], usage.needed_later[input]);
            let bytes = if slot.source == Source::Literal {
                0
            } else {
                slot.bytes
            };
            let is_at_hand = is_kept || matches!(slot.source, Source::Heap { .. });
            let own = remakes[input].unwrap_or(Remake {
                bytes_kept: if is_at_hand { 0 } else { bytes },
                bytes_read: bytes,
                cost: 0,
            });
            total.bytes_kept = total.bytes_kept.saturating_add(own.bytes_kept);
            total.bytes_read = total.bytes_read.saturating_add(own.bytes_read);
            total.cost = total.cost.saturating_add(own.cost);
        }
        let bytes = program.slots[value].bytes;
        let pays = match needs_storing[value] {
            // The margin is for the statistics of rows, and the like.
            true => {
                bytes >= WORTH_A_KERNEL
                    && (total.bytes_kept <= bytes / 16 || total.bytes_read <= bytes / 2)
            }
            false => total.bytes_kept < bytes,
        };
        let is_short = total.cost <= MAX_COST && total.bytes_read <= 3 * bytes + bytes / 2;
        let is_free = total.bytes_read == 0 && total.cost <= MAX_COST;
        remakes[value] = (is_free || pays && is_short).then_some(total);
    }
    remakes.iter().map(Option::is_some).collect()
}
