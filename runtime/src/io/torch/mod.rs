//! The files of `torch.save`: a pickle that describes tensors, and the storages that they are views of.

mod pickle;
mod views;

use std::{
    collections::BTreeMap,
    io::{BufReader, Read},
    sync::Arc,
};

use rawzip::{RangeReader, ReaderAt};

use self::pickle::{Id, Pickle};
use super::{Contents, Stored, archive::Entries, extent::Extent, quoted, stored::OpenFile};

const MAX_PICKLE_BYTES: u64 = 1 << 30;

/// Views may repeat their storages so many times over, or else take this many bytes in all.
const MAX_REPEATS: u64 = 256;
const FREE_BYTES: u64 = 1 << 28;

/// The pickled number that a file from before PyTorch 1.6 starts with.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// The folder inside an archive of PyTorch's, with its slash.
pub(super) fn folder(entries: &Entries) -> Option<&str> {
    let folders = entries
        .keys()
        .filter_map(|name| name.strip_suffix("data.pkl"));
    folders
        .filter(|folder| folder.is_empty() || folder.ends_with('/'))
        .min_by_key(|folder| folder.len())
}

pub(super) fn from_archive(
    file: &Arc<OpenFile>,
    entries: &Entries,
    folder: &str,
) -> Result<Contents, String> {
    let entry = |name: &str| entries.get(&format!("{folder}{name}")).copied();
    let open = |extent: Extent| match extent.len {
        ..=MAX_PICKLE_BYTES => extent
            .reader(file, 0..extent.len)
            .map_err(|cause| cause.to_string()),
        len => Err(format!(
            "it describes its tensors in {len} bytes, and the most is 1 GiB"
        )),
    };
    let pickle = Pickle::read(&mut BufReader::new(open(
        entries[&format!("{folder}data.pkl")],
    )?))?;
    let mut order = String::new();
    if let Some(extent) = entry("byteorder") {
        let read = open(extent)?.take(16).read_to_string(&mut order);
        read.map_err(|cause| format!("its byte order cannot be read: {cause}"))?;
    }
    contents(file, &pickle, order == "big", |key| {
        entry(&format!("data/{key}"))
    })
}

/// Three small pickles, the object's, a list of the storages' keys, and then each storage after its length.
pub(super) fn from_stream(file: &Arc<OpenFile>) -> Result<Contents, String> {
    let start = file.read(0, 32).map_err(|cause| cause.to_string())?;
    if !start.windows(MAGIC.len()).any(|window| window == MAGIC) {
        return Err("it is a pickle, but not one of `torch.save`".into());
    }
    let mut source = BufReader::new(RangeReader::new(&**file, 0..file.len.min(MAX_PICKLE_BYTES)));
    (0..3).try_for_each(|_| Pickle::read(&mut source).map(drop))?;
    let (pickle, keys) = (Pickle::read(&mut source)?, Pickle::read(&mut source)?);
    let storages = (0..pickle.values.len() as Id).filter_map(|id| pickle.storage(id));
    let widths =
        storages.map(|storage| storage.map(|own| (own.key, own.encoding.bitsize() as u64 / 8)));
    let widths = widths
        .collect::<Result<BTreeMap<_, _>, _>>()
        .map_err(|fault| format!("it {fault}"))?;
    let (mut at, mut extents) = (
        source.get_ref().position() - source.buffer().len() as u64,
        BTreeMap::new(),
    );
    for key in keys.sequence(keys.root) {
        let known = keys.text(*key).and_then(|key| widths.get_key_value(key));
        let ((key, width), mut count) = (known.ok_or("its list of storages is damaged")?, [0; 8]);
        let len = file.read_exact_at(&mut count, at).map_or(u64::MAX, |()| {
            u64::from_le_bytes(count).saturating_mul(*width)
        });
        if len.saturating_add(at + 8) > file.len {
            return Err(format!("it is cut short in the storage {}", quoted(key)));
        }
        extents.insert(*key, Extent::plain(at + 8, len));
        at += 8 + len;
    }
    contents(file, &pickle, false, |key| extents.get(key).copied())
}

fn contents(
    file: &Arc<OpenFile>,
    pickle: &Pickle,
    big_endian: bool,
    storage: impl Fn(&str) -> Option<Extent>,
) -> Result<Contents, String> {
    let (views, parts) = views::find(pickle)?;
    let (mut tensors, mut claimed) = (BTreeMap::new(), 0_u64);
    for (name, view) in views {
        let extent = storage(view.key)
            .ok_or_else(|| format!("the storage of {} is missing", quoted(&name)))?;
        let width = view.encoding.bitsize() as u64 / 8;
        let mut stored = Stored::new(file, &name, extent, view.encoding, view.shape);
        (stored.offset, stored.big_endian) =
            ((view.first as u64).saturating_mul(width), big_endian);
        claimed = claimed.saturating_add((view.shape.numel() as u64).saturating_mul(width));
        tensors.insert(name, stored.strided(&view.strides).checked()?);
    }
    if claimed > FREE_BYTES.max(MAX_REPEATS.saturating_mul(file.len)) {
        return Err(format!(
            "its tensors claim {claimed} bytes, and the file has {}",
            file.len
        ));
    }
    if tensors.is_empty() {
        return Err("it holds no tensor".into());
    }
    Ok(Contents {
        tensors,
        parts,
        ..Contents::default()
    })
}
