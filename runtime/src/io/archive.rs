//! The entries of a zip archive, as PyTorch and NumPy write them.

use std::collections::BTreeMap;

use rawzip::{CompressionMethod, ZipLocator};

use super::{abridged, extent::Extent, quoted, stored::OpenFile};

/// No deflated stream grows more than this.
const MAX_INFLATION: u64 = 1040;

pub(super) type Entries = BTreeMap<String, Extent>;

pub(super) fn entries(file: &OpenFile) -> Result<Entries, String> {
    let damaged = |cause| {
        format!(
            "it is an archive that is cut short or damaged: {}",
            abridged(cause)
        )
    };
    let mut buffer = vec![0; 3 << 16];
    let archive = ZipLocator::new().locate_in_reader(file, &mut buffer, file.len);
    let archive = archive.map_err(|(_, cause)| damaged(cause))?;
    let (mut records, mut entries, mut held) =
        (archive.entries(&mut buffer), Entries::new(), 0_u64);
    while let Some(record) = records.next_entry().map_err(damaged)? {
        let name = String::from_utf8_lossy(record.file_path().as_ref()).into_owned();
        let (start, end) = archive
            .get_entry(record.wayfinder())
            .map_err(damaged)?
            .compressed_data_range();
        let (len, taken) = (record.uncompressed_size_hint(), end - start);
        held = held.saturating_add(taken);
        let deflated_len = match record.compression_method() {
            _ if end.max(held) > file.len => return Err(format!("{} is cut short", quoted(&name))),
            CompressionMethod::STORE if len == taken => None,
            CompressionMethod::DEFLATE if len / MAX_INFLATION <= taken => Some(taken),
            CompressionMethod::STORE | CompressionMethod::DEFLATE => {
                return Err(format!(
                    "{} claims {len} bytes, and takes {taken}",
                    quoted(&name)
                ));
            }
            method => {
                return Err(format!(
                    "{} is compressed as {method}, not deflated",
                    quoted(&name)
                ));
            }
        };
        // PyTorch writes zero where it was told to compute none.
        let crc = Some(record.crc32()).filter(|crc| *crc != 0);
        if !record.is_dir()
            && entries
                .insert(
                    name.clone(),
                    Extent {
                        start,
                        len,
                        deflated_len,
                        crc,
                    },
                )
                .is_some()
        {
            return Err(format!("it holds {} twice", quoted(&name)));
        }
    }
    Ok(entries)
}
