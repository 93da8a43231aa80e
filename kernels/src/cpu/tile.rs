//! The product of two blocks that are already in cache: the core of matmul, convolution and attention.

use std::{ops::Range, ptr};

use super::{
    float::Float,
    simd::{Level, level},
};

/// Rows of the result that are held in registers at once.
pub(super) const STRIP: usize = 6;
/// Rows of `b` must be readable up to a multiple of this many bytes, the widest vector.
const VECTOR_BYTES: usize = 64;

/// Multiply-adds that take as long as one cheap operation on an element in memory.
pub(super) const SPEED: usize = 8;

/// `range` in steps of `size`.
pub(super) fn blocks(
    range: &Range<usize>,
    size: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let (mut start, end) = (range.start, range.end);
    std::iter::from_fn(move || {
        let block = start..end.min(start.saturating_add(size));
        start = block.end;
        (!block.is_empty()).then_some(block)
    })
}

/// `len` elements of this size, rounded up to whole vectors.
pub(super) const fn padded(len: usize, element_size: usize) -> usize {
    (len * element_size).next_multiple_of(VECTOR_BYTES) / element_size
}

/// The columns of the result that are held in registers at once.
pub(super) fn panel<T>() -> usize {
    let bytes = match level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => 4 * 64,
        _ => 64,
    };
    bytes / size_of::<T>()
}

/// `c [m, n] = a [m, k] · b [k, n] + bias + addend`. Strides count elements.
#[derive(Clone, Copy)]
pub(super) struct Product<T> {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Element `(i, p)` is at `i / STRIP * a_strip + i % STRIP * a_row + p * a_step`.
    pub a: *const T,
    pub a_strip: usize,
    pub a_row: usize,
    pub a_step: usize,
    /// Element `(p, j)` is at `j / panel * b_panel + j % panel + p * b_step`. Rows are [`padded`].
    pub b: *const T,
    pub b_panel: usize,
    pub b_step: usize,
    pub c: *mut T,
    pub c_row: usize,
    /// One row, or null.
    pub bias: *const T,
    /// Null, or laid out as `c`, which it may be.
    pub addend: *const T,
}

impl<T: Float> Product<T> {
    /// `c = a · b` for plain matrices, each given with its strides.
    pub fn new(
        [m, n, k]: [usize; 3],
        (a, a_row, a_step): (*const T, usize, usize),
        (b, b_step): (*const T, usize),
        (c, c_row): (*mut T, usize),
    ) -> Self {
        Product {
            m,
            n,
            k,
            a,
            a_strip: STRIP * a_row,
            a_row,
            a_step,
            b,
            b_panel: panel::<T>(),
            b_step,
            c,
            c_row,
            bias: ptr::null(),
            addend: ptr::null(),
        }
    }

    /// Adds to what `c` holds, if `adds`.
    pub fn adding(self, adds: bool) -> Self {
        let addend = if adds { self.c } else { self.addend };
        Product { addend, ..self }
    }

    /// # Safety
    /// Every element named by the fields is live, and nothing else touches those of `c`.
    pub unsafe fn run(&self) {
        let erased = ptr::from_ref(self);
        // SAFETY: the two float types differ in size, so each cast is to `T` itself.
        unsafe {
            match size_of::<T>() {
                4 => multiply_f32(&*erased.cast()),
                _ => multiply_f64(&*erased.cast()),
            }
        }
    }
}

/// A register of floats. Every method needs the processor to have the type's instructions.
trait Vector: Copy {
    type Element: Float;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Element>();

