//! NumPy's `.npy` files, each a Python dictionary that describes one array and then its bytes, and
//! its `.npz` archives of them.

mod header;

use std::{io::Read, path::Path, sync::Arc};

use self::header::Header;
use super::{
    Contents, Stored, archive::Entries, atomic::Draft, bad_data, extent::Extent, quoted,
    stored::OpenFile,
};
use crate::{device::DryRun, dtype::DType, error::Result, ops::Ops, tensor::Tensor};

impl Tensor {
    /// Reads a NumPy `.npy` file, in either byte order and either layout. f16 becomes f32, and the
    /// integer types that tensors lack become i32 or i64.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// # let path = std::env::temp_dir().join("stepscope-doc.npy");
    /// Tensor::eye(3).save_npy(&path)?;
    /// assert_eq!(Tensor::load_npy(&path)?.shape(), [3, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn load_npy(path: impl AsRef<Path>) -> Result<Tensor> {
        load(path.as_ref())
    }

    /// Writes a NumPy `.npy` file, replacing any old one in one move. NumPy has no bf16, so that is
    /// written as f32.
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        save(self, path.as_ref())
    }
}

/// The first array in an extent, as `np.load` takes it.
fn locate(file: &Arc<OpenFile>, name: &str, extent: Extent) -> Result<Stored, String> {
    let mut start = Vec::new();
    let reader = extent.reader(file, 0..extent.len.min(header::MAX_LEN));
    let outcome = reader.and_then(|mut reader| reader.read_to_end(&mut start));
    outcome.map_err(|cause| format!("it is damaged: {cause}"))?;
    let header = Header::parse(&start)?;
    let mut stored = Stored::new(file, name, extent, header.encoding, header.shape);
    (stored.offset, stored.big_endian) = (header.len, header.big_endian);
    if header.column_major {
        let strides = (0..header.shape.len()).map(|dim| header.shape[..dim].iter().product());
        stored = stored.strided(&Vec::from_iter(strides));
    }
    stored.checked()
}

pub(super) fn from_archive(file: &Arc<OpenFile>, entries: &Entries) -> Result<Contents, String> {
    let mut contents = Contents::default();
    for (entry, extent) in entries {
        let name = entry.strip_suffix(".npy").ok_or_else(|| {
            format!(
                "it is an archive with {} in it, and neither PyTorch's nor NumPy's",
                quoted(entry)
            )
        })?;
        let stored =
            locate(file, name, *extent).map_err(|why| format!("in {}, {why}", quoted(entry)))?;
        contents.tensors.insert(name.to_owned(), stored);
    }
    Ok(contents)
}

#[track_caller]
fn load(path: &Path) -> Result<Tensor> {
    let file = OpenFile::new(path)?;
    let stored = locate(&file, "array", Extent::plain(0, file.len));
    stored.map_err(|why| bad_data(path, why))?.read()
}

#[track_caller]
fn save(tensor: &Tensor, path: &Path) -> Result<()> {
    let descr = match tensor.dtype() {
        DType::Bool => "|b1",
        DType::U8 => "|u1",
        DType::I32 => "<i4",
        DType::I64 => "<i8",
        DType::F32 => "<f4",
        DType::F64 => "<f8",
        _ => return save(&tensor.to_dtype(DType::F32), path),
    };
    if DryRun::current().is_some() {
        return Ok(());
    }
    let header = header::describing(descr, tensor.shape());
    tensor.with_bytes(|bytes| {
        let mut draft = Draft::new(path)?;
        draft.write(&header)?;
        draft.write(bytes)?;
        draft.publish()
    })?;
    tensor.device().take_earlier_failure()
}
