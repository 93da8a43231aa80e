//! Moving weights and optimizer state between a GPU and its host.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Fitter;
use crate::{
    backend::Queue,
    compile::{Scene, Source},
    error::Result,
    memory::{Allocator, Destination, Holding, MemoryKind, Pool},
    sorting::Sorting,
};

/// Smaller blocks go last: each takes a transfer of its own, and frees little.
const SLIGHT: usize = 64 << 10;

/// Something that could leave the device's heap.
#[derive(Clone, Copy)]
pub(super) enum Movable {
    Block {
        address: u64,
        /// If the program does not use it, so that others will pay: its bytes.
        idle_bytes: usize,
    },
    /// State that the program makes.
    Export { slot: usize },
}

impl Movable {
    pub fn address(&self) -> Option<u64> {
        match self {
            Movable::Block { address, .. } => Some(*address),
            Movable::Export { .. } => None,
        }
    }
}

/// In the order of leaving.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    LookedUp,
    OnlyUpdated,
    Idle,
    Multiplied,
    Slight,
}

impl Rank {
    fn of(bytes: usize, [waited_for, behind]: [usize; 2]) -> Rank {
        match behind {
            _ if bytes < SLIGHT => Rank::Slight,
            0 if waited_for <= bytes / 2 => Rank::LookedUp,
            0 => Rank::OnlyUpdated,
            _ => Rank::Multiplied,
        }
    }

    fn of_idle(holding: &Holding) -> Rank {
        match holding.kind {
            _ if holding.bytes < SLIGHT => Rank::Slight,
            MemoryKind::Optimizer => Rank::OnlyUpdated,
            MemoryKind::Weights => Rank::Idle,
            _ => Rank::Slight,
        }
    }
}

/// A program's tensors stay where it put them, but for those that would only keep a page from being freed.
pub(super) fn may_move(allocator: &Allocator, holding: &Holding) -> bool {
    allocator.far.is_some()
        && (holding.is_state()
            || holding.kind == MemoryKind::Tensors && holding.bytes < allocator.page() / 2)
}

pub(super) fn relocate(
    pool: &Arc<Pool>,
    queue: &mut Queue,
    address: u64,
    to: Destination,
) -> Result<()> {
    pool.relocate(address, to, |to, from, bytes| queue.slide(to, from, bytes))
}

/// Moves these blocks to the host, whose pages are all pinned at once.
pub(super) fn send_away(pool: &Arc<Pool>, queue: &mut Queue, addresses: &[u64]) -> Result<()> {
    let allocator = pool.allocator();
    let holdings = addresses
        .iter()
        .filter_map(|address| allocator.holding(*address));
    let total = holdings.fold(None, |sum: Option<(usize, _)>, own| {
        Some((sum.map_or(0, |sum| sum.0) + own.bytes, own.site))
    });
    drop(allocator);
    total
        .map(|(bytes, site)| pool.allocate_far(bytes, site, true))
        .transpose()?;
    addresses
        .iter()
        .try_for_each(|address| relocate(pool, queue, *address, Destination::Far))
}

/// Moves state to the host until the heap, with new blocks of these sizes, is within the limit. If that
/// cannot be, nothing moves.
pub(crate) fn make_room(pool: &Arc<Pool>, queue: &mut Queue, new: &[usize]) -> Result<()> {
    let allocator = pool.allocator();
    let mut movable = Vec::from_iter(
        allocator
            .blocks()
            .iter()
            .filter(|(_, own)| may_move(&allocator, own)),
    );
    movable.order_by(|(address, own)| (Rank::of_idle(own), std::cmp::Reverse(**address)));
    let addresses = Vec::from_iter(movable.iter().map(|(address, _)| **address));
    let arena = allocator
        .arena_occupied()
        .last()
        .map_or(0, |run| run.end.next_multiple_of(allocator.page()));
    let room = allocator.ceiling().saturating_sub(arena);
    let counts = Vec::from_iter(0..=addresses.len());
    let count = counts.partition_point(|count| {
        allocator.heap_need(addresses[..*count].iter().copied(), new) > room
    });
    drop(allocator);
    send_away(pool, queue, addresses.get(..count).unwrap_or_default())
}

/// Moves state back to the device, as far as that leaves an arena of `wanted` bytes.
pub(crate) fn bring_back(pool: &Arc<Pool>, queue: &mut Queue, wanted: usize) {
    let allocator = pool.allocator();
    let far = allocator.far.iter().flat_map(|far| far.blocks());
    let mut away = Vec::from_iter(far.filter(|(_, own)| own.kind != MemoryKind::Activations));
    away.order_by(|(_, own)| std::cmp::Reverse(Rank::of_idle(own)));
    let mut spare =
        (allocator.ceiling()).saturating_sub(allocator.heap_need([], &[]).saturating_add(wanted));
    let fits = |(_, own): &(&u64, &Holding)| {
        spare
            .checked_sub(own.bytes)
            .map(|rest| spare = rest)
            .is_some()
    };
    let addresses = Vec::from_iter(away.into_iter().filter(fits).map(|(address, _)| *address));
    drop(allocator);
    // What does not fit after all stays where it is, and works there.
    let _ = (addresses.into_iter())
        .try_for_each(|address| relocate(pool, queue, address, Destination::Heap));
}

impl Fitter<'_> {
    /// All that could leave, the cheapest first.
    pub(super) fn movable(&self, scene: &Scene) -> Vec<Movable> {
        let allocator = self.pool.allocator();
        if allocator.far.is_none() {
            return Vec::new();
        }
        let (mut traffic, mut all) = (FxHashMap::default(), Vec::new());
        let new_state = FxHashMap::from_iter(
            scene
                .exports()
                .filter(|own| own.2)
                .map(|(slot, bytes, _)| (slot, bytes)),
        );
        for reliance in scene.reliances() {
            // Scattering those of one rank spreads their transfers over the step.
            let (slot, scattered) = (reliance.slot, reliance.slot.reverse_bits());
            if let Some(bytes) = new_state.get(&slot) {
                all.push((
                    Rank::of(*bytes, reliance.traffic),
                    scattered,
                    Movable::Export { slot },
                ));
            } else if let Some(storage) = self.inputs.get(slot).and_then(|data| data.storage())
                && matches!(self.program.slots[slot].source, Source::Heap { .. })
                && reliance.traffic != [0; 2]
            {
                traffic.insert(storage.address(), (reliance.traffic, scattered));
            }
        }
        for (&address, holding) in allocator
            .blocks()
            .iter()
            .filter(|(_, own)| may_move(&allocator, own))
        {
            let (rank, order, idle_bytes) =
                match traffic.get(&address).filter(|_| holding.is_state()) {
                    Some(&(traffic, scattered)) => (Rank::of(holding.bytes, traffic), scattered, 0),
                    None => (Rank::of_idle(holding), 0, holding.bytes),
                };
            all.push((
                rank,
                order,
                Movable::Block {
                    address,
                    idle_bytes,
                },
            ));
        }
        all.order_by(|(rank, order, _)| (*rank, *order));
        all.into_iter().map(|(.., movable)| movable).collect()
    }
}
