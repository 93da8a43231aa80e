//! The points that a [`Map`](super::Map) visits, and where in memory each one leads.

use std::ops::Range;

use smallvec::SmallVec;

use super::Axis;
use crate::shape::MAX_RANK;

pub type Sizes = SmallVec<[usize; MAX_RANK]>;

/// A box of points, outermost dimension first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Domain {
    pub sizes: Sizes,
    /// The dimensions that reductions run over, or `0..0`. The others tell *rows* apart.
    pub reduced: Range<usize>,
}

/// Leads from a point to the position `offset + point · strides + index * index_stride`, where
/// `index` is a register.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access {
    pub offset: isize,
    pub strides: [isize; MAX_RANK],
    /// Zero if no register takes part.
    pub index_stride: isize,
    /// The range along each dimension outside which it leads nowhere. None is empty.
    pub valid: Option<Vec<Range<usize>>>,
}

impl Domain {
    pub fn flat(len: usize) -> Self {
        Domain {
            sizes: smallvec::smallvec![len],
            reduced: 0..0,
        }
    }

    pub fn rank(&self) -> usize {
        self.sizes.len()
    }

    pub fn numel(&self) -> usize {
        self.sizes.iter().product()
    }

    pub fn reduces(&self) -> bool {
        !self.reduced.is_empty()
    }

    pub fn axis(&self) -> Axis {
        let product = |dims: Range<usize>| self.sizes[dims].iter().product();
        Axis {
            outer: product(0..self.reduced.start),
            len: product(self.reduced.clone()),
            inner: product(self.reduced.end..self.rank()),
        }
    }

    /// Whether [`Domain::split`] can, and leaves each valid range a box.
    pub fn can_split<'a>(
        &self,
        dim: usize,
        inner: usize,
        accesses: impl Iterator<Item = &'a Access>,
    ) -> bool {
        let stays_a_box = |Range { start, end }: &Range<usize>| {
            start % inner == 0 && end % inner == 0 || start / inner == (end - 1) / inner
        };
        let mut ranges = accesses.filter_map(|access| Some(&access.valid.as_ref()?[dim]));
        self.rank() < MAX_RANK
            && (2..self.sizes[dim]).contains(&inner)
            && self.sizes[dim].is_multiple_of(inner)
            && ranges.all(stays_a_box)
    }

    /// Makes two dimensions of one, the second of size `inner`.
    pub fn split<'a>(
        &mut self,
        dim: usize,
        inner: usize,
        accesses: impl Iterator<Item = &'a mut Access>,
    ) {
        self.sizes[dim] /= inner;
        self.sizes.insert(dim + 1, inner);
        self.reduced.start += usize::from(dim < self.reduced.start);
        self.reduced.end += usize::from(dim < self.reduced.end);
        for access in accesses {
            access.strides.copy_within(dim..MAX_RANK - 1, dim + 1);
            access.strides[dim] *= inner as isize;
            if let Some(valid) = &mut access.valid {
                let Range { start, end } = valid[dim].clone();
                valid[dim] = start / inner..end.div_ceil(inner);
                valid.insert(dim + 1, start % inner..(end - 1) % inner + 1);
            }
        }
    }

    /// Puts dimension `order[i]` in place `i`, and drops those left out. `reduced` stays as it is.
    pub fn permute<'a>(&mut self, order: &[usize], accesses: impl Iterator<Item = &'a mut Access>) {
        self.sizes = order.iter().map(|dim| self.sizes[*dim]).collect();
        for access in accesses {
            let strides = access.strides;
            access.strides = std::array::from_fn(|i| order.get(i).map_or(0, |dim| strides[*dim]));
            if let Some(valid) = &mut access.valid {
                *valid = order.iter().map(|dim| valid[*dim].clone()).collect();
            }
        }
    }

    /// Leaves the fewest dimensions, but one at least, that visit the same points in the same order.
    pub fn coalesce(&mut self, accesses: &mut [&mut Access]) {
        let mut kept = Sizes::new();
        for dim in (0..self.rank()).rev() {
            let size = self.sizes[dim];
            if size == 1 {
                continue;
            }
            let joins = |&inner: &usize| {
                let run = self.sizes[inner];
                let continues = |access: &&mut Access| {
                    access.strides[dim] == access.strides[inner] * run as isize
                        && access.range(inner, self) == (0..run)
                };
                self.reduced.contains(&dim) == self.reduced.contains(&inner)
                    && accesses.iter().all(continues)
            };
            let Some(inner) = kept.last().copied().filter(joins) else {
                kept.push(dim);
                continue;
            };
            let run = self.sizes[inner];
            for valid in accesses
                .iter_mut()
                .filter_map(|access| access.valid.as_mut())
            {
                valid[inner] = valid[dim].start * run..valid[dim].end * run;
            }
            self.sizes[inner] *= size;
        }
        kept.reverse();
        let before = |edge: usize| kept.partition_point(|dim| *dim < edge);
        self.reduced = before(self.reduced.start)..before(self.reduced.end);
        if self.reduced.is_empty() {
            self.reduced = 0..0;
        }
        self.permute(&kept, accesses.iter_mut().map(|access| &mut **access));
        if kept.is_empty() {
            self.sizes.push(1);
            accesses.iter_mut().for_each(|access| access.valid = None);
        }
    }
}

impl Access {
    /// Gives each point of a flat domain its own number.
    pub fn flat() -> Self {
        let mut access = Access::default();
        access.strides[0] = 1;
        access
    }

    pub fn range(&self, dim: usize, domain: &Domain) -> Range<usize> {
        match &self.valid {
            Some(valid) => valid[dim].clone(),
            None => 0..domain.sizes[dim],
        }
    }

    /// Whether the points along any of `dims` differ to it.
    pub fn moves_along(&self, mut dims: Range<usize>, domain: &Domain) -> bool {
        dims.any(|dim| self.strides[dim] != 0 || self.range(dim, domain).len() < domain.sizes[dim])
    }

    /// The dimension that is contiguous in memory, if the innermost one takes such long steps that
    /// neighbouring points waste most of each cache line.
    pub fn crosswise(&self, domain: &Domain) -> Option<usize> {
        const LONG_STEP: isize = 8;
        let last = domain.rank() - 1;
        let is_contiguous = |dim: &usize| self.strides[*dim].abs() == 1;
        (0..last)
            .find(is_contiguous)
            .filter(|_| self.strides[last].abs() >= LONG_STEP)
    }
}
