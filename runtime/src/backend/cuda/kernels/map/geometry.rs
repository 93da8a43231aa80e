//! Sharing a map's points among threads: the host's side of `Walker`.

use crate::{
    backend::cuda::{
        card::Card,
        codegen::{GEOMETRY_NUMBERS, MapCode, Stride},
        kernels::geometry::{THREADS, WARP, divisor},
        signals::TICKETS,
    },
    kernel::{Axis, Map, Op, Sizes},
};

/// A block's share of the two innermost dimensions when it takes a tile, the second in packs.
const TILE: [usize; 2] = [32, 8];

/// The fields of the kernel's `Geometry`, and what the host needs beside them.
#[derive(Default)]
pub(super) struct Geometry {
    pub blocks: usize,
    packed_blocks: usize,
    packed_items: usize,
    items: usize,
    /// The points of a flat map that packs take.
    packed_points: usize,
    turns: usize,
    log_run: usize,
    log_lanes: usize,
    pub splits: usize,
    pub first_ticket: usize,
    tiled: [usize; 2],
    sizes: Sizes,
    pub workspace_bytes: usize,
}

/// How many lanes, in how many blocks, share each row.
struct Sharing {
    /// The points that go together: a lane's turn along a row, or else neighbouring rows.
    group: usize,
    turns: usize,
    lanes: usize,
    splits: usize,
}

impl Sharing {
    /// This settles the order of sums, so it may depend on nothing but the axis and the card.
    fn new(Axis { outer, len, inner }: Axis, card: &Card) -> Self {
        /// A lane takes this many turns, if there are rows enough to fill the card.
        const TURNS_EACH: usize = 4;
        const MAX_PARTIALS_EACH: usize = 8;
        let group = |size: usize| {
            [8, 4]
                .into_iter()
                .find(|n| size.is_multiple_of(*n))
                .unwrap_or(1)
        };
        let (group, items, turns, fewest_slots) = match inner {
            1 => (group(len), outer, len / group(len), 1),
            _ => {
                let (group, items) = (group(inner), outer * inner / group(inner));
                // A narrower line, where it leaves fewer threads with no item.
                let line = match items < THREADS && group > 1 {
                    true if (1..=8).contains(&(items % 16)) => WARP / 4,
                    true => WARP / 2,
                    false => WARP,
                };
                (group, items, len, items.next_power_of_two().min(line))
            }
        };
        // As many blocks as surely run at once: a few more would take as long again.
        let full = (4 * card.multiprocessors).min(TICKETS / 4);
        let each = (items * turns / (2 * full * THREADS)).clamp(1, TURNS_EACH);
        let lanes = turns
            .div_ceil(each)
            .next_power_of_two()
            .min(THREADS / fewest_slots);
        // The last block to finish takes in the others' results by itself, which must stay a small
        // part of the whole.
        let most = (MAX_PARTIALS_EACH * lanes).max((turns / 2).isqrt());
        let splits = match turns / (lanes * TURNS_EACH) {
            ..=2 => 1,
            possible => possible
                .min(full / items.div_ceil(THREADS / lanes))
                .clamp(1, most),
        };
        Sharing {
            group,
            turns,
            lanes,
            splits,
        }
    }
}

/// Whether every pack that the code takes whole is aligned, and lies wholly inside or outside each
/// valid range. Operands themselves are aligned to 16 bytes.
fn is_aligned(map: &Map, code: &MapCode, pack: usize) -> bool {
    let last = map.domain.rank() - 1;
    map.code.iter().zip(&code.steps).all(|(instruction, step)| {
        let (Some(access), Some(reach)) = (&instruction.access, step.reach) else {
            return true;
        };
        let unit = match step.op {
            _ if reach.inner != Stride::One => 1,
            Op::Load(_) | Op::Store(_) => pack.min(16 / step.dtype.size()),
            Op::Uniform => 4,
            _ => 1,
        };
        let mut moves = access.strides[..last]
            .iter()
            .chain([&access.offset, &access.index_stride]);
        let range = access.range(last, &map.domain);
        moves.all(|step| step % unit as isize == 0)
            && range.start % pack == 0
            && (range.end % pack == 0 || range.end == map.domain.sizes[last])
    })
}

