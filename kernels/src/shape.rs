//! Shapes of dense, row-major values, and the dimension arguments that users write.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
};

use crate::{
    dtype::{DType, Literal, Number},
    mistake,
};

pub const MAX_RANK: usize = 8;

/// More than any device holds, and few enough that byte counts and their sums cannot overflow.
const MAX_ELEMENTS: usize = 1 << (usize::BITS - 14);

/// Sizes, outermost first. Entries past the rank are zero.
#[derive(Clone, Copy, Eq)]
pub struct Shape {
    sizes: [usize; MAX_RANK],
    /// The number of elements, above a byte for the rank.
    summary: u64,
}

impl Shape {
    pub const SCALAR: Shape = Shape {
        sizes: [0; MAX_RANK],
        summary: 1 << u8::BITS,
    };

    #[inline]
    pub fn new(sizes: &[usize]) -> Self {
        sizes.iter().copied().collect()
    }

    /// For sizes that come from a file.
    pub fn checked(sizes: &[usize]) -> Result<Self, String> {
        Shape::within_bounds(sizes.iter().copied()).map_err(|sizes| fault(&sizes))
    }

    /// The error has the sizes, or as many as are worth showing.
    #[inline]
    fn within_bounds(mut given: impl Iterator<Item = usize>) -> Result<Self, Vec<usize>> {
        let (mut sizes, mut rank) = ([0; MAX_RANK], 0);
        let (mut extent, mut numel) = (1_usize, 1_usize);
        while let Some(size) = given.next() {
            let Some(place) = sizes.get_mut(rank) else {
                let all = sizes.into_iter().chain([size]).chain(given);
                return Err(all.take(4 * MAX_RANK).collect());
            };
            (*place, rank) = (size, rank + 1);
            (extent, numel) = (extent.saturating_mul(size.max(1)), numel.wrapping_mul(size));
        }
        if extent > MAX_ELEMENTS {
            return Err(sizes[..rank].to_vec());
        }
        let summary = (numel as u64) << u8::BITS | rank as u64;
        Ok(Shape { sizes, summary })
    }

    #[inline]
    pub fn numel(&self) -> usize {
        (self.summary >> u8::BITS) as usize
    }

    /// Elements between neighbours along each dimension.
    #[inline]
    pub fn strides(&self) -> [isize; MAX_RANK] {
        let mut strides = [0; MAX_RANK];
        let mut stride = 1;
        for dim in (0..self.len()).rev() {
            strides[dim] = stride;
            stride *= self[dim] as isize;
        }
        strides
    }

    /// This shape with `removed` dimensions from `dim` on replaced by `inserted`.
    pub fn splice(&self, dim: usize, removed: usize, inserted: &[usize]) -> Shape {
        let sizes = self[..dim]
            .iter()
            .chain(inserted)
            .chain(&self[dim + removed..]);
        sizes.copied().collect()
    }

    #[inline]
    pub fn with(&self, dim: usize, size: usize) -> Shape {
        self.splice(dim, 1, &[size])
    }

    /// The products of the sizes before `dim`, at it and after it.
    #[inline]
    pub fn around(&self, dim: usize) -> (usize, usize, usize) {
        let product = |sizes: &[usize]| sizes.iter().product();
        (product(&self[..dim]), self[dim], product(&self[dim + 1..]))
    }

    /// The size that is `back` places from the innermost, or 1 if there is none.
    #[inline]
    pub fn size_from_end(&self, back: usize) -> usize {
        self.iter().rev().nth(back).copied().unwrap_or(1)
    }

    /// The shape that both stretch to by NumPy's rule, if there is one.
    pub fn broadcast(&self, other: &Shape) -> Option<Shape> {
        if self == other || other.is_empty() {
            return Some(*self);
        }
        (0..self.len().max(other.len()))
            .rev()
            .map(
                |back| match (self.size_from_end(back), other.size_from_end(back)) {
                    (1, size) | (size, 1) => Some(size),
                    (a, b) => (a == b).then_some(a),
                },
            )
            .collect()
    }

    /// The position of a dimension that may count from the end.
    #[inline]
    pub fn dim(&self, dim: i64) -> usize {
        self.position(dim, self.len())
    }

    /// Where a new dimension goes, which may be after the last.
    pub fn new_dim(&self, dim: i64) -> usize {
        self.position(dim, self.len() + 1)
    }