    unsafe fn splat(value: Self::Element) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

macro_rules! implement_vector {
    ($vector:ty, $element:ty, $splat:ident, $add:ident, |$sum:ident, $a:ident, $b:ident| $add_product:expr) => {
        // Baseline intrinsics are safe to call on some targets.
        #[allow(unused_unsafe)]
        impl Vector for $vector {
            type Element = $element;

            #[inline(always)]
            unsafe fn splat(value: $element) -> Self {
                // SAFETY: the caller vouches for the instructions.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: the caller vouches for the instructions.
                unsafe { $add(self, other) }
            }

            #[inline(always)]
            unsafe fn add_product(self, $a: Self, $b: Self) -> Self {
                let $sum = self;
                // SAFETY: the caller vouches for the instructions.
                unsafe { $add_product }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod native {
    pub(super) use std::arch::x86_64::*;

    use super::Vector;

    pub(super) type F32s = __m128;
    pub(super) type F64s = __m128d;
    pub(super) const VECTORS: usize = 2;

    implement_vector!(
        __m128,
        f32,
        _mm_set1_ps,
        _mm_add_ps,
        |sum, a, b| _mm_add_ps(sum, _mm_mul_ps(a, b))
    );
    implement_vector!(__m128d, f64, _mm_set1_pd, _mm_add_pd, |sum, a, b| {
        _mm_add_pd(sum, _mm_mul_pd(a, b))
    });
    implement_vector!(__m256, f32, _mm256_set1_ps, _mm256_add_ps, |sum, a, b| {
        _mm256_fmadd_ps(a, b, sum)
    });
    implement_vector!(__m256d, f64, _mm256_set1_pd, _mm256_add_pd, |sum, a, b| {
        _mm256_fmadd_pd(a, b, sum)
    });
    implement_vector!(__m512, f32, _mm512_set1_ps, _mm512_add_ps, |sum, a, b| {
        _mm512_fmadd_ps(a, b, sum)
    });
    implement_vector!(__m512d, f64, _mm512_set1_pd, _mm512_add_pd, |sum, a, b| {
        _mm512_fmadd_pd(a, b, sum)
    });
}

#[cfg(target_arch = "aarch64")]
mod native {
    use std::arch::aarch64::*;

    use super::Vector;

    pub(super) type F32s = float32x4_t;
    pub(super) type F64s = float64x2_t;
    pub(super) const VECTORS: usize = 4;

    implement_vector!(F32s, f32, vdupq_n_f32, vaddq_f32, |sum, a, b| vfmaq_f32(
        sum, a, b
    ));
    implement_vector!(F64s, f64, vdupq_n_f64, vaddq_f64, |sum, a, b| vfmaq_f64(
        sum, a, b
    ));
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod native {
    use std::{convert::identity, ops::Add};

    use super::Vector;

    pub(super) type F32s = f32;
    pub(super) type F64s = f64;
    pub(super) const VECTORS: usize = 4;

    fn add<T: Add<Output = T>>(a: T, b: T) -> T {
        a + b
    }

    implement_vector!(f32, f32, identity, add, |sum, a, b| sum + a * b);
    implement_vector!(f64, f64, identity, add, |sum, a, b| sum + a * b);
}

macro_rules! multipliers {
    ($name:ident, $element:ty, $baseline:ident, $avx2:ident, $avx512:ident) => {
        /// # Safety
        /// As for [`Product::run`].
        unsafe fn $name(product: &Product<$element>) {
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            unsafe fn avx2(product: &Product<$element>) {
                // SAFETY: passed on from the caller.
                unsafe { multiply::<native::$avx2, 2>(product) }
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f")]
            unsafe fn avx512(product: &Product<$element>) {
                // SAFETY: passed on from the caller.
                unsafe { multiply::<native::$avx512, 4>(product) }
            }

            // SAFETY: passed on from the caller, and the processor has its level's instructions.
            unsafe {
                match level() {
                    Level::Baseline => multiply::<native::$baseline, { native::VECTORS }>(product),
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx2 => avx2(product),
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx512 => avx512(product),
                }
            }
        }
    };
}
multipliers!(multiply_f32, f32, F32s, __m256, __m512);
multipliers!(multiply_f64, f64, F64s, __m256d, __m512d);

/// Keeps a strip of `a` in the first cache while `b` streams past, up to `VECTORS` at a time.
#[inline(always)]
unsafe fn multiply<V: Vector, const VECTORS: usize>(product: &Product<V::Element>) {
    let panel = panel::<V::Element>();
    let mut row = 0;
    while row < product.m {
        let rows = [STRIP, 4, 2, 1]
            .into_iter()
            .find(|&rows| rows <= product.m - row)
            .unwrap_or(1);
        let a = product
            .a
            .wrapping_add(row / STRIP * product.a_strip + row % STRIP * product.a_row);
        let (mut column, mut panel_start, mut b_panel) = (0, 0, product.b);
        while column < product.n {
            if column == panel_start + panel {
                (panel_start, b_panel) = (column, b_panel.wrapping_add(product.b_panel));
            }
            let b = b_panel.wrapping_add(column - panel_start);
            macro_rules! with_rows {
                ($vectors:literal) => {
                    match rows {
                        STRIP => registers::<V, STRIP, $vectors>(product, a, b, row, column),
                        4 => registers::<V, 4, $vectors>(product, a, b, row, column),
                        2 => registers::<V, 2, $vectors>(product, a, b, row, column),
                        _ => registers::<V, 1, $vectors>(product, a, b, row, column),
                    }
                };
            }
            // SAFETY: these rows exist, and these vectors lie within one panel's padded rows.
            column += unsafe {
                match (product.n - column).div_ceil(V::LANES) {
                    4.. if VECTORS == 4 => with_rows!(4),
                    2.. => with_rows!(2),
                    _ => with_rows!(1),
                }
            };
        }
        row += rows;
    }
}

/// Computes `ROWS` by `VECTORS` registers of the result, and returns how many columns that is.
#[inline(always)]
unsafe fn registers<V: Vector, const ROWS: usize, const VECTORS: usize>(
    product: &Product<V::Element>,
    mut a: *const V::Element,
    mut b: *const V::Element,
    row: usize,
    column: usize,
) -> usize {
    let Product {
        n,
        k,
        a_row,
        a_step,
        b_step,
        c,
        c_row,
        bias,
        addend,
        ..
    } = *product;
    let (width, corner) = (VECTORS * V::LANES, row * c_row + column);
    // SAFETY: passed on from `Product::run`; columns past `n` are read from `b` alone.
    unsafe {
        let load =
            |from: *const V::Element, vector: usize| from.cast::<V>().add(vector).read_unaligned();
        for i in 0..ROWS {
            for byte in (0..VECTORS * size_of::<V>()).step_by(64) {
                prefetch(c.wrapping_add(corner + i * c_row).wrapping_byte_add(byte));
            }
        }
        let mut sums = [[V::splat(Float::ZERO); VECTORS]; ROWS];
        macro_rules! step {
            () => {
                for (i, sums) in sums.iter_mut().enumerate() {
                    let left = V::splat(*a.add(i * a_row));
                    for (j, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.add_product(left, load(b, j));
                    }
                }
                (a, b) = (a.wrapping_add(a_step), b.wrapping_add(b_step));
            };
        }
        for _ in 0..k / 2 {
            step!();
            step!();
        }
        if k % 2 == 1 {
            step!();
        }
        let _ = (a, b);

        if column + width > n {
            let spilled = sums;
            finish_edge(product, spilled.as_ptr().cast(), ROWS, width, row, column);
            return width;
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, mut sum) in sums.into_iter().enumerate() {
                if !bias.is_null() {
                    sum = sum.add(load(bias.add(column), j));
                }
                if !addend.is_null() {
                    sum = sum.add(load(addend.add(corner + i * c_row), j));
                }
                c.add(corner + i * c_row)
                    .cast::<V>()
                    .add(j)
                    .write_unaligned(sum);
            }
        }
    }
    width
}

/// Stores those of `sums [rows, width]` that are left of the result's edge.
#[inline(never)]
unsafe fn finish_edge<T: Float>(
    product: &Product<T>,
    sums: *const T,
    rows: usize,
    width: usize,
    row: usize,
    column: usize,
) {
    for i in 0..rows {
        for j in column..product.n {
            let at = (row + i) * product.c_row + j;
            // SAFETY: the element is within the result.
            unsafe {
                let mut sum = *sums.add(i * width + j - column);
                if !product.bias.is_null() {
                    sum += *product.bias.add(j);
                }
                if !product.addend.is_null() {
                    sum += *product.addend.add(at);
                }
                *product.c.add(at) = sum;
            }
        }
    }
}

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    // SAFETY: SSE is part of the baseline, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        native::_mm_prefetch::<{ native::_MM_HINT_T0 }>(_address.cast())
    }
}