impl Geometry {
    pub fn new(map: &Map, code: &MapCode, card: &Card) -> Self {
        let (domain, pack) = (&map.domain, code.pack());
        let (last, numel) = (domain.rank() - 1, domain.numel());
        let mut geometry = Geometry {
            splits: 1,
            sizes: domain.sizes.clone(),
            ..Geometry::default()
        };
        // So few points are quicker with a thread each.
        let is_sparse = !code.reduces() && numel <= 2 * card.multiprocessors * THREADS;
        let may_pack = pack > 1 && !is_sparse && is_aligned(map, code, pack);
        if last == 0 && !code.reduces() {
            geometry.packed_items = if may_pack { numel / pack } else { 0 };
            geometry.packed_points = geometry.packed_items * pack;
            geometry.packed_blocks = geometry.packed_items.div_ceil(THREADS);
            geometry.blocks =
                geometry.packed_blocks + (numel - geometry.packed_points).div_ceil(THREADS);
            geometry.items = numel;
            return geometry;
        }
        let (axis, width) = (domain.axis(), domain.sizes[last]);
        let pack = if may_pack && width.is_multiple_of(pack) {
            pack
        } else {
            1
        };
        geometry.sizes[last] /= pack;
        geometry.items = numel / pack;
        geometry.blocks = geometry.items.div_ceil(THREADS);
        if code.reduces() {
            geometry.share_rows(axis, pack, code, card);
        } else if code.may_tile()
            && map
                .accesses()
                .any(|access| access.crosswise(domain) == Some(last - 1))
        {
            geometry.take_tiles(width);
        }
        if pack > 1 {
            (geometry.packed_blocks, geometry.packed_items) = (geometry.blocks, geometry.items);
        }
        geometry
    }

    fn share_rows(&mut self, axis: Axis, pack: usize, code: &MapCode, card: &Card) {
        let sharing = Sharing::new(axis, card);
        let (run, rows_each) = if axis.inner == 1 {
            (sharing.group / pack, 1)
        } else {
            (1, pack)
        };
        self.items = axis.outer * axis.inner / rows_each;
        (self.turns, self.splits) = (sharing.turns, sharing.splits);
        (self.log_run, self.log_lanes) = (run.ilog2() as usize, sharing.lanes.ilog2() as usize);
        let slots = THREADS / sharing.lanes;
        let tiles = self.items.div_ceil(slots);
        self.blocks = tiles * self.splits;
        if self.splits > 1 {
            let cells = tiles * (self.splits + 1) * code.reductions().count() * rows_each * slots;
            self.workspace_bytes = cells * size_of::<u64>();
        }
    }

    fn take_tiles(&mut self, width: usize) {
        let Some((_, sides)) = self.sizes.split_last_chunk_mut::<2>() else {
            return;
        };
        if sides[0] >= TILE[0] / 2 && sides[1] >= TILE[1] / 2 {
            self.tiled = [sides[0], width];
            *sides = [sides[0].div_ceil(TILE[0]), sides[1].div_ceil(TILE[1])];
            self.blocks = self.sizes.iter().product();
        }
    }

    pub fn tickets(&self) -> usize {
        if self.splits > 1 {
            self.blocks / self.splits
        } else {
            0
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = i64> {
        let fields: [usize; GEOMETRY_NUMBERS] = [
            self.packed_blocks,
            self.packed_items,
            self.items,
            self.packed_points,
            self.turns,
            self.log_run,
            self.log_lanes,
            self.splits,
            self.blocks / self.splits,
            self.first_ticket,
            self.tiled[0],
            self.tiled[1],
        ];
        let divisors = self.sizes.iter().flat_map(|size| divisor(*size));
        fields
            .into_iter()
            .chain(divisors)
            .map(|number| number as i64)
    }
}
