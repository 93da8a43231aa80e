//! Combining slices at indices by their maximum, minimum, mean or product.

use crate::{
    autodiff::Expr,
    dtype::DType,
    error::mistake,
    kernel::{Binary, Combine},
    shape::{Meta, Shape},
};

/// How [`index_reduce`](super::Ops::index_reduce) combines the values that meet at an index.
///
/// ```
/// use stepscope::prelude::*;
///
/// let (index, source) = (Tensor::from_vec(vec![0_i64, 2, 0], [3]), Tensor::from_vec(vec![4.0_f32, -1.0, 7.0], [3]));
/// let x = Tensor::ones([3]);
/// assert_eq!(x.index_reduce(0, &index, &source, Reduce::Max).to_vec::<f32>()?, [7.0, 1.0, 1.0]);
/// assert_eq!(x.index_reduce_without_self(0, &index, &source, Reduce::Mean).to_vec::<f32>()?, [5.5, 1.0, -1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The largest, or NaN if any is. Equal ones share the gradient.
    Max,
    /// The smallest, or NaN if any is. Equal ones share the gradient.
    Min,
    /// The mean, rounded down for integers.
    Mean,
    /// The product.
    Prod,
}

impl Reduce {
    pub(super) fn at<'r>(
        self,
        dim: usize,
        [x, indices, source]: [Expr<'r>; 3],
        with_self: bool,
    ) -> Expr<'r> {
        if source.dtype().category() > x.dtype().category() {
            mistake!("{:?} cannot be reduced into {:?}", source.meta(), x.meta());
        }
        let (shape, wide) = (x.shape(), x.cast(x.dtype().accumulator()));
        let source = source
            .require_shape(shape.splice(dim, 1, &indices.shape()))
            .cast(wide.dtype());
        // How many slices go to each place. It is pruned where nothing reads it.
        let zeros = x.recorder.zeros(Meta::new(&[shape[dim]], DType::I64));
        let along = (0..shape.len()).map(|own| if own == dim { shape[dim] } else { 1 });
        let counts = zeros
            .index_add(0, indices, zeros.integer(1))
            .reshape(Shape::from_iter(along));
        let base = match with_self {
            true => wide,
            false => counts
                .equals(counts.integer(0))
                .select(wide, self.neutral(wide)),
        };
        let reduced = match self {
            Reduce::Max => base.index_combine(Combine::Max, dim, indices, source),
            Reduce::Min => base.index_combine(Combine::Min, dim, indices, source),
            Reduce::Prod
                if base.dtype().is_float() && (base.is_tracked() || source.is_tracked()) =>
            {
                product_with_zeros(base, dim, indices, source)
            }
            Reduce::Prod => base.index_combine(Combine::Product, dim, indices, source),
            Reduce::Mean => {
                let join = if with_self { Binary::Add } else { Binary::Max };
                let divide = if base.dtype().is_float() {
                    Binary::Div
                } else {
                    Binary::IntDiv
                };
                let terms = counts.binary(join, counts.integer(1));
                base.index_add(dim, indices, source).binary(divide, terms)
            }
        };
        reduced.cast(x.dtype())
    }

    /// The number that changes no result, to go with `x`.
    fn neutral(self, x: Expr) -> Expr {
        match (self, x.dtype().is_float()) {
            (Reduce::Max, true) => x.number(f64::NEG_INFINITY),
            (Reduce::Min, true) => x.number(f64::INFINITY),
            (Reduce::Max, false) => x.integer(i64::MIN),
            (Reduce::Min, false) => x.integer(i64::MAX),
            (Reduce::Mean, _) => x.integer(0),
            (Reduce::Prod, _) => x.integer(1),
        }
    }
}

/// The kernel's gradient divides by each factor, so the zeros are multiplied apart: a lone one is
/// their sum, and two are `((a + b)² - a² - b²) / 2`. With more, first and second derivatives vanish.
fn product_with_zeros<'r>(
    base: Expr<'r>,
    dim: usize,
    indices: Expr<'r>,
    source: Expr<'r>,
) -> Expr<'r> {
    let is = |x: Expr<'r>, number| x.equals(x.number(number));
    let total = |[own, given]: [Expr<'r>; 2]| own.index_add(dim, indices, given);
    let [own, given] = [base, source].map(|x| x.unless(is(x, 0.0), 1.0));
    let zeros = [base, source].map(|x| is(x, 0.0).select(x, x.number(0.0)));
    let count = total([base, source].map(|x| is(x, 0.0).cast(x.dtype())));
    let sum = total(zeros);
    let pair = (sum * sum - total(zeros.map(|x| x * x))) * 0.5;
    let factor = is(count, 1.0).select(sum, pair).unless(is(count, 0.0), 1.0);
    let factor = factor.unless(count.number(2.0).below(count), 0.0);
    own.index_combine(Combine::Product, dim, indices, given) * factor
}
