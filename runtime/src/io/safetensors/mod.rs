//! One safetensors file: a length, a JSON header, and then each tensor's bytes.
//!
//! The `safetensors` crate describes and validates the header. It reads only whole files from
//! memory, so the bytes are streamed here.

mod header;
mod seal;

use std::{cmp::Reverse, collections::BTreeMap, path::Path, sync::Arc};

use safetensors::tensor::{Metadata, TensorInfo};

use self::header::Header;
pub(crate) use self::{
    header::Notes,
    seal::{Checksums, IF_EDITED},
};
use super::{
    Contents, Stored, abridged, atomic::Draft, bad_data, extent::Extent, quoted, stored::OpenFile,
};
use crate::{
    error::Result,
    shape::{MAX_RANK, Shape},
    sorting::Sorting,
    tensor::Tensor,
};

/// What a file that starts like this is, given that it is not safetensors.
pub(super) fn impostor(start: &[u8]) -> &'static str {
    let has = |text: &[u8]| start.windows(text.len()).any(|window| window == text);
    match start {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 1..=255, ..] => {
            "it is a file of PyTorch or NumPy, whose tensors `Weights::open` reads"
        }
        _ if start.starts_with(b"././@PaxHeader") => {
            "it is a tar file of PyTorch 0.1. Load it there, and save it again"
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            "it is a NumPy array. Read it with `Tensor::load_npy`"
        }
        _ if has(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`"
        }
        [b'<', b'!' | b'h' | b'H', ..] => "it is a web page, perhaps from a download that failed",
        _ if start.len() <= 8 => "it is cut short before its header",
        _ => "it is not a safetensors file, or its start is damaged",
    }
}

/// If a file that starts like this is safetensors.
pub(super) fn header_length(start: &[u8]) -> Option<u64> {
    let (length, text) = start.split_first_chunk()?;
    (text.trim_ascii_start().starts_with(b"{") && length[7] == 0)
        .then(|| u64::from_le_bytes(*length))
}

/// Reads and checks the header alone.
pub(crate) fn open(path: &Path, checksums: Checksums) -> Result<Contents> {
    read(&OpenFile::new(path)?, checksums)
}

pub(super) fn read(file: &Arc<OpenFile>, checksums: Checksums) -> Result<Contents> {
    let (path, start) = (&file.path, file.read(0, 256)?);
    let length = header_length(&start).ok_or_else(|| bad_data(path, impostor(&start)))?;
    if length > header::MAX_BYTES.min(file.len - 8) {
        let fault = format!(
            "it is cut short or damaged: its header claims {length} bytes, and the file has {}",
            file.len
        );
        return Err(bad_data(path, fault));
    }
    let header = Header::parse(&file.read(8, length)?);
    let contents = header.and_then(|header| locate(file, 8 + length, header, checksums));
    contents.map_err(|fault| bad_data(path, fault))
}

/// Finds each of the header's tensors among the bytes from `base` on, which they must fill.
fn locate(
    file: &Arc<OpenFile>,
    base: u64,
    mut header: Header,
    checksums: Checksums,
) -> Result<Contents, String> {
    let seal = match checksums {
        Checksums::Verify => seal::take(&mut header),
        Checksums::Ignore => Ok(None),
    };
    let (held, mut tensors) = (file.len - base, BTreeMap::new());
    let mut infos = Vec::from_iter(header.entries);
    infos.order_by(|(_, info)| info.data_offsets);
    for (name, info) in &infos {
        let shape = checked_shape(info, held).map_err(|why| format!("{} {why}", quoted(name)))?;
        let (start, end) = info.data_offsets;
        let extent = Extent::plain(base + start as u64, (end - start) as u64);
        let mut stored = Stored::new(file, name, extent, info.dtype, shape);
        stored.excess_shape = (info.shape.len() > MAX_RANK).then(|| info.shape[..].into());
        tensors.insert(name.clone(), stored);
    }
    let layout = Metadata::new(None, infos)
        .map_err(|cause| format!("its tensors overlap or leave a gap: {}", abridged(cause)))?;
    if let spare @ 1.. = held - layout.data_len() as u64 {
        return Err(format!("it has {spare} bytes after its last tensor"));
    }
    // Last, because the faults above can name their tensor.
    let seal = seal?;
    let sums = seal.iter().flat_map(|seal| &seal.tensors);
    for (stored, sum) in tensors.values_mut().zip(sums) {
        stored.checksum = Some(*sum);
    }
    Ok(Contents {
        tensors,
        notes: header.notes,
        digest: seal.map(|seal| seal.digest),
        parts: Vec::new(),
    })
}

/// One dimension for all of these, which are too many for a shape.
fn flattened(sizes: &[usize]) -> Result<Shape, String> {
    let extent = sizes
        .iter()
        .map(|size| *size.max(&1))
        .fold(1, usize::saturating_mul);
    match Shape::checked(&[extent]) {
        Ok(_) => Ok(Shape::new(&[sizes.iter().product()])),
        Err(_) => Err(format!(
            "its {} dimensions have too many elements",
            sizes.len()
        )),
    }
}

/// A tensor's shape, if it agrees with its bytes and those are among the `held`.
fn checked_shape(info: &TensorInfo, held: u64) -> Result<Shape, String> {
    let shape = match info.shape.len() {
        ..=MAX_RANK => Shape::checked(&info.shape),
        _ => flattened(&info.shape),
    };
    let shape = shape.map_err(|fault| format!("is too large: {fault}"))?;
    let (start, end) = info.data_offsets;
    let needed = (shape.numel() * info.dtype.bitsize()).div_ceil(8);
    if end.checked_sub(start) != Some(needed) {
        return Err(format!(
            "is {} {}, which takes {needed} bytes, but the header gives it {start}..{end}",
            info.dtype,
            abridged(format_args!("{:?}", info.shape))
        ));
    }
    if end as u64 > held {
        return Err(format!(
            "is cut short: it ends at byte {end} of the data, and the file holds only {held}"
        ));
    }
    Ok(shape)
}

/// Fills and publishes a file whose reading will notice any change, and gives its digest.
pub(super) fn write(
    mut draft: Draft,
    tensors: &[(&str, &Tensor)],
    mut notes: Notes,
) -> Result<u32> {
    let mut tensors = tensors.to_vec();
    // The widest first, so that each is aligned for readers that map the file.
    tensors.order_by(|(name, tensor)| (Reverse(tensor.dtype().size()), *name));
    // `transformers` asks for this, to know the layouts.
    notes.insert("format".into(), "pt".into());
    let mut header = Header::describing(&tensors, notes)?;

    // A file gets its header again once the sums are known, so that a GPU's tensors are fetched
    // only once. A pipe needs them beforehand.
    let mut sums = BTreeMap::new();
    for &(name, tensor) in &tensors {
        let sum = match draft.can_rewind() {
            true => 0,
            false => tensor.with_bytes(|bytes| Ok(seal::tensor_sum(name, bytes)))?,
        };
        sums.insert(name, sum);
    }
    seal::put(&mut header, sums.values().copied());
    draft.write(&header.to_bytes()?)?;
    for &(name, tensor) in &tensors {
        tensor.with_bytes(|bytes| {
            sums.insert(name, seal::tensor_sum(name, bytes));
            draft.write(bytes)
        })?;
    }
    let digest = seal::put(&mut header, sums.into_values());
    if draft.can_rewind() {
        draft.rewind()?;
        draft.write(&header.to_bytes()?)?;
    }
    draft.publish().map(|()| digest)
}
