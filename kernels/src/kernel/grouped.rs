//! Products of rows in groups, each with a matrix of its own.

use super::Side;

/// `y = x · w[group]ᵀ`, for `x [rows, depth]`, `w [groups, width, depth]` and `y [rows, width]`; or the
/// gradient of `x` or `w`. The two other sides are followed by i64 `ends [groups]`, which never fall
/// and lie in `0..=rows`. Rows past the last end belong to no group, and give zeros.
///
/// The factors share a float type. The result has that type, or is f32 when they are bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grouped {
    pub gives: Side,
    pub groups: usize,
    pub rows: usize,
    pub depth: usize,
    pub width: usize,
    /// The factors are f32, and may be rounded to TF32.
    pub tf32: bool,
}

impl Grouped {
    /// Kernels count in 32 bits.
    pub const MAX_SIZE: usize = 1 << 30;

    pub fn len(&self, side: Side) -> usize {
        match side {
            Side::X => self.rows * self.depth,
            Side::W => self.groups * self.width * self.depth,
            Side::Y => self.rows * self.width,
        }
    }

    pub fn flops(&self) -> usize {
        self.len(Side::Y).saturating_mul(2 * self.depth)
    }
}
