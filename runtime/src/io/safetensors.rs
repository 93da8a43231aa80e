//! One safetensors file: a length, a JSON header, and then each tensor's bytes.
//!
//! The `safetensors` crate describes and validates the header. It reads only whole files from
//! memory, so the bytes are streamed here.

use std::{cmp::Reverse, collections::BTreeMap, path::Path, sync::Arc};

use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value};

use super::{Stored, atomic::Draft, bad_data, convert, quoted, stored::OpenFile};
use crate::{
    error::{Error, ErrorKind, Result},
    shape::Shape,
    tensor::Tensor,
};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;
const NOTES: &str = "__metadata__";
/// The note that holds eight hex digits for the other notes, and then for each tensor by name.
const CHECKSUMS: &str = "stepscope.crc32c";

/// The header's free text.
pub(crate) type Notes = BTreeMap<String, String>;

#[derive(Default)]
pub(crate) struct Contents {
    pub tensors: BTreeMap<String, Stored>,
    pub notes: Notes,
    /// Whether the notes have matched their checksum, and the tensors will be held to theirs.
    pub sealed: bool,
}

pub(super) const PICKLED: &str = "it is a pickled PyTorch file, which only Python can read. Convert it to safetensors:\n  \
    python -c \"import sys, torch; from safetensors.torch import save_file; \
    state = torch.load(sys.argv[1], map_location='cpu', weights_only=True); \
    save_file({k: v.contiguous().clone() for k, v in state.get('state_dict', state).items()}, sys.argv[2])\" \
    OLD.pt NEW.safetensors";

/// What a file that starts like this is, given that it is not safetensors.
fn impostor(start: &[u8]) -> &'static str {
    let has = |text: &[u8]| start.windows(text.len()).any(|window| window == text);
    match start {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] if has(b".npy") => {
            "it is a NumPy archive. Convert it with `safetensors.numpy.save_file`"
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 1..=255, ..] => PICKLED,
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

/// Reads and checks the header alone.
pub(crate) fn open(path: &Path) -> Result<Contents> {
    let file = OpenFile::new(path)?;
    let start = file.read(0, 256)?;
    let length = match start.split_first_chunk() {
        Some((length, text)) if text.trim_ascii_start().starts_with(b"{") && length[7] == 0 => {
            u64::from_le_bytes(*length)
        }
        _ => return Err(bad_data(path, impostor(&start))),
    };
    if length > MAX_HEADER.min(file.len - 8) {
        let fault = format!(
            "it is cut short or damaged: its header claims {length} bytes, and the file has {}",
            file.len
        );
        return Err(bad_data(path, fault));
    }
    parse(&file, &file.read(8, length)?).map_err(|fault| bad_data(path, fault))
}

fn parse(file: &Arc<OpenFile>, header: &[u8]) -> Result<Contents, String> {
    let damaged = |cause| format!("its header is damaged: {cause}");
    let mut entries: Map<String, Value> = serde_json::from_slice(header).map_err(damaged)?;
    let notes = entries.remove(NOTES).unwrap_or_default();
    let notes: Option<Notes> = serde_json::from_value(notes).map_err(damaged)?;
    let mut infos = Vec::with_capacity(entries.len());
    for (name, entry) in entries {
        let info: TensorInfo = serde_json::from_value(entry)
            .map_err(|cause| format!("the entry of {} is damaged: {cause}", quoted(&name)))?;
        infos.push((name, info));
    }
    infos.sort_by_key(|(_, info)| info.data_offsets);

    let base = 8 + header.len() as u64;
    let (held, mut contents) = (file.len - base, Contents::default());
    for (name, info) in &infos {
        let shape = checked_shape(info, held).map_err(|why| format!("{} {why}", quoted(name)))?;
        let stored = Stored {
            file: file.clone(),
            name: name.clone(),
            offset: base + info.data_offsets.0 as u64,
            encoding: info.dtype,
            big_endian: false,
            checksum: None,
            shape,
            transposed: false,
        };
        contents.tensors.insert(name.clone(), stored);
    }
    let layout = Metadata::new(None, infos).map_err(|cause| {
        let cause = cause.to_string();
        format!(
            "its tensors overlap or leave a gap: {}",
            cause.escape_debug()
        )
    })?;
    if let spare @ 1.. = held - layout.data_len() as u64 {
        return Err(format!("it has {spare} bytes after its last tensor"));
    }
    contents.notes = notes.unwrap_or_default();
    unseal(&mut contents).ok_or("its header is damaged: it is not the one that was saved")?;
    Ok(contents)
}

