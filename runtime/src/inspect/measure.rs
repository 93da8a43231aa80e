//! Reducing values to a few numbers on their device, and those to statistics on the host.

use smallvec::smallvec;

use super::Statistics;
use crate::{
    autodiff::Expr,
    dtype::DType,
    kernel::Kernel,
    shape::Meta,
    step::{ToArgument, Var},
    tensor::Tensor,
};

/// A row of [`Kernel::Measure`].
pub(super) type Piece = [f64; 4];

/// How many pieces a value of so many elements is measured in.
pub(super) fn pieces(count: usize) -> usize {
    (count >> 14).clamp(1, 512)
}

/// The pieces of all the values, in order, if there are any.
#[track_caller]
pub(super) fn measure(values: &[&Var]) -> Option<Tensor> {
    let arguments = Vec::from_iter(values.iter().map(|value| value.argument()));
    let all = values
        .first()?
        .step()
        .record("measure", &arguments, &mut |recording, values| {
            let rows = Vec::from_iter(values.iter().map(|value| {
                let (value, pieces) = (value.untracked(), pieces(value.numel()));
                let value = if value.dtype().is_float() {
                    value
                } else {
                    value.cast(DType::F64)
                };
                let rows = Meta::new(&[pieces, 4], DType::F64);
                recording
                    .recorder
                    .launch(Kernel::Measure { pieces }, &[value], &[rows])[0]
            }));
            smallvec![Expr::cat(&rows, 0)]
        });
    Some(all[0].detach())
}

/// Of a value with `count` elements.
pub(super) fn statistics(count: usize, pieces: &[Piece]) -> Statistics {
    let total = |term: &dyn Fn(&Piece) -> f64| pieces.iter().map(term).sum::<f64>();
    let finite = total(&|[finite, ..]| *finite);
    let mean = total(&|[finite, mean, ..]| finite * mean) / finite.max(1.0);
    let squares = total(&|[finite, own, squares, _]| squares + finite * (own - mean).powi(2));
    Statistics {
        mean,
        std: (squares / finite.max(1.0)).sqrt(),
        largest: pieces
            .iter()
            .map(|[.., largest]| *largest)
            .fold(0.0, f64::max),
        non_finite: (count as f64 - finite) / count.max(1) as f64,
    }
}
