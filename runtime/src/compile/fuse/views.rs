//! Following a kernel's points through windows, broadcasts and reshapes.
//!
//! Each step from a value to one that it is made from must leave the position affine in the point.
//! The domain's dimensions are split until it does. Where no split helps, there is no view, and the
//! value is stored.

use std::ops::Range;

use smallvec::SmallVec;

use super::pastes::Frame;
use crate::{
    compile::dims::{Dim, merged},
    kernel::{Access, Domain, Register},
    shape::Shape,
    sorting::Sorting,
};

pub(super) type ViewId = usize;

/// Leads from the kernel's points to row-major positions in some value.
#[derive(Clone, Default, PartialEq)]
pub(super) struct View {
    pub access: Access,
    /// The register that the access adds, and the bound that it is below.
    pub index: Option<(Register, usize)>,
}

pub(super) struct Views {
    pub domain: Domain,
    views: Vec<View>,
}

/// Which of a view's points lie in a frame.
pub(super) enum Overlap {
    None,
    /// Each has the view of the frame's own elements, which is valid just there.
    Some(ViewId),
    All(ViewId),
}

/// Why a position has no affine coordinates.
enum Obstacle {
    /// It may have, once this dimension is split.
    Unsplit {
        dim: usize,
        inner: usize,
    },
    Carry,
}

type Coordinates = SmallVec<[Access; 4]>;

impl Views {
    /// Leads every point to position zero.
    pub const ORIGIN: ViewId = 0;

    pub fn new(domain: Domain) -> Self {
        Views {
            domain,
            views: vec![View::default()],
        }
    }

    pub fn get(&self, id: ViewId) -> &View {
        &self.views[id]
    }

    pub fn add(&mut self, access: Access, index: Option<(Register, usize)>) -> ViewId {
        let index = index.filter(|_| access.index_stride != 0);
        let view = View { access, index };
        let known = self.views.iter().position(|known| *known == view);
        known.unwrap_or_else(|| {
            self.views.push(view);
            self.views.len() - 1
        })
    }

    /// From `view` of a value with `dims`, each a size and a stride, to where those strides lead.
    pub fn through(
        &mut self,
        view: ViewId,
        offset: usize,
        dims: impl DoubleEndedIterator<Item = Dim>,
    ) -> Option<ViewId> {
        let mut joined = merged(dims);
        joined.reverse();
        let sizes = SmallVec::<[usize; 4]>::from_iter(joined.iter().map(|(size, _)| *size));
        let coordinates = self.coordinates(view, &sizes)?;
        let mut access = combine(&coordinates, joined.iter().map(|(_, stride)| *stride));
        access.offset += offset as isize;
        access.valid.clone_from(&self.views[view].access.valid);
        Some(self.add(access, self.views[view].index))
    }

    /// From `view` of a value of shape `to`, to one of shape `from` that is broadcast to it.
    pub fn broadcast(&mut self, view: ViewId, from: &Shape, to: &Shape) -> Option<ViewId> {
        match from.numel() {
            1 => return Some(Views::ORIGIN),
            numel if numel == to.numel() => return Some(view),
            _ => {}
        }
        let (strides, missing) = (from.strides(), to.len() - from.len());
        let stride = |dim: usize| match dim.checked_sub(missing) {
            Some(own) if from[own] != 1 => strides[own],
            _ => 0,
        };
        self.through(view, 0, (0..to.len()).map(|dim| (to[dim], stride(dim))))
    }

    /// `view` is of the value that the frame lies in.
    pub fn overlap(&mut self, view: ViewId, frame: &Frame) -> Option<Overlap> {
        let sizes = SmallVec::<[usize; 4]>::from_iter(frame.iter().map(|(size, _)| *size));
        let mut coordinates = self.coordinates(view, &sizes)?;
        let View { access, index } = self.views[view].clone();
        let dims = 0..self.domain.rank();
        let before = Vec::from_iter(dims.map(|dim| access.range(dim, &self.domain)));
        let mut valid = before.clone();
        for (coordinate, (size, range)) in coordinates.iter_mut().zip(frame) {
            if range.len() < *size && !narrow(&mut valid, coordinate, range)? {
                return Some(Overlap::None);
            }
            coordinate.offset -= range.start as isize;
        }
        let lengths: Shape = frame.iter().map(|(_, range)| range.len()).collect();
        let mut part = combine(&coordinates, lengths.strides().into_iter());
        let is_all = valid == before;
        part.valid = if is_all { access.valid } else { Some(valid) };
        let part = self.add(part, index);
        Some(if is_all {
            Overlap::All(part)
        } else {
            Overlap::Some(part)
        })
    }

    /// Whether it leads to each position below `numel`.
    pub fn covers(&self, view: ViewId, numel: usize) -> bool {
        let View { access, index } = &self.views[view];
        let strides = access.strides.iter().map(|stride| stride.unsigned_abs());
        let mut dims = SmallVec::<[_; 8]>::from_iter(strides.zip(self.domain.sizes.clone()));
        dims.order();
        let extend = |reached: usize, &(stride, size): &(usize, usize)| match stride <= reached {
            true => reached + stride * (size - 1),
            false => reached,
        };
        index.is_none() && access.valid.is_none() && dims.iter().fold(1, extend) == numel
    }

