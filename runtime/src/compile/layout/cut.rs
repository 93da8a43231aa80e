//! A value's order in memory, and how that lies across a shape that it is seen in.

use smallvec::SmallVec;

use crate::{
    compile::strided::Strided,
    shape::{MAX_RANK, Shape},
    sorting::Sorting,
};

/// A value that is `[outer, channels, plane]` is stored as `[outer, plane, channels]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    pub channels: usize,
    pub plane: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Outer,
    Plane,
    Channels,
}

/// A factor of a shape's dimension. None is 1.
#[derive(Clone, Copy)]
pub(super) struct Part {
    kind: Kind,
    /// How many dimensions lie inside its own.
    pub depth: usize,
    size: usize,
}

/// The parts of a shape, in the order of memory.
pub(super) struct Cut(pub SmallVec<[Part; MAX_RANK]>);

impl Layout {
    pub const PLAIN: Layout = Layout {
        channels: 1,
        plane: 1,
    };

    pub fn new(channels: usize, plane: usize) -> Self {
        match channels > 1 && plane > 1 {
            true => Layout { channels, plane },
            false => Layout::PLAIN,
        }
    }

    pub fn sizes(self, numel: usize) -> [usize; 3] {
        let Layout { channels, plane } = self;
        [numel / channels / plane, channels, plane]
    }

    /// Where each element is stored.
    pub fn positions(self, numel: usize) -> Strided {
        let Layout { channels, plane } = self;
        Strided::with_strides(0, self.sizes(numel), [channels * plane, 1, channels])
    }

    /// For these positions in a value of this layout: the layout that keeps the channels innermost,
    /// and the positions in its order.
    pub fn follow(self, positions: &Strided) -> (Layout, Strided) {
        let mut dims = positions.dims();
        let is_of_channels = |stride: isize| (1..self.channels).contains(&stride.unsigned_abs());
        let first = dims.iter().position(|(_, stride)| is_of_channels(*stride));
        let first = first.unwrap_or(dims.len());
        let moved = &mut dims[first..];
        let count = (moved
            .iter()
            .take_while(|(_, stride)| is_of_channels(*stride)))
        .count();
        let [channels, plane] = [&moved[..count], &moved[count..]]
            .map(|dims| dims.iter().map(|(size, _)| size).product());
        moved.rotate_left(count);
        let positions = Strided::new(positions.offset, dims.into_iter());
        (Layout::new(channels, plane), positions)
    }
}

impl Cut {
    /// Of `whole`, to which a value of shape `own` and this layout is broadcast.
    pub fn new(whole: &Shape, own: &Shape, layout: Layout) -> Option<Cut> {
        let mut parts = SmallVec::<[Part; MAX_RANK]>::new();
        let mut left = [
            (Kind::Plane, layout.plane),
            (Kind::Channels, layout.channels),
        ];
        for depth in 0..whole.len() {
            let mut add =
                |kind, size| parts.extend((size > 1).then_some(Part { kind, depth, size }));
            let mut size = own.size_from_end(depth);
            if size == 1 {
                let kind = match left[1].1 {
                    1 => Kind::Outer,
                    channels if channels < layout.channels => Kind::Channels,
                    _ => Kind::Plane,
                };
                add(kind, whole.size_from_end(depth));
            }
            for (kind, left) in &mut left {
                let taken = size.min(*left);
                if !size.is_multiple_of(taken) || !left.is_multiple_of(taken) {
                    return None;
                }
                add(*kind, taken);
                (size, *left) = (size / taken, *left / taken);
            }
            add(Kind::Outer, size);
        }
        parts.reverse();
        parts.order_by(|part| part.kind);
        (parts.len() <= MAX_RANK).then_some(Cut(parts))
    }

    /// The shape in memory and the layout of a value that has the parts at these depths only.
    pub fn of(&self, has: impl Fn(usize) -> bool) -> (Shape, Layout) {
        let size = |part: &Part| if has(part.depth) { part.size } else { 1 };
        let [channels, plane] = [Kind::Channels, Kind::Plane].map(|kind| {
            let parts = self.0.iter().filter(|part| part.kind == kind);
            parts.map(size).product()
        });
        (
            self.0.iter().map(size).collect(),
            Layout::new(channels, plane),
        )
    }
}
