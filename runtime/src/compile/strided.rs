//! The algebra of strided views, apart from any shape.

use smallvec::SmallVec;

use crate::{
    compile::dims::{Dim, merged},
    kernel::Window,
    shape::MAX_RANK,
    sorting::Sorting,
};

/// A sequence of positions in a value, of which there is at least one. The innermost dimension comes
/// first, none has size 1 and no two could be merged, so equal sequences compare equal.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Strided {
    pub offset: usize,
    dims: SmallVec<[Dim; 5]>,
}

impl Strided {
    /// Takes the outermost dimension first.
    pub fn new(offset: usize, dims: impl DoubleEndedIterator<Item = Dim>) -> Self {
        Strided {
            offset,
            dims: merged(dims),
        }
    }

    pub fn with_strides<const N: usize>(
        offset: usize,
        sizes: [usize; N],
        strides: [usize; N],
    ) -> Self {
        Strided::new(
            offset,
            sizes.into_iter().zip(strides.map(|stride| stride as isize)),
        )
    }

    pub fn dense(len: usize) -> Self {
        Strided::with_strides(0, [len], [1])
    }

    pub fn of(window: &Window) -> Self {
        Strided::new(
            window.offset,
            window.shape.iter().copied().zip(window.strides),
        )
    }

    /// The outermost first.
    pub fn dims(&self) -> SmallVec<[Dim; 5]> {
        self.dims.iter().rev().copied().collect()
    }

    /// `None` if it has too many dimensions.
    pub fn window(&self) -> Option<Window> {
        (self.dims.len() <= MAX_RANK).then(|| Window::new(self.offset, self.dims()))
    }

    /// The positions that stand at those places of this sequence, if strides can say them.
    pub fn pick(&self, places: &Strided) -> Option<Strided> {
        // For each of our dimensions: how many places one step passes, and the range of steps taken.
        let mut reach = SmallVec::<[(isize, [isize; 2]); 5]>::new();
        let (mut offset, mut weight) = (self.offset as isize, 1);
        for &(size, stride) in &self.dims {
            let digit = (places.offset / weight % size) as isize;
            offset += digit * stride;
            reach.push((weight as isize, [digit; 2]));
            weight *= size;
        }
        let mut dims = SmallVec::<[Dim; 8]>::new();
        for &(mut size, mut stride) in &places.dims {
            while size > 1 && stride != 0 {
                let dim = reach
                    .iter()
                    .rposition(|(weight, _)| *weight <= stride.abs())?;
                let ((room, own_stride), (weight, range)) = (self.dims[dim], &mut reach[dim]);
                let step = stride / *weight;
                // A dimension that runs past ours goes on in the next, if it wraps evenly.
                let taken = size.min(room.div_ceil(step.unsigned_abs()));
                if stride % *weight != 0 || taken < 2 || size % taken != 0 {
                    return None;
                }
                range[usize::from(step > 0)] += (taken as isize - 1) * step;
                if range[0] < 0 || range[1] >= room as isize {
                    return None;
                }
                dims.push((taken, step * own_stride));
                (size, stride) = (size / taken, stride * taken as isize);
            }
            dims.push((size, 0));
        }
        Some(Strided::new(offset as usize, dims.into_iter().rev()))
    }

    /// The stride of each dimension if the sequence is given this shape, and none runs backwards. It
    /// is zero for a size of 1.
    pub fn strides_for<const N: usize>(&self, sizes: [usize; N]) -> Option<[usize; N]> {
        let (mut dims, mut strides) = (self.dims.iter(), [0; N]);
        let (mut left, mut stride) = (1, 0);
        for dim in (0..N).rev().filter(|dim| sizes[*dim] != 1) {
            if left == 1 {
                (left, stride) = *dims.next()?;
            }
            if left % sizes[dim] != 0 {
                return None;
            }
            strides[dim] = usize::try_from(stride).ok()?;
            (left, stride) = (left / sizes[dim], stride * sizes[dim] as isize);
        }
        Some(strides)
    }

    /// Much the same positions, with the smallest stride innermost.
    fn sorted(&self) -> Strided {
        let mut dims = self.dims.clone();
        dims.order_by(|(_, stride)| -stride);
        Strided::new(self.offset, dims.into_iter())
    }