    /// The position that `view` leads to, as a coordinate along each of `sizes`.
    fn coordinates(&mut self, view: ViewId, sizes: &[usize]) -> Option<Coordinates> {
        loop {
            match self.try_coordinates(&self.views[view], sizes) {
                Ok(coordinates) => return Some(coordinates),
                Err(Obstacle::Carry) => return None,
                Err(Obstacle::Unsplit { dim, inner }) => {
                    let accesses = self.views.iter().map(|view| &view.access);
                    if !self.domain.can_split(dim, inner, accesses) {
                        return None;
                    }
                    let accesses = self.views.iter_mut().map(|view| &mut view.access);
                    self.domain.split(dim, inner, accesses);
                }
            }
        }
    }

    fn try_coordinates(&self, view: &View, sizes: &[usize]) -> Result<Coordinates, Obstacle> {
        let mut rest = Access {
            valid: None,
            ..view.access
        };
        let mut coordinates = Coordinates::new();
        for size in sizes.iter().skip(1).rev().map(|size| *size as isize) {
            let mut own = Access {
                strides: rest.strides.map(|stride| stride % size),
                index_stride: rest.index_stride % size,
                ..Access::default()
            };
            let bound = view.index.map_or(1, |(_, bound)| bound);
            let [mut least, mut most] = extremes(own.index_stride, &(0..bound));
            for dim in 0..self.domain.rank() {
                let stride = own.strides[dim];
                let [low, high] = extremes(stride, &view.access.range(dim, &self.domain));
                if high - low >= size {
                    return Err(match size % stride {
                        0 => Obstacle::Unsplit {
                            dim,
                            inner: (size / stride).unsigned_abs(),
                        },
                        _ => Obstacle::Carry,
                    });
                }
                (least, most) = (least + low, most + high);
            }
            let whole = (rest.offset + least).div_euclid(size);
            own.offset = rest.offset - whole * size;
            if own.offset + most >= size {
                return Err(Obstacle::Carry);
            }
            rest.offset = whole;
            rest.strides = rest.strides.map(|stride| stride / size);
            rest.index_stride /= size;
            coordinates.push(own);
        }
        coordinates.push(rest);
        coordinates.reverse();
        Ok(coordinates)
    }
}

/// The least and the greatest of `stride * i` for `i` in a range that is not empty.
fn extremes(stride: isize, range: &Range<usize>) -> [isize; 2] {
    let [first, last] = [range.start, range.end - 1].map(|i| i as isize * stride);
    [first.min(last), first.max(last)]
}

fn combine(coordinates: &[Access], strides: impl Iterator<Item = isize>) -> Access {
    let mut sum = Access::default();
    for (coordinate, stride) in coordinates.iter().zip(strides) {
        sum.offset += coordinate.offset * stride;
        sum.index_stride += coordinate.index_stride * stride;
        for (total, own) in sum.strides.iter_mut().zip(coordinate.strides) {
            *total += own * stride;
        }
    }
    sum
}

/// Shrinks `valid` to the points whose coordinate lies in `wanted`, and says whether there are
/// any. `None` if they form no box.
fn narrow(valid: &mut [Range<usize>], coordinate: &Access, wanted: &Range<usize>) -> Option<bool> {
    if coordinate.index_stride != 0 {
        return None;
    }
    let (first, last) = (wanted.start as isize, wanted.end as isize - 1);
    let mut dims = SmallVec::<[usize; 8]>::from_iter(0..valid.len());
    dims.order_by(|dim| std::cmp::Reverse(coordinate.strides[*dim].abs()));
    let span = |valid: &[Range<usize>], dims: &[usize]| {
        let each = dims
            .iter()
            .map(|dim| extremes(coordinate.strides[*dim], &valid[*dim]));
        each.fold([0, 0], |[low, high], own| [low + own[0], high + own[1]])
    };
    let mut offset = coordinate.offset;
    for (i, &dim) in dims.iter().enumerate() {
        let stride = coordinate.strides[dim];
        if stride == 0 {
            break;
        }
        // The places along this dimension at which `offset + place * stride` lies in `from..=to`.
        let places = |from: isize, to: isize| {
            let (from, to) = match stride > 0 {
                true => (from - offset, to - offset),
                false => (offset - to, offset - from),
            };
            let start = -(-from).div_euclid(stride.abs());
            let end = to.div_euclid(stride.abs()) + 1;
            start.max(valid[dim].start as isize)..end.min(valid[dim].end as isize)
        };
        let [low, high] = span(valid, &dims[i + 1..]);
        let (partly, wholly) = (
            places(first - high, last - low),
            places(first - low, last - high),
        );
        if partly.is_empty() {
            return Some(false);
        }
        valid[dim] = partly.start as usize..partly.end as usize;
        if partly == wholly {
            return Some(true);
        } else if partly.len() > 1 {
            return None;
        }
        offset += partly.start * stride;
    }
    Some((first..=last).contains(&offset))
}