    fn position(&self, dim: i64, count: usize) -> usize {
        let position = if dim < 0 { dim + count as i64 } else { dim };
        if !(0..count as i64).contains(&position) {
            mistake!("dimension {dim} is out of range for shape {self:?}");
        }
        position as usize
    }
}

#[cold]
fn fault(sizes: &[usize]) -> String {
    match sizes.len() > MAX_RANK {
        true => format!("shape {sizes:?} has more than {MAX_RANK} dimensions"),
        false => format!("shape {sizes:?} has more than {MAX_ELEMENTS} elements"),
    }
}

impl Default for Shape {
    fn default() -> Self {
        Shape::SCALAR
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.sizes[..usize::from(self.summary as u8)]
    }
}

impl FromIterator<usize> for Shape {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(sizes: I) -> Self {
        Shape::within_bounds(sizes.into_iter())
            .unwrap_or_else(|sizes| mistake!("{}", fault(&sizes)))
    }
}

// Every operand of a step is compared, and most have so few dimensions that the summary says all.
impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.summary == other.summary
            && (self.len() < 2
                || self.sizes[..4] == other.sizes[..4]
                    && (self.len() <= 4 || self.sizes[4..] == other.sizes[4..]))
    }
}

impl Hash for Shape {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.iter().for_each(|size| state.write_usize(*size));
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.deref())
    }
}

/// All that is known of a value before it is computed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Meta {
    pub shape: Shape,
    pub dtype: DType,
}

impl Meta {
    #[inline]
    pub fn new(sizes: &[usize], dtype: DType) -> Self {
        let shape = Shape::new(sizes);
        Meta { shape, dtype }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.shape.numel() * self.dtype.size()
    }
}

impl fmt::Debug for Meta {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// A dimension or position: an integer of any usual type. Negative ones count from the end.
pub trait Dim: Number {
    #[doc(hidden)]
    fn signed(self) -> i64 {
        match self.literal() {
            Literal::Int(n) => n,
            Literal::Float(x) => x as i64,
        }
    }
}

/// One [`Dim`], or an array, slice or `Vec` of them.
pub trait Dims {
    #[doc(hidden)]
    fn list(&self) -> Vec<i64>;
}

macro_rules! dims {
    ($($t:ty),*) => { $(
        impl Dim for $t {}
        impl Dims for $t {
            fn list(&self) -> Vec<i64> {
                vec![self.signed()]
            }
        }
    )* };
}
dims!(i32, i64, isize, usize);

impl<D: Dim> Dims for [D] {
    fn list(&self) -> Vec<i64> {
        self.iter().map(|dim| dim.signed()).collect()
    }
}

impl<D: Dim, const N: usize> Dims for [D; N] {
    fn list(&self) -> Vec<i64> {
        self[..].list()
    }
}

impl<D: Dim> Dims for Vec<D> {
    fn list(&self) -> Vec<i64> {
        self[..].list()
    }
}

impl<D: Dims + ?Sized> Dims for &D {
    fn list(&self) -> Vec<i64> {
        (**self).list()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_count_and_compare_as_their_sizes_do() {
        let mut lists = vec![vec![]];
        for rank in 1..=MAX_RANK {
            for (dim, size) in (0..rank).flat_map(|dim| [0, 1, 3].map(|size| (dim, size))) {
                let mut sizes = vec![2; rank];
                sizes[dim] = size;
                lists.push(sizes);
            }
        }
        for a in &lists {
            let shape = Shape::new(a);
            assert_eq!((&shape[..], shape.numel()), (&a[..], a.iter().product()));
            for b in &lists {
                assert_eq!(shape == Shape::new(b), a == b, "{a:?} and {b:?}");
            }
        }
        assert_eq!(Shape::default(), Shape::new(&[]));
    }

    #[test]
    fn the_largest_shape_is_counted_and_larger_ones_are_refused() {
        assert_eq!(Shape::new(&[MAX_ELEMENTS / 2, 2]).numel(), MAX_ELEMENTS);
        let fault = |sizes: &[usize]| Shape::checked(sizes).unwrap_err();
        assert!(fault(&[MAX_ELEMENTS, 0, 2]).ends_with("elements"));
        assert!(fault(&[usize::MAX; 2]).ends_with("elements"));
        assert!(fault(&[1; MAX_RANK + 1]).ends_with("dimensions"));
    }
}
