//! The element types of files, and turning them into ours. All bytes here are little-endian.

use half::f16;
use safetensors::Dtype;

use crate::dtype::{DType, bf16};

/// How a type is stored.
pub(super) fn encoding(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::Bf16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        other => unreachable!("files have no {other}"),
    }
}

/// The smallest of our types that holds a stored one.
pub(super) fn holder(encoding: Dtype) -> Option<DType> {
    Some(match encoding {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::I8 | Dtype::I16 | Dtype::U16 | Dtype::I32 => DType::I32,
        Dtype::U32 | Dtype::I64 | Dtype::U64 => DType::I64,
        Dtype::BF16 => DType::Bf16,
        Dtype::F16 | Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        _ => return None,
    })
}

fn each<const N: usize, T>(
    source: &[u8],
    decode: impl Fn([u8; N]) -> T,
) -> impl Iterator<Item = T> {
    source.as_chunks().0.iter().map(move |bytes| decode(*bytes))
}

fn put<const N: usize>(target: &mut [u8], elements: impl Iterator<Item = [u8; N]>) {
    let slots = target.as_chunks_mut().0.iter_mut();
    slots.zip(elements).for_each(|(slot, bytes)| *slot = bytes);
}

fn put_floats(values: impl Iterator<Item = f64>, to: DType, target: &mut [u8]) {
    match to {
        DType::Bf16 => put(target, values.map(|x| bf16::from_f64(x).to_le_bytes())),
        DType::F32 => put(target, values.map(|x| (x as f32).to_le_bytes())),
        DType::F64 => put(target, values.map(f64::to_le_bytes)),
        _ => unreachable!("floats are never loaded as integers"),
    }
}

fn put_integers(
    values: &mut dyn Iterator<Item = i128>,
    to: DType,
    target: &mut [u8],
) -> Result<(), i128> {
    let range = match to {
        DType::Bool => 0..=1,
        DType::U8 => 0..=u8::MAX.into(),
        DType::I32 => i32::MIN.into()..=i32::MAX.into(),
        DType::I64 => i64::MIN.into()..=i64::MAX.into(),
        _ => {
            put_floats(values.map(|n| n as f64), to, target);
            return Ok(());
        }
    };
    for (slot, value) in target.chunks_exact_mut(to.size()).zip(values) {
        if !range.contains(&value) {
            return Err(value);
        }
        slot.copy_from_slice(&value.to_le_bytes()[..to.size()]);
    }
    Ok(())
}

/// Fills `target` with the elements of `source`, or gives the first integer that does not fit.
pub(super) fn convert(
    from: Dtype,
    source: &[u8],
    to: DType,
    target: &mut [u8],
) -> Result<(), i128> {
    macro_rules! floats {
        ($t:ty) => {
            put_floats(each(source, <$t>::from_le_bytes).map(f64::from), to, target)
        };
    }
    macro_rules! integers {
        ($decode:expr) => {
            put_integers(&mut each(source, $decode).map(i128::from), to, target)?
        };
    }
    match from {
        Dtype::BOOL => integers!(|[byte]| byte != 0),
        _ if from == encoding(to) => target.copy_from_slice(source),
        Dtype::U8 => integers!(u8::from_le_bytes),
        Dtype::I8 => integers!(i8::from_le_bytes),
        Dtype::I16 => integers!(i16::from_le_bytes),
        Dtype::U16 => integers!(u16::from_le_bytes),
        Dtype::I32 => integers!(i32::from_le_bytes),
        Dtype::U32 => integers!(u32::from_le_bytes),
        Dtype::I64 => integers!(i64::from_le_bytes),
        Dtype::U64 => integers!(u64::from_le_bytes),
        Dtype::F16 => floats!(f16),
        Dtype::BF16 => floats!(bf16),
        Dtype::F32 => floats!(f32),
        Dtype::F64 => floats!(f64),
        _ => unreachable!("only types that have a holder are read"),
    }
    Ok(())
}
