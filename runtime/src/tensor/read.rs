//! Reading storage as Rust values.

use crate::{
    device::{self, DryRun},
    dtype::{DType, Element, Literal, bf16},
    error::{Error, ErrorKind, Result, Site, blame, mistake},
    memory::{Storage, filled},
    shape::Meta,
};

/// Panics unless there is exactly one element.
#[track_caller]
pub(crate) fn single(meta: Meta) {
    blame("item", || {
        if meta.shape.numel() != 1 {
            mistake!(
                "this needs one element, not shape {:?}. Reduce it with `sum()` or `mean()`, or read it with `to_vec`",
                meta.shape
            );
        }
    });
}

pub(super) fn decode(dtype: DType, bytes: &[u8]) -> Literal {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::Bool | DType::U8 => Literal::Int(bytes[0].into()),
        DType::I32 => Literal::Int(read::<i32>(bytes).into()),
        DType::I64 => Literal::Int(read(bytes)),
        DType::Bf16 => Literal::Float(read::<bf16>(bytes).into()),
        DType::F32 => Literal::Float(read::<f32>(bytes).into()),
        DType::F64 => Literal::Float(read(bytes)),
        other => unreachable!("no rule reads {other}"),
    }
}

fn encode<T: Element>(number: Literal) -> Option<T> {
    let exact = |bytes: &[u8]| bytemuck::checked::try_pod_read_unaligned(bytes).ok();
    match (T::DTYPE, number) {
        (DType::F64, _) => exact(&number.float().to_ne_bytes()),
        (DType::F32, _) => exact(&(number.float() as f32).to_ne_bytes()),
        (DType::Bf16, _) => exact(&bf16::from_f64(number.float()).to_ne_bytes()),
        (DType::I64, Literal::Int(n)) => exact(&n.to_ne_bytes()),
        (DType::I32, Literal::Int(n)) => exact(&i32::try_from(n).ok()?.to_ne_bytes()),
        (DType::U8 | DType::Bool, Literal::Int(n)) => exact(&[u8::try_from(n).ok()?]),
        _ => None,
    }
}

/// `site` is the line that reads them.
pub(crate) fn elements<T: Element>(storage: &Storage, meta: Meta, site: Site) -> Result<Vec<T>> {
    let count = meta.shape.numel();
    let unfit = || {
        let message = format!(
            "the {meta:?} values do not all fit {}. Convert them with `to_dtype` first",
            T::DTYPE
        );
        Error::new(ErrorKind::Usage, message)
    };
    if meta.dtype.is_float() && !T::DTYPE.is_float() {
        return Err(unfit());
    }
    if let Some(dry_run) = DryRun::current().filter(|_| !storage.pool.is_backed()) {
        dry_run.note_read(site);
        return filled(encode(Literal::Int(1)).ok_or_else(unfit)?, count);
    }
    let mut fetched;
    let bytes = match storage.host_bytes() {
        Some(bytes) => bytes,
        None => {
            fetched = filled(0, meta.bytes())?;
            device::read_bytes(storage, &mut fetched)?;
            &fetched
        }
    };
    let mut values = filled(T::default(), count)?;
    for (value, bytes) in values.iter_mut().zip(bytes.chunks_exact(meta.dtype.size())) {
        let same = || bytemuck::checked::try_pod_read_unaligned(bytes).ok();
        *value = if meta.dtype == T::DTYPE {
            same()
        } else {
            encode(decode(meta.dtype, bytes))
        }
        .ok_or_else(unfit)?;
    }
    Ok(values)
}
