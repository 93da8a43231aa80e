//! Convolutions over channels-last values, and their two gradients.

/// `x [batch, inputs.., groups, depth]`, `w [groups, width, taps.., depth]` and
/// `y [batch, places.., groups, width]`, of which two give the third. All share a float type.
///
/// `y` is the sum of `x · w` over the taps and the depth. Given `y`, the others are its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub gives: Side,
    pub batch: usize,
    pub groups: usize,
    pub depth: usize,
    pub width: usize,
    /// With fewer dimensions, the first are [`Sweep::NONE`].
    pub sweeps: [Sweep; 3],
    /// The operands are f32, and may be rounded to TF32.
    pub tf32: bool,
}

/// In the order in which a kernel takes the two that it does not give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    X,
    W,
    Y,
}

impl Side {
    pub fn others(self) -> [Side; 2] {
        match self {
            Side::X => [Side::W, Side::Y],
            Side::W => [Side::X, Side::Y],
            Side::Y => [Side::X, Side::W],
        }
    }
}

/// How a window moves along one dimension. Tap `t` at place `p` meets input
/// `p * stride + t * dilation - padding`, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub inputs: usize,
    pub places: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
}

/// `first + i * step` for each `i` below `count`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Series {
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

/// Along one dimension, the `i`th of `rows` reads `start + i * stride + j * dilation` with the
/// `j`th of `taps`, if that is below `sources`.
#[derive(Clone, Copy, Debug)]
pub struct Walk {
    /// Some of `results` positions.
    pub rows: Series,
    pub results: usize,
    pub taps: Series,
    pub sources: usize,
    pub start: isize,
    pub stride: isize,
    pub dilation: isize,
}

impl Series {
    fn below(end: usize, first: usize, step: usize) -> Series {
        let count = end.saturating_sub(first).div_ceil(step);
        Series { first, step, count }
    }

    #[inline]
    pub fn at(&self, i: usize) -> usize {
        self.first + i * self.step
    }
}

impl Walk {
    /// The taps of a row that have a source, and the first one's.
    #[inline]
    pub fn reach(&self, row: usize) -> (std::ops::Range<usize>, usize) {
        let origin = self.start + row as isize * self.stride;
        let taps = within(origin, self.dilation, self.taps.count, self.sources);
        let first = origin + taps.start as isize * self.dilation;
        (taps, first.max(0) as usize)
    }

    /// The rows for which a tap has a source, and the first one's.
    #[inline]
    pub fn reach_of_tap(&self, tap: usize) -> (std::ops::Range<usize>, usize) {
        let origin = self.start + tap as isize * self.dilation;
        let rows = within(origin, self.stride, self.rows.count, self.sources);
        let first = origin + rows.start as isize * self.stride;
        (rows, first.max(0) as usize)
    }
}

/// Those `i` below `count` for which `origin + i * step` is in `0..len`.
#[inline]
fn within(origin: isize, step: isize, count: usize, len: usize) -> std::ops::Range<usize> {
    let last = origin + (count as isize - 1) * step;
    if origin.min(last) >= 0 && origin.max(last) < len as isize {
        return 0..count;
    }
    let origin = if step < 0 {
        len as isize - 1 - origin
    } else {
        origin
    };
    let reaching = |edge: isize| ((edge - origin).max(0) as usize).div_ceil(step.unsigned_abs());
    reaching(0).min(count)..reaching(len as isize).min(count)
}

impl Sweep {
    pub const NONE: Sweep = Sweep {
        inputs: 1,
        places: 1,
        taps: 1,
        stride: 1,
        dilation: 1,
        padding: 0,
    };

    /// From its first tap to its last.
    pub fn span(&self) -> usize {
        (self.taps - 1)
            .saturating_mul(self.dilation)
            .saturating_add(1)
    }

    /// How many whole windows its padded input holds.
    pub fn whole_places(&self) -> usize {
        let room = (self.inputs + 2 * self.padding).checked_sub(self.span());
        room.map_or(0, |room| room / self.stride + 1)
    }

    /// The fewest taps that move as far as some places do, and those places.
    pub fn periods(&self) -> [usize; 2] {
        let (mut divisor, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        [self.stride / divisor, self.dilation / divisor]
    }

    /// From the inputs to the places.
    pub fn forward(&self) -> Walk {
        Walk {
            rows: Series::below(self.places, 0, 1),
            results: self.places,
            taps: Series::below(self.taps, 0, 1),
            sources: self.inputs,
            start: -(self.padding as isize),
            stride: self.stride as isize,
            dilation: self.dilation as isize,
        }
    }

    /// From the places to the inputs. Inputs that are a stride apart meet the same taps, so there is
    /// a walk for each remainder.
    pub fn backward(self) -> impl Iterator<Item = Walk> + Clone {
        let ([period, place_period], stride) = (self.periods(), self.stride as isize);
        (0..self.stride.min(self.inputs)).map(move |first| {
            let past = |tap| (first + self.padding) as isize - (tap * self.dilation) as isize;
            let tap = (0..period.min(self.taps)).find(|tap| past(*tap) % stride == 0);
            Walk {
                rows: Series::below(self.inputs, first, self.stride),
                results: self.inputs,
                taps: Series::below(self.taps, tap.unwrap_or(self.taps), period),
                sources: self.places,
                start: tap.map_or(0, past) / stride,
                stride: 1,
                dilation: -(place_period as isize),
            }
        })
    }
}

impl Convolution {
    /// No operand has this many pixels, and no sum as many terms.
    pub const MAX_COUNT: usize = 1 << 30;

    pub fn operands(&self) -> [Side; 2] {
        self.gives.others()
    }

    pub fn taps(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.taps).product()
    }

    /// The outermost size, the spatial ones, and the channels.
    pub fn sizes(&self, side: Side) -> [usize; 5] {
        let (outer, size, channels): (_, fn(Sweep) -> usize, _) = match side {
            Side::X => (self.batch, |own| own.inputs, self.groups * self.depth),
            Side::W => (self.groups * self.width, |own| own.taps, self.depth),
            Side::Y => (self.batch, |own| own.places, self.groups * self.width),
        };
        let [a, b, c] = self.sweeps.map(size);
        [outer, a, b, c, channels]
    }

    pub fn len(&self, side: Side) -> usize {
        self.sizes(side).iter().product()
    }

    pub fn flops(&self) -> usize {
        (self.len(Side::Y)).saturating_mul(2 * self.taps() * self.depth)
    }

    /// The channels of a group in the value that the walks read, and in the one that they lead to.
    pub fn channels(&self) -> [usize; 2] {
        match self.gives {
            Side::X => [self.width, self.depth],
            Side::W | Side::Y => [self.depth, self.width],
        }
    }

    /// Together they lead to each pixel once: of `x` if it is given, and otherwise of `y`.
    pub fn walks(&self) -> Vec<[Walk; 3]> {
        if self.gives != Side::X {
            return vec![self.sweeps.map(|sweep| sweep.forward())];
        }
        let [a, b, c] = self.sweeps.map(|sweep| Vec::from_iter(sweep.backward()));
        let planes = a.iter().flat_map(|a| b.iter().map(move |b| (a, b)));
        planes
            .flat_map(|(a, b)| c.iter().map(move |c| [*a, *b, *c]))
            .collect()
    }
}