    /// True only if no position comes twice.
    pub fn is_one_to_one(&self) -> bool {
        let within = |span, &(size, stride): &Dim| {
            (stride > span).then(|| span + (size as isize - 1) * stride)
        };
        self.sorted().dims.iter().try_fold(0, within).is_some()
    }

    /// For a permutation of `len` positions, the place of each in it.
    pub fn inverse(&self, len: usize) -> Option<Strided> {
        let mut weight = 1;
        let mut dims = SmallVec::<[(isize, Dim); 5]>::new();
        for &(size, stride) in &self.dims {
            dims.push((-stride, (size, weight)));
            weight *= size as isize;
        }
        dims.order();
        tile([self], len).then(|| Strided::new(0, dims.into_iter().map(|(_, dim)| dim)))
    }
}

/// True only if the views together name each of `len` positions once. It knows those that lie side
/// by side, as the chunks of a packed projection do.
pub(super) fn tile<'a>(views: impl IntoIterator<Item = &'a Strided>, len: usize) -> bool {
    let mut views = SmallVec::<[Strided; 3]>::from_iter(views.into_iter().map(Strided::sorted));
    views.order_by(|view| view.offset);
    let mut run = 0;
    for view in &mut views {
        if view.offset != run {
            return false;
        }
        run += match view.dims.first() {
            Some((_, 1)) => view.dims.remove(0).0,
            _ => 1,
        };
    }
    let outer = views[0].dims.iter().rev().copied();
    views.iter().all(|view| view.dims == views[0].dims)
        && Strided::new(0, outer.chain([(run, 1)])) == Strided::dense(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(view: &Strided) -> Vec<usize> {
        let mut positions = vec![view.offset as isize];
        for &(size, stride) in &view.dims {
            let inner = std::mem::take(&mut positions);
            for step in 0..size as isize {
                positions.extend(inner.iter().map(|position| position + step * stride));
            }
        }
        positions
            .into_iter()
            .map(|position| position as usize)
            .collect()
    }

    /// A permutation of some shape of `len` elements, perhaps cut, thinned, flipped or repeated.
    fn random_view(len: usize, below: &mut impl FnMut(usize) -> usize) -> Strided {
        let (mut dims, mut left, mut offset) = (Vec::new(), len, 0);
        while left > 1 {
            let divisors = Vec::from_iter((2..=left).filter(|size| left % size == 0));
            let size = divisors[below(divisors.len())];
            left /= size;
            let (start, stride) = (below(size), left as isize);
            let (first, dim) = match below(10) {
                0 => (start, (1 + below(size - start), stride)),
                1 => (start, ((size - start).div_ceil(2), 2 * stride)),
                2 => (start, (start + 1, -stride)),
                3 => (start, (size, 0)),
                _ => (0, (size, stride)),
            };
            offset += first * left;
            dims.insert(below(dims.len() + 1), dim);
        }
        Strided::new(offset, dims.into_iter())
    }

    #[test]
    fn the_algebra_agrees_with_lists_of_positions() {
        let mut state = 1_u64;
        let mut below = |bound: usize| {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 33) as usize % bound
        };
        let (mut picked, mut inverted, mut tiled) = (0, 0, 0);
        for _ in 0..20_000 {
            let len = [4, 12, 24, 72][below(4)];
            let view = random_view(len, &mut below);
            let positions = listed(&view);
            let places = random_view(positions.len(), &mut below);
            if let Some(both) = view.pick(&places) {
                let expected =
                    Vec::from_iter(listed(&places).iter().map(|place| positions[*place]));
                assert_eq!(listed(&both), expected, "{view:?} at {places:?}");
                picked += 1;
            }
            if let Some(inverse) = view.inverse(len) {
                assert!(
                    listed(&inverse)
                        .iter()
                        .map(|place| positions[*place])
                        .eq(0..len)
                );
                inverted += 1;
            }
            let distinct = std::collections::BTreeSet::from_iter(&positions);
            assert!(!view.is_one_to_one() || distinct.len() == positions.len());
            let other = random_view(len, &mut below);
            if tile([&view, &other], len) {
                let mut all = [positions, listed(&other)].concat();
                all.sort_unstable();
                assert!(all.into_iter().eq(0..len), "{view:?} and {other:?}");
                tiled += 1;
            }
        }
        assert!(
            picked > 10_000 && inverted > 1000 && tiled > 5,
            "{picked} {inverted} {tiled}"
        );
    }
}
