//! The host's side of `common.cuh`.

pub(super) const WARP: usize = 32;

/// The threads of a block, unless a kernel has reason to choose.
pub(super) const THREADS: usize = 256;

/// A [`SourceFile`](super::super::entry::SourceFile) that is `common.cuh` and then the given files.
macro_rules! source {
    ($file:literal $(, $more:literal)*) => {
        $crate::backend::cuda::entry::SourceFile {
            name: concat!($file $(, "+", $more)*),
            text: concat!(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/backend/cuda/kernels/common.cuh")), include_str!($file) $(, include_str!($more))*),
        }
    };
}
pub(in crate::backend::cuda) use source;

/// How many elements fill the widest access.
pub(in crate::backend::cuda) fn pack(dtype: crate::dtype::DType) -> usize {
    16 / dtype.size()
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

/// Where a `Table`'s entries start, in bytes.
pub(super) fn table_entry_start(capacity: usize) -> usize {
    size_of::<u64>() + capacity * size_of::<u32>()
}

/// A `Table` of entries, each with its number of tiles, and how many tiles there are in all.
pub(super) fn table<E: AsRef<[u8]>>(
    entries: impl ExactSizeIterator<Item = (E, usize)>,
    capacity: usize,
) -> (Vec<u8>, usize) {
    let mut bytes = (entries.len() as u64).to_ne_bytes().to_vec();
    let (mut all, mut entry_bytes, mut tiles) = (Vec::new(), 0, 0);
    for (entry, own) in entries {
        (entry_bytes, tiles) = (entry.as_ref().len(), tiles + own);
        bytes.extend((tiles as u32).to_ne_bytes());
        all.extend_from_slice(entry.as_ref());
    }
    bytes.resize(table_entry_start(capacity), 0);
    all.resize(capacity * entry_bytes, 0);
    bytes.extend(all);
    (bytes, tiles)
}

/// The size, then `magic` and `shift` such that `(n * magic / 2^32 + n) >> shift` is `n / size` for
/// any `n` below 2^31.
pub(in crate::backend::cuda) fn divisor(size: usize) -> [usize; 3] {
    let (size, power) = (size as u128, size.next_power_of_two() as u128);
    let magic = ((power - size) << 32) / size + 1;
    [size as usize, magic as usize, power.ilog2() as usize]
}

#[test]
fn multiplying_divides() {
    for size in (1..300).chain([641, 65_537, 1_000_000_007, (1 << 31) - 1]) {
        let [_, magic, shift] = divisor(size);
        for n in [
            0,
            1,
            size - 1,
            size,
            12_345_678,
            (1 << 31) / size * size - 1,
            (1 << 31) - 1,
        ] {
            assert_eq!((((n * magic) >> 32) + n) >> shift, n / size, "{n} / {size}");
        }
    }
}