/// A tensor's shape, if it agrees with its bytes and those are among the `held`.
fn checked_shape(info: &TensorInfo, held: u64) -> Result<Shape, String> {
    let shape = Shape::checked(&info.shape).map_err(|fault| format!("is too large: {fault}"))?;
    let (start, end) = info.data_offsets;
    let needed = (shape.numel() * info.dtype.bitsize()).div_ceil(8);
    if end.checked_sub(start) != Some(needed) {
        return Err(format!(
            "is {} {shape:?}, which takes {needed} bytes, but the header gives it {start}..{end}",
            info.dtype
        ));
    }
    if end as u64 > held {
        return Err(format!(
            "is cut short: it ends at byte {end} of the data, and the file holds only {held}"
        ));
    }
    Ok(shape)
}

fn checksum_of(notes: &Notes) -> u32 {
    let texts = notes.iter().flat_map(|(key, text)| [key, "\0", text, "\0"]);
    texts.fold(0, |sum, text: &str| {
        crc32c::crc32c_append(sum, text.as_bytes())
    })
}

/// Checks the notes and hands each tensor its checksum, if the file has any.
fn unseal(contents: &mut Contents) -> Option<()> {
    let Some(digits) = contents.notes.remove(CHECKSUMS) else {
        return Some(());
    };
    let mut sums = (0..).map(|n| u32::from_str_radix(digits.get(8 * n..8 * n + 8)?, 16).ok());
    (sums.next()?? == checksum_of(&contents.notes)).then_some(())?;
    for stored in contents.tensors.values_mut() {
        stored.checksum = Some(sums.next()??);
    }
    contents.sealed = true;
    Some(())
}

/// The header with its length. Equal arguments give equal bytes.
fn header(tensors: &[(&str, &Tensor)], notes: &Notes) -> Result<Vec<u8>> {
    let refusal = |why: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Usage, format!("cannot save this: {why}"))
    };
    if tensors.iter().any(|(name, _)| *name == NOTES) {
        return Err(refusal(&"the format keeps the name `__metadata__`"));
    }
    let mut end = 0;
    let infos = tensors.iter().map(|(name, tensor)| {
        let start = end;
        end += tensor.meta.bytes();
        let info = TensorInfo {
            dtype: convert::encoding(tensor.dtype()),
            shape: tensor.shape().to_vec(),
            data_offsets: (start, end),
        };
        (name.to_string(), info)
    });
    let layout = Metadata::new(Some(notes.clone().into_iter().collect()), infos.collect());
    let mut json = serde_json::to_value(layout.map_err(|cause| refusal(&cause))?)
        .map_err(|cause| refusal(&cause))?;
    json.sort_all_objects();
    let mut text = json.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    if text.len() as u64 > MAX_HEADER {
        return Err(refusal(&"its names and notes pass the format's 100 MB"));
    }
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

/// Writes all but the last move. With `sealed`, reading will notice any byte that has changed.
pub(super) fn draft(
    path: &Path,
    tensors: &[(&str, &Tensor)],
    mut notes: Notes,
    sealed: bool,
) -> Result<Draft> {
    let mut tensors = tensors.to_vec();
    // The widest first, so that each is aligned for readers that map the file.
    tensors.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().size()), *name));
    // `transformers` asks for this, to know the layouts.
    notes.insert("format".into(), "pt".into());
    let mut digits = format!("{:08x}", checksum_of(&notes));
    if sealed {
        notes.insert(CHECKSUMS.into(), digits.repeat(tensors.len() + 1));
    }
    let (mut draft, mut sums) = (Draft::new(path)?, BTreeMap::new());
    draft.write(&header(&tensors, &notes)?)?;
    for (name, tensor) in &tensors {
        tensor.with_bytes(|bytes| {
            if sealed {
                let sum = crc32c::crc32c_append(crc32c::crc32c(name.as_bytes()), bytes);
                sums.insert(name, format!("{sum:08x}"));
            }
            draft.write(bytes)
        })?;
    }
    if sealed {
        digits.extend(sums.into_values());
        notes.insert(CHECKSUMS.into(), digits);
        draft.rewind()?;
        draft.write(&header(&tensors, &notes)?)?;
    }
    Ok(draft)
}

pub(crate) fn save(
    path: &Path,
    tensors: &[(&str, &Tensor)],
    notes: Notes,
    sealed: bool,
) -> Result<()> {
    draft(path, tensors, notes, sealed)?.publish()
}
