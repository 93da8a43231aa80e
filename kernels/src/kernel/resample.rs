//! Pooling and resizing: each pixel of the result is made from a box of pixels.

/// A float `x [outer, sources.., inner]` and i32 `runs` give `[outer, results.., inner]`.
///
/// `runs` has each dimension's [`Run`]s in turn, and a pixel's three span its box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Resample {
    pub blend: Blend,
    pub outer: usize,
    pub inner: usize,
    pub lines: [Line; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub sources: usize,
    pub results: usize,
    pub step: usize,
    pub mark_step: isize,
    pub repeat: Repeat,
}

/// The `period` runs from `first` on come so many more `times`, each time `shift` sources further,
/// and are listed once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Repeat {
    pub first: usize,
    pub period: usize,
    pub shift: usize,
    pub times: usize,
}

impl Line {
    /// How many runs are listed.
    pub fn runs(&self) -> usize {
        self.results - self.repeat.times * self.repeat.period
    }

    #[inline(always)]
    pub fn run(&self, listed: &[Run], result: usize) -> Run {
        let repeat = &self.repeat;
        if repeat.times == 0 {
            return listed[result];
        }
        let times = (result.saturating_sub(repeat.first) / repeat.period).min(repeat.times);
        let mut run = listed[result - times * repeat.period];
        run.first += (times * repeat.shift) as u32;
        run
    }
}

/// Its `i`th source is `first + i * step`, and has the mark `mark + i * mark_step`.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Run {
    pub first: u32,
    pub count: u32,
    pub mark: u32,
}

/// A *choice* is u8 or i32, and names a source by the sum of its marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Blend {
    /// A further input has a wide weight for each mark. The result is the sum of the sources, each
    /// times its marks' weights. If `x` is bf16 or f32, it may be either.
    Weighted,
    /// The first of the largest, where NaN is above every number, or `-inf` of none. A second output
    /// has the choices.
    Largest,
    /// A further input has a choice for each element of the result, which is the source so named.
    Chosen,
    /// A further input has a choice for each element of `x`. The result is the sum of the sources
    /// that name themselves.
    Choosers,
}

impl Resample {
    /// The pixels in a plane of `x`, and in one of the result.
    pub fn planes(&self) -> [usize; 2] {
        let lines = self.lines.iter();
        [
            lines.clone().map(|line| line.sources).product(),
            lines.map(|line| line.results).product(),
        ]
    }

    /// The elements of `x`, and of the result.
    pub fn lens(&self) -> [usize; 2] {
        self.planes().map(|plane| self.outer * plane * self.inner)
    }

    pub fn runs(&self) -> usize {
        self.lines.iter().map(Line::runs).sum()
    }
}
