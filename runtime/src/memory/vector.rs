//! Host vectors whose size the user's data decides.

use super::Bytes;
use crate::error::{Error, ErrorKind, Result};

/// As `vec![value; count]`, but a refusal is an error.
pub(crate) fn filled<T: Clone>(value: T, count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| {
        let bytes = Bytes(count.saturating_mul(size_of::<T>()));
        Error::new(
            ErrorKind::OutOfMemory,
            format!("out of memory: the host refused {bytes} to read a tensor into"),
        )
    })?;
    values.resize(count, value);
    Ok(values)
}
