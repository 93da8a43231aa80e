//! The kernels that every back end implements, as plain data. Their docs are the contract.
//!
//! Every argument is dense and row-major. Kernels carry
//! their own geometry, which the code that records them has checked. Any size may be
//! zero. "Float" means bf16, f32 or f64; arithmetic on bf16 is done in f32, and "wide" is f64 for
//! f64 arguments and f32 for the other floats.
//!
//! A kernel that meets an index out of range raises a fault, and stays within its
//! operands. After a fault or a failed [`Kernel::Check`], the program's changes are
//! cancelled: kernels that change state do nothing.
//!
//! [`Kernel::signature`] gives each kernel's operands by role.

mod access;
mod attention;
mod call;
mod collective;
mod convolution;
mod fp8;
mod grouped;
mod map;
mod matmul;
mod packed;
mod prepared;
mod report;
mod requirement;
mod resample;
mod scalar;
mod signature;
mod stages;

use std::{ops::Range, sync::Arc};

pub use access::{Access, Domain, Sizes};
pub use attention::{Attention, Bias, HeadLayout, Span, Spans};
pub use call::{Arg, Call};
pub use collective::{Collective, Exchange, share};
pub use convolution::{Convolution, Side, Sweep, Walk};
pub use fp8::{Fp8, Quantize};
pub use grouped::Grouped;
pub use map::{Fused, Instruction, Map, Op, Register, When};
pub use matmul::{Factor, Matmul, Rounding};
pub use packed::{NF4, Packed, Quantization};
pub use prepared::Prepared;
pub use report::{Cancelled, REPORTS, Report, Start};
pub use requirement::Requirement;
pub use resample::{Blend, Line, Repeat, Resample, Run};
pub use scalar::{Binary, Scalar, Unary};
pub use signature::{Effect, Port, Reuse, Role};
pub use stages::{Selection, Stages, selected};

use crate::shape::{MAX_RANK, Shape};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Fused(Arc<Fused>),
    /// `base [outer, len, inner], indices, part [outer, picks, inner]` gives `base`, in place, with
    /// `part` added at the indices. Both are f32, f64 or i64, or `base` is f32 and `part` bf16.
    ScatterAdd(Lookup),
    /// As `ScatterAdd` of values of one type, but it combines them in another way.
    ScatterReduce(Combine, Lookup),
    Sort(Sort),
    /// f32, f64 or i64 `[rows, width]` gives each row's running sums.
    RunningSum {
        rows: usize,
        width: usize,
    },
    Matmul(Arc<Matmul>),
    Grouped(Arc<Grouped>),
    /// Only a back end that has fp8 is given one.
    Quantize(Arc<Quantize>),
    Convolution(Arc<Convolution>),
    Resample(Arc<Resample>),
    /// `x, weight?, bias?` gives `y` in `x`'s type, and wide `statistics [rows, 2]`: each row's
    /// mean (zero unless centred) and `1 / sqrt(variance + eps)`. `weight` and `bias` are wide.
    /// If `x` is f32, `y` may be bf16.
    Norm(Norm),
    /// `x, statistics, dy, weight?, addend?` gives `dx + addend` in the type that `x`, `dy` and
    /// `addend` share, then wide `dweight?` and `dbias?`. `dx` may overwrite `dy` or `addend`.
    NormGrad {
        norm: Norm,
        addend: bool,
        /// The last output is the f32 sum of each column of `dx`, or of its rounded copy if it has one.
        summed: bool,
    },
    /// Float `logits [rows, classes]` and i64 `targets [rows]` give wide `losses [rows]` and
    /// `log_sum_exp [rows]`.
    CrossEntropy(CrossEntropy),
    /// `logits, targets, log_sum_exp` and wide `dlosses [rows]` give `dlogits` in the type of
    /// `logits`, which it may overwrite.
    CrossEntropyGrad(CrossEntropy),
    /// `logits, targets, dlosses` gives `dlogits, losses, log_sum_exp`, as those two do.
    CrossEntropyWithGrad(CrossEntropy),
    /// `sources.., masks..` gives `out` and its statistics.
    Attention(Arc<Attention>),
    /// `sources.., masks.., out, statistics, dout` gives each source's gradient, laid out as the
    /// source is and zero wherever no view reaches. `dout` is laid out as `out`.
    AttentionGrad(Arc<Attention>),
    /// The same inputs give the wide gradient of the bias, `[batch, heads, rows, keys]`, for these
    /// queries. The first is a multiple of 64.
    AttentionBiasGrad(Arc<Attention>, Range<usize>),
    AttentionSpans(Spans),
    /// `key` gives bool `[batch, heads, queries, keys]`: the weights that dropout keeps.
    AttentionKeep(Arc<Attention>),
    /// Any number of f32 or f64 values give the f64 sum of all their squares.
    SquareSum,
    /// A float value, cut into so many pieces of `len.div_ceil(pieces)`, gives f64 `[pieces, 4]`. Of each
    /// piece's finite elements: their count, mean, sum of squared deviations and largest magnitude.
    Measure {
        pieces: usize,
    },
    /// f64 numbers stay as they are, in place. If the first fails the check, changes are cancelled.
    Check(Check),
    /// f64 numbers stay as they are, in place, unless changes are cancelled. The first then says
    /// why, for [`Check::Ranks`]: NaN for a bad index or value, `-inf` for [`Check::Fail`], `inf` for a skip.
    Cancellation,
    /// The queue runs these through the device's peers, so no back end is given one.
    Collective(Collective),
    Foreign(Arc<Foreign>),
    /// Copies a value to or from far memory. Later kernels that touch neither need not wait for it.
    Transfer,
    Unpack(Packed),
}

