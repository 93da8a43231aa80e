//! The checksums in a file's notes, which tell it from a damaged or rewritten copy.

use crc32c::{crc32c, crc32c_append};
use safetensors::tensor::TensorInfo;

use super::header::{Header, Notes};
use crate::io::quoted;

/// Eight hex digits for the other notes, and then for each tensor by name.
const SUMS: &str = "stepscope.crc32c";
/// Eight for each tensor's name, type and shape. Checkpoints of version 1 lack it.
const LAYOUT: &str = "stepscope.layout";

/// Ends each refusal that is due to a checksum.
pub(crate) const IF_EDITED: &str =
    "Weights that were edited on purpose open with `Weights::open_edited`";

/// Whether a file is held to the checksums that it has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checksums {
    Verify,
    Ignore,
}

/// A file's checksums.
pub(super) struct Seal {
    /// Of all the others, and so of the whole file.
    pub digest: u32,
    /// In the order of the names.
    pub tensors: Vec<u32>,
}

pub(super) fn tensor_sum(name: &str, bytes: &[u8]) -> u32 {
    crc32c_append(crc32c(name.as_bytes()), bytes)
}

fn with_text(sum: u32, text: &str) -> u32 {
    crc32c_append(crc32c_append(sum, text.as_bytes()), &[0])
}

fn notes_sum(notes: &Notes) -> u32 {
    let texts = notes.iter().flat_map(|(key, text)| [key, text]);
    texts.fold(0, |sum, text| with_text(sum, text))
}

fn layout_sum((name, info): (&String, &TensorInfo)) -> u32 {
    with_text(
        with_text(0, name),
        &format!("{}{:?}", info.dtype, info.shape),
    )
}

fn to_digits(sums: impl Iterator<Item = u32>) -> String {
    sums.map(|sum| format!("{sum:08x}")).collect()
}

/// If the digits are of exactly `count` sums.
fn from_digits(digits: &str, count: usize) -> Option<Vec<u32>> {
    let sum_at = |n: usize| u32::from_str_radix(digits.get(8 * n..8 * n + 8)?, 16).ok();
    (digits.len() == 8 * count).then(|| (0..count).map(sum_at).collect())?
}

/// Writes the checksums into the notes, given the tensors' in the order of their names, and gives
/// the digest. The header's length does not depend on their values.
pub(super) fn put(header: &mut Header, tensors: impl Iterator<Item = u32>) -> u32 {
    header.notes.remove(SUMS);
    let layout = to_digits(header.entries.iter().map(layout_sum));
    header.notes.insert(LAYOUT.into(), layout);
    let digits = to_digits(std::iter::once(notes_sum(&header.notes)).chain(tensors));
    let digest = crc32c(digits.as_bytes());
    header.notes.insert(SUMS.into(), digits);
    digest
}

/// Takes the checksums out of the notes, if there are any, and holds the header to them.
pub(super) fn take(header: &mut Header) -> Result<Option<Seal>, String> {
    let changed =
        || format!("its header is damaged: it is not the one that was saved. {IF_EDITED}");
    let (digits, count) = (header.notes.remove(SUMS), header.entries.len());
    let of_notes = notes_sum(&header.notes);
    let (digits, layout) = match (digits, header.notes.remove(LAYOUT)) {
        (Some(digits), layout) => (digits, layout),
        (None, Some(_)) => return Err(changed()),
        (None, None) => return Ok(None),
    };
    let mut sums = from_digits(&digits, 1 + count).ok_or_else(changed)?;
    if sums.remove(0) != of_notes {
        return Err(changed());
    }
    if let Some(layout) = layout {
        let saved = from_digits(&layout, count).ok_or_else(changed)?;
        let mut entries = header.entries.iter().zip(saved);
        if let Some(((name, _), _)) = entries.find(|(entry, sum)| layout_sum(*entry) != *sum) {
            return Err(format!(
                "{} is damaged: its name, type or shape is not what was saved. {IF_EDITED}",
                quoted(name)
            ));
        }
    }
    Ok(Some(Seal {
        digest: crc32c(digits.as_bytes()),
        tensors: sums,
    }))
}
