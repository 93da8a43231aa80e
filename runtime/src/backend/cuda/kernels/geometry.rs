//! The host's side of `common.cuh`.

use crate::shape::MAX_RANK;

pub(super) const WARP: usize = 32;

/// The threads of a block, unless a kernel has reason to choose.
pub(super) const THREADS: usize = 256;

/// A [`SourceFile`](super::super::entry::SourceFile) that is `common.cuh` and then the given file.
macro_rules! source {
    ($file:literal) => {
        $crate::backend::cuda::entry::SourceFile {
            name: $file,
            text: concat!(include_str!("common.cuh"), include_str!($file)),
        }
    };
}
pub(super) use source;

/// How many elements fill the widest access.
pub(super) fn pack(dtype: crate::dtype::DType) -> usize {
    16 / dtype.size()
}

/// The widest access, in bytes, that divides all these byte counts.
pub(super) fn unit(bytes: impl IntoIterator<Item = u64>) -> usize {
    1 << bytes
        .into_iter()
        .fold(16, |all, n| all | n)
        .trailing_zeros()
}

/// The size of a `Team` with a lane for each of `wanted` things, up to `most`.
pub(super) fn team_lanes(wanted: usize, most: usize) -> usize {
    match wanted {
        ..=WARP => wanted.next_power_of_two(),
        _ => wanted.next_multiple_of(WARP).min(most),
    }
}

/// How many of `teams` to put in a block: enough for a warp, and no more than leaves work for
/// every multiprocessor.
pub(super) fn teams_per_block(teams: usize, lanes: usize, multiprocessors: usize) -> usize {
    let fewest = WARP.div_ceil(lanes);
    let spread = (teams / multiprocessors).next_multiple_of(fewest);
    spread.min(THREADS / lanes).max(fewest)
}

/// Where each row-major position lies. The innermost dimension comes first.
#[derive(Clone, Copy, Debug, Default, bytemuck::NoUninit)]
#[repr(C)]
pub(super) struct Layout {
    pub rank: usize,
    pub sizes: [usize; MAX_RANK],
    pub strides: [isize; MAX_RANK],
}

impl Layout {
    /// Takes sizes and strides from the innermost out, and merges the dimensions that it can.
    pub fn new(dimensions: impl Iterator<Item = (usize, isize)>) -> Layout {
        let mut layout = Layout::default();
        for (size, stride) in dimensions.filter(|(size, _)| *size != 1) {
            match layout.rank.checked_sub(1) {
                Some(last) if layout.strides[last] * layout.sizes[last] as isize == stride => {
                    layout.sizes[last] *= size;
                }
                _ => {
                    (layout.sizes[layout.rank], layout.strides[layout.rank]) = (size, stride);
                    layout.rank += 1;
                }
            }
        }
        layout
    }
}
