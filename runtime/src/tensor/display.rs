//! Printing values.

use std::fmt;

use super::{Tensor, read::decode};
use crate::{
    dtype::{DType, Literal},
    shape::Meta,
};

/// A tensor with more elements shows only the edges of each dimension.
const MAX_PRINTED_IN_FULL: usize = 1000;
const EDGE: usize = 3;
const LINE: usize = 100;

/// The values in nested brackets, then the type, shape and device. Large tensors show their edges,
/// and a precision such as `{:.2}` applies to each float. A single number is printed alone.
///
/// ```
/// use stepscope::prelude::*;
///
/// let x = Tensor::arange(4).reshape([2, 2]) / 4;
/// assert_eq!(format!("{x:.2}"), "[[0.00, 0.25],\n [0.50, 0.75]] f32 [2, 2] on cpu");
/// assert_eq!(format!("{}", x.sum()), "1.5");
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Meta { shape, dtype } = self.meta;
        let shown = Vec::from_iter(shape.iter().map(|size| positions(*size, shape.numel())));
        let mut offsets = vec![0];
        for (positions, size) in shown.iter().zip(&*shape) {
            let within =
                |offset: usize| positions.iter().flatten().map(move |at| offset * size + at);
            offsets = offsets.into_iter().flat_map(within).collect();
        }
        // Printing a failure does not count as handling it, so its step still reports it.
        let numbers = self.promise.force().and_then(|_| {
            self.with_bytes(|bytes| {
                let number =
                    |at: &usize| decode(dtype, &bytes[at * dtype.size()..][..dtype.size()]);
                Ok(Vec::from_iter(offsets.iter().map(number)))
            })
        });
        match numbers.as_deref() {
            Err(error) => return write!(f, "<{:?} that failed: {error}>", self.meta),
            Ok([number]) if shape.is_empty() => return scalar(f, dtype, *number),
            Ok([]) => f.write_str("[]")?,
            Ok(numbers) => {
                let texts = aligned(dtype, numbers, f.precision().unwrap_or(4));
                nest(f, &shown, 0, &mut texts.iter())?;
            }
        }
        write!(f, " {:?} on {}", self.meta, self.device())
    }
}

/// `None` stands for those left out.
fn positions(size: usize, total: usize) -> Vec<Option<usize>> {
    match total {
        0 => Vec::new(),
        _ if total <= MAX_PRINTED_IN_FULL || size <= 2 * EDGE => (0..size).map(Some).collect(),
        _ => (0..EDGE)
            .map(Some)
            .chain([None])
            .chain((size - EDGE..size).map(Some))
            .collect(),
    }
}

fn scalar(f: &mut fmt::Formatter, dtype: DType, number: Literal) -> fmt::Result {
    use fmt::Display;
    match (dtype, number) {
        (DType::Bool, Literal::Int(n)) => (n != 0).fmt(f),
        (_, Literal::Int(n)) => n.fmt(f),
        (DType::F64, Literal::Float(x)) => x.fmt(f),
        (_, Literal::Float(x)) => (x as f32).fmt(f),
    }
}

/// All in one width and one notation.
fn aligned(dtype: DType, numbers: &[Literal], decimals: usize) -> Vec<String> {
    let sizes = numbers.iter().map(|number| number.float().abs());
    let largest = sizes.filter(|size| size.is_finite()).fold(0.0, f64::max);
    let scientific = largest > 0.0 && !(1e-2..1e6).contains(&largest);
    let texts = Vec::from_iter(numbers.iter().map(|number| match *number {
        Literal::Int(n) if dtype == DType::Bool => (n != 0).to_string(),
        Literal::Int(n) => n.to_string(),
        Literal::Float(x) if scientific => format!("{x:.decimals$e}"),
        Literal::Float(x) => format!("{x:.decimals$}"),
    }));
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    texts.iter().map(|text| format!("{text:>width$}")).collect()
}

fn nest(
    f: &mut fmt::Formatter,
    shown: &[Vec<Option<usize>>],
    dim: usize,
    texts: &mut std::slice::Iter<String>,
) -> fmt::Result {
    let (inner, indent) = (shown.len() - 1 - dim, dim + 1);
    let in_line = (LINE / (texts.as_slice()[0].len() + 2)).max(1);
    f.write_str("[")?;
    for (count, position) in shown[dim].iter().enumerate() {
        match count {
            0 => {}
            _ if inner == 0 && count % in_line != 0 => f.write_str(", ")?,
            _ => write!(f, ",{}{:indent$}", "\n".repeat(inner.clamp(1, 2)), "")?,
        }
        match position {
            None => f.write_str("...")?,
            Some(_) if inner == 0 => {
                f.write_str(texts.next().expect("each shown element has a text"))?
            }
            Some(_) => nest(f, shown, dim + 1, texts)?,
        }
    }
    f.write_str("]")
}
