//! Between a tile of points and the tile of their rows: reducing one way, and spreading the other.
//!
//! A running total has eight bytes, whatever its terms are: f64 for floats, and i64 for i64.

use bytemuck::Pod;

use crate::{
    cpu::{
        simd::{fold, vectorized},
        span::Span,
    },
    dtype::DType,
    kernel::{Axis, Reduction},
};

trait Term: Pod + PartialOrd {
    type Total: Term<Total = Self::Total>;
    const EXTREMES: [Self; 2];

    fn add(self, other: Self) -> Self;
    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
}

macro_rules! terms {
    ($($t:ty: $total:ty, $extremes:expr, $add:expr;)*) => {$(
        impl Term for $t {
            type Total = $total;
            const EXTREMES: [Self; 2] = $extremes;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            #[inline(always)]
            fn widen(self) -> $total {
                self.into()
            }

            #[inline(always)]
            fn narrow(total: $total) -> Self {
                total as $t
            }
        }
    )*};
}
terms! {
    f32: f64, [f32::NEG_INFINITY, f32::INFINITY], std::ops::Add::add;
    f64: f64, [f64::NEG_INFINITY, f64::INFINITY], std::ops::Add::add;
    i64: i64, [i64::MIN, i64::MAX], i64::wrapping_add;
}

/// Calls a generic function with the type that holds a register of `dtype`.
macro_rules! with_term {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::Bf16 | DType::F32 => $function::<f32>($($argument),*),
            DType::F64 => $function::<f64>($($argument),*),
            DType::I64 => $function::<i64>($($argument),*),
            other => unreachable!("reduction of {other}"),
        }
    };
}

fn identity<T: Term>(reduction: Reduction) -> T {
    match reduction {
        Reduction::Sum => T::zeroed(),
        Reduction::Max => T::EXTREMES[0],
        Reduction::Min => T::EXTREMES[1],
    }
}

#[inline(always)]
fn extreme<T: Term, const MAX: bool>(best: T, new: T) -> T {
    let beats = if MAX { new > best } else { new < best };
    if beats | new.partial_cmp(&new).is_none() {
        new
    } else {
        best
    }
}

/// The running totals of one reduction, for the rows of a tile.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub reduction: Reduction,
    /// That of the terms.
    pub dtype: DType,
    pub address: u64,
    pub rows: usize,
}

/// All the methods' addresses are of live tiles that nothing else is using, of the stated types.
impl Totals {
    pub unsafe fn clear(self) {
        unsafe fn typed<T: Term>(own: Totals) {
            // SAFETY: passed on from the caller.
            unsafe { own.all::<T>() }.fill(identity(own.reduction));
        }
        // SAFETY: passed on from the caller.
        unsafe { with_term!(self.dtype, typed(self)) }
    }

    /// Takes in a tile of terms with this geometry.
    pub unsafe fn add(self, terms: u64, tile: Axis) {
        unsafe fn typed<T: Term>(own: Totals, terms: u64, tile: Axis) {
            // SAFETY: passed on from the caller.
            let (totals, terms) =
                unsafe { (own.all::<T>(), Span::<T>::new(terms, tile.numel()).all()) };
            let start = identity(own.reduction);
            match own.reduction {
                Reduction::Sum => accumulate(totals, terms, tile, start, T::add, Term::add),
                Reduction::Max => accumulate(
                    totals,
                    terms,
                    tile,
                    start,
                    extreme::<_, true>,
                    extreme::<_, true>,
                ),
                Reduction::Min => accumulate(
                    totals,
                    terms,
                    tile,
                    start,
                    extreme::<_, false>,
                    extreme::<_, false>,
                ),
            }
        }
        // SAFETY: passed on from the caller.
        unsafe { with_term!(self.dtype, typed(self, terms, tile)) }
    }

    /// Takes in other totals of the same rows.
    pub unsafe fn add_totals(self, others: u64) {
        let dtype = if self.dtype.is_float() {
            DType::F64
        } else {
            DType::I64
        };
        let tile = Axis {
            outer: 1,
            len: 1,
            inner: self.rows,
        };
        // SAFETY: passed on from the caller.
        unsafe { Totals { dtype, ..self }.add(others, tile) }
    }

    /// Writes the results to a register's tile.
    pub unsafe fn finish(self, to: u64) {
        unsafe fn typed<T: Term>(own: Totals, to: u64) {
            // SAFETY: passed on from the caller.
            let (totals, to) =
                unsafe { (own.all::<T>(), Span::new(to, own.rows).write(0, own.rows)) };
            for (out, total) in to.iter_mut().zip(totals) {
                *out = T::narrow(*total);
            }
        }
        // SAFETY: passed on from the caller.
        unsafe { with_term!(self.dtype, typed(self, to)) }
    }

    unsafe fn all<'a, T: Term>(self) -> &'a mut [T::Total] {
        // SAFETY: passed on from the caller.
        unsafe { Span::new(self.address, self.rows).write(0, self.rows) }
    }
}

#[inline(always)]
fn accumulate<T: Term>(
    totals: &mut [T::Total],
    terms: &[T],
    Axis { len, inner, .. }: Axis,
    start: T,
    combine: impl Fn(T, T) -> T + Copy,
    combine_totals: impl Fn(T::Total, T::Total) -> T::Total + Copy,
) {
    vectorized!(if inner == 1 {
        for (total, row) in totals.iter_mut().zip(terms.chunks_exact(len)) {
            *total = combine_totals(*total, fold(row, start, |term| term, combine).widen());
        }
    } else {
        for (totals, slab) in totals
            .chunks_exact_mut(inner)
            .zip(terms.chunks_exact(len * inner))
        {
            for line in slab.chunks_exact(inner) {
                for (total, term) in totals.iter_mut().zip(line) {
                    *total = combine_totals(*total, term.widen());
                }
            }
        }
    })
}

/// Gives each point of a tile with this geometry its row's element.
///
/// # Safety
/// Both are live tiles of this type that nothing else is using.
pub(super) unsafe fn spread<T: Pod>(from: u64, to: u64, tile: Axis) {
    let Axis { outer, len, inner } = tile;
    // SAFETY: passed on from the caller.
    let (rows, points) = unsafe {
        let points = Span::<T>::new(to, tile.numel()).write(0, tile.numel());
        (Span::<T>::new(from, outer * inner).all(), points)
    };
    vectorized!(for (own, slab) in rows
        .chunks_exact(inner)
        .zip(points.chunks_exact_mut(len * inner))
    {
        match inner {
            1 => slab.fill(own[0]),
            _ => slab
                .chunks_exact_mut(inner)
                .for_each(|line| line.copy_from_slice(own)),
        }
    })
}