/// What a number that is not finite means, or for `Unmet` one that is not zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Check {
    Fail,
    /// No fault is raised.
    Skip,
    /// It is the sum of the ranks' [`Kernel::Cancellation`]s, and this rank does as they do.
    Ranks,
    /// It counts the values that an op cannot take, which are a fault as a bad index is.
    Unmet(Requirement),
}

/// A user's CUDA kernel, which only that back end runs. It takes the address of each input, that of
/// its one output, and then `arguments`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Foreign {
    pub source: &'static str,
    pub name: &'static str,
    pub blocks: [usize; 3],
    pub threads: usize,
    pub arguments: Vec<u64>,
}

/// A float attribute, compared by its bits so that kernels can be keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Real(u64);

impl Real {
    pub fn new(value: f64) -> Self {
        Real(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// A value seen as `[outer, len, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Axis {
    pub fn of(shape: &Shape, dim: usize) -> Self {
        let (outer, len, inner) = shape.around(dim);
        Axis { outer, len, inner }
    }

    pub fn numel(&self) -> usize {
        self.outer * self.len * self.inner
    }
}

/// All but `Sum` have at least one term. A NaN wins over any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Gives the accumulator type: f32 for bf16. Long sums are taken in blocks, for accuracy.
    Sum,
    Max,
    Min,
}

/// The elements at `offset + index · strides` for each index into `shape`. A stride may be
/// negative. Elements may coincide in a slice, but not in a paste.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub shape: Shape,
    pub offset: usize,
    pub strides: [isize; MAX_RANK],
    /// It is a [`Window::channels_first`], which says that its program works on images.
    pub is_of_image: bool,
}

impl Window {
    /// From each dimension's size and stride, the outermost first.
    pub fn new(offset: usize, dims: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut strides = [0; MAX_RANK];
        let size = |(dim, (size, stride))| {
            strides[usize::min(dim, MAX_RANK - 1)] = stride;
            size
        };
        let shape = dims.into_iter().enumerate().map(size).collect();
        Window::with_strides(shape, offset, strides)
    }

    pub fn with_strides(shape: Shape, offset: usize, strides: [isize; MAX_RANK]) -> Self {
        Window {
            shape,
            offset,
            strides,
            is_of_image: false,
        }
    }

    /// Gives `[batch, channels, plane]` of a value that is `[batch, plane, channels]`.
    pub fn channels_first([batch, channels, plane]: [usize; 3]) -> Self {
        let [item, pixel] = [channels * plane, channels].map(|stride| stride as isize);
        Window {
            is_of_image: true,
            ..Window::new(0, [(batch, item), (channels, 1), (plane, pixel)])
        }
    }
}

/// Indices along an axis. They are i64, and valid in `0..len`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub axis: Axis,
    pub picks: usize,
    /// The indices are `[outer, picks, inner]` if so, and otherwise `[picks]`.
    pub per_element: bool,
}

/// A NaN wins over any number, and a product of integers wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    Max,
    Min,
    Product,
}

/// A float or i64 `[rows, width]` gives i64 `[rows, kept]`: the positions of each row's first `kept`
/// elements in sorted order. Equal elements keep their order, and NaN is above every number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub rows: usize,
    pub width: usize,
    pub kept: usize,
    pub descending: bool,
}

/// Layer norm of a float `[rows, width]`, or RMS norm if it is not centred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    pub rows: usize,
    pub width: usize,
    pub eps: Real,
    pub centred: bool,
    pub weight: bool,
    pub bias: bool,
    /// The kernel's first output is f32, and a last one is its copy in bf16.
    pub rounded: bool,
}

impl Norm {
    /// Of a gradient that sums its columns.
    pub const MAX_SUMMED_WIDTH: usize = 2048;
}

/// A row's loss is `log_sum_exp - (1 - smoothing) * logits[target] - smoothing * mean(logits)`,
/// without the last term when `smoothing` is zero, so that other logits may be `-inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CrossEntropy {
    pub rows: usize,
    pub classes: usize,
    /// Rows with this target have zero loss and zero gradient.
    pub ignored: Option<i64>,
    pub smoothing: Real,
}
