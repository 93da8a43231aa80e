//! The values that are made again even when memory is plentiful, because that costs next to nothing.

use smallvec::{SmallVec, smallvec};

use super::{Usage, forward_outputs};
use crate::{
    compile::{
        edits::product,
        program::{Fate, Program, Source},
    },
    dtype::DType,
    graph::Primitive,
    kernel::Kernel,
    sorting::Sorting,
};

/// A smaller value is kept if making it again would take a kernel of its own.
const WORTH_A_KERNEL: usize = 8 << 20;

/// In additions an element.
const MAX_COST: usize = 24;

/// Bounds the time that a long chain of views takes here.
const MAX_VALUES: usize = 48;

/// The slots that making a value again reads or makes, each once.
type Remake = SmallVec<[u32; 8]>;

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
    // The backward pass keeps these in fp8, which is small already.
    let mut is_quantized = vec![false; program.slots.len()];
    for work in &program.works {
        if !work.phase.is_forward() && product(work).is_some_and(|spec| spec.takes_fp8()) {
            (work.inputs.iter()).for_each(|input| is_quantized[input.value as usize] = true);
        }
        if !work.phase.is_forward() && matches!(work.primitive, Primitive::Kernel(_)) {
            (work.inputs.iter()).for_each(|input| needs_storing[input.value as usize] = true);
        }
    }
    let mut remakes = vec![None::<Remake>; program.slots.len()];
    for (_, work, value) in forward_outputs(program) {
        // A quantized weight is never kept as floats.
        if let Primitive::Kernel(Kernel::Unpack(_)) = work.primitive {
            remakes[value] = Some(smallvec![value as u32, work.inputs[0].value]);
            continue;
        }
        let is_one_pass =
            work.primitive.is_elementwise() || matches!(work.primitive, Primitive::Slice(_));
        if !is_one_pass || work.stretches_briefly() || program.slots[value].fate > Fate::Saved {
            continue;
        }
        let mut remake: Remake = smallvec![value as u32];
        for input in &work.inputs {
            let own = remakes[input.value as usize].as_deref();
            remake.extend_from_slice(own.unwrap_or(&[input.value]));
        }
        remake.order();
        remake.dedup();
        // `bytes_kept` is of the values that would be kept for its sake alone.
        let (mut cost, mut bytes_read, mut bytes_kept, mut largest) = (0, 0_usize, 0_usize, 0);
        for part in remake.iter().map(|part| *part as usize) {
            let slot = program.slots[part];
            match usage.producers[part].filter(|_| part == value || remakes[part].is_some()) {
                Some(position) => cost += program.works[position].primitive.cost(),
                None if slot.source == Source::Literal => {}
                None => {
                    bytes_read = bytes_read.saturating_add(slot.bytes);
                    largest = largest.max(slot.bytes);
                    if !(usage.needed_later[part] || matches!(slot.source, Source::Heap { .. })) {
                        bytes_kept = bytes_kept.saturating_add(slot.bytes);
                    }
                }
            }
        }
        let bytes = program.slots[value].bytes;
        let pays = match needs_storing[value] {
            // The margin is for the statistics of rows, and the like.
            true => {
                bytes >= WORTH_A_KERNEL
                    && !is_quantized[value]
                    && (bytes_kept <= bytes / 16 || bytes_read <= bytes / 2)
            }
            false => bytes_kept < bytes,
        };
        // A mask is far smaller than what it compares.
        let pass = if work.outputs[0].meta.dtype == DType::Bool {
            bytes.max(largest)
        } else {
            bytes
        };
        let is_short = cost <= MAX_COST && bytes_read <= 3 * pass + pass / 2;
        let is_free = bytes_read == 0 && cost <= MAX_COST;
        remakes[value] =
            (remake.len() <= MAX_VALUES && (is_free || pays && is_short)).then_some(remake);
    }
    remakes.iter().map(Option::is_some).collect()
}
