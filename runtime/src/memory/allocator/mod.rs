//! Two growing ranges of virtual memory: a heap for values that outlive a step, and the arena in
//! which each program places its own, around those of any others that are running.
//!
//! Pages are mapped when first needed and stay mapped, as a cache, until something else needs the
//! room. Because both ranges grow in place, no change of shapes strands a segment.
//!
//! A GPU has a second allocator, of *far* memory: the host's, pinned, which its kernels can reach.

mod moves;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering},
};

pub(crate) use self::moves::Destination;
use super::{
    ByKind, Bytes, Driver, Footprint, History, Holding, MemoryKind, Needs, Peak, Ranges,
    gaps_between,
    leases::{Leases, Load},
    needs::Kept,
};
use crate::error::{Error, ErrorKind, Result};

/// Cached heap pages are given back before the arena grows if they pass this share of the total.
const CACHE_SHARE: usize = 64;

const SMALLEST_SPAN: usize = 1 << 28;

/// Asking the system what it has left costs more than mapping less than this.
const WORTH_ASKING: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Zone {
    Heap,
    Arena,
}

struct Region {
    base: u64,
    span: usize,
    free: Ranges,
    mapped: Ranges,
}

#[derive(Clone, Copy, Default, Debug)]
pub(crate) struct Statistics {
    pub allocated: usize,
    pub reserved: usize,
    pub peak_allocated: usize,
    pub peak_reserved: usize,
    pub driver_allocations: usize,
    /// How often pages have been given back.
    pub releases: usize,
}

pub(crate) struct Allocator<D: Driver + ?Sized = dyn Driver> {
    driver: Box<D>,
    alignment: usize,
    /// Indexed by [`Zone`].
    regions: [Region; 2],
    blocks: BTreeMap<u64, Holding>,
    by_kind: ByKind,
    /// The part of the tensors' bytes that `Mean`s hold.
    running_sums: usize,
    leases: Leases,
    pub limit: Option<usize>,
    /// Those of all the programs that have been given memory.
    pub kernels: usize,
    statistics: Statistics,
    peak: Peak,
    /// How many blocks have ever been allocated.
    serial: u64,
    pub history: History,
    /// For tests: how many more requests succeed.
    pub grants_left: Option<usize>,
    pub far: Option<Box<Allocator>>,
    /// Inside `plan`.
    pub needs: Option<Needs>,
}

impl<D: Driver + ?Sized> Allocator<D> {
    pub fn new(mut driver: Box<D>, alignment: usize) -> Result<Self> {
        // Twice the capacity, so that holes in the addresses never fail a request that memory allows.
        let mut span = (driver.capacity() * 2).next_multiple_of(driver.page());
        // Valgrind, emulators and some kernels have fewer addresses to give.
        let base = loop {
            match driver.reserve(2 * span) {
                Err(_) if span > SMALLEST_SPAN => span = (span / 2).next_multiple_of(driver.page()),
                outcome => break outcome?,
            }
        };
        let region = |base| Region {
            base,
            span,
            free: Ranges::of(0..span),
            mapped: Ranges::default(),
        };
        Ok(Allocator {
            driver,
            alignment,
            regions: [region(base), region(base + span as u64)],
            blocks: BTreeMap::new(),
            by_kind: Default::default(),
            running_sums: 0,
            leases: Leases::default(),
            limit: None,
            kernels: 0,
            statistics: Statistics::default(),
            peak: Peak::default(),
            serial: 0,
            history: History::default(),
            grants_left: None,
            far: None,
            needs: None,
        })
    }

    pub fn alignment(&self) -> usize {
        self.alignment
    }

    pub fn page(&self) -> usize {
        self.driver.page()
    }

    pub fn arena_base(&self) -> u64 {
        self.addresses(Zone::Arena).start
    }

    pub(super) fn addresses(&self, zone: Zone) -> Range<u64> {
        let region = &self.regions[zone as usize];
        region.base..region.base + region.span as u64
    }

    /// `None` for an address of far memory.
    fn zone_of(&self, address: u64) -> Option<Zone> {
        let mut zones = [Zone::Heap, Zone::Arena].into_iter();
        zones.find(|zone| self.addresses(*zone).contains(&address))
    }

    /// A block's record, wherever it is.
    pub fn holding(&self, address: u64) -> Option<&Holding> {
        (self.blocks.get(&address)).or_else(|| self.far.as_ref()?.holding(address))
    }

    /// Its own blocks, and then those in far memory.
    pub fn all_blocks(&self) -> impl Iterator<Item = (&u64, &Holding)> {
        let far = self.far.iter().flat_map(|far| &far.blocks);
        self.blocks.iter().chain(far)
    }

    /// The figures of far memory, which are zeros if there is none.
    pub fn far_statistics(&self) -> Statistics {
        let far = self.far.as_ref();
        far.map(|far| far.statistics).unwrap_or_default()
    }

    /// The size of the block that serves a request.
    pub fn rounded(&self, bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(self.alignment)
    }

    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    pub fn peak(&self) -> &Peak {
        &self.peak
    }

    pub fn by_kind(&self) -> ByKind {
        self.by_kind
    }

    pub fn blocks(&self) -> &BTreeMap<u64, Holding> {
        &self.blocks
    }

    /// The most that can be reserved now: the limit, or what the device has left for us.
    pub fn ceiling(&self) -> usize {
        let device = self
            .statistics
            .reserved
            .saturating_add(self.driver.available());
        device
            .min(self.driver.capacity())
            .min(self.limit.unwrap_or(usize::MAX))
    }

    /// The bytes of the pages that the heap would need without the blocks at these addresses, and
    /// with new ones of these sizes.
    pub fn heap_need(&self, leaving: impl IntoIterator<Item = u64>, new: &[usize]) -> usize {
        let (heap, page) = (&self.regions[Zone::Heap as usize], self.page());
        let mut free = heap.free.clone();
        for address in leaving {
            let offset = (address - heap.base) as usize;
            let bytes = self.blocks.get(&address).map_or(0, |holding| holding.bytes);
            free.insert(offset..offset + bytes);
        }
        let (mut need, mut end) = (0_usize, 0);
        for bytes in new.iter().map(|bytes| self.rounded(*bytes)) {
            match free.best_fit(bytes) {
                Some(offset) => free.remove(offset..offset + bytes),
                None => need = need.saturating_add(bytes),
            }
        }
        for run in free.gaps(0..heap.span) {
            let start = (run.start / page * page).max(end);
            end = run.end.next_multiple_of(page);
            need = need.saturating_add(end - start);
        }
        need
    }

    /// The runs of the arena that unfinished steps and running programs occupy.
    pub fn arena_occupied(&self) -> Vec<Range<usize>> {
        let arena = &self.regions[Zone::Arena as usize];
        self.leases.joined_with(arena.free.gaps(0..arena.span))
    }

    /// How much of the arena a program can use with nothing more being mapped.
    pub fn arena_mapped(&self) -> usize {
        let first = self.regions[Zone::Arena as usize].mapped.iter().next();
        first.filter(|run| run.start == 0).map_or(0, |run| run.end)
    }

    /// The addresses that have memory, in order.
    pub fn mapped_runs(&self) -> Vec<Range<u64>> {
        let runs = self.regions.iter().flat_map(|region| {
            region
                .mapped
                .iter()
                .map(|run| region.base + run.start as u64..region.base + run.end as u64)
        });
        runs.collect()
    }

    /// Notes the end of a step, and says whether to warn of growth.
    pub fn end_step(&mut self, least_bytes: usize) -> bool {
        self.history
            .end_step(self.by_kind, self.statistics.reserved, least_bytes)
    }

    pub fn reset_peak(&mut self) {
        self.history.reset_peak();
        self.statistics.peak_reserved = self.statistics.reserved;
        self.statistics.peak_allocated = 0;
        self.peak = Peak::default();
        self.note_peak(None);
        self.far.iter_mut().for_each(|far| far.reset_peak());
    }

    /// Unmaps every page that holds nothing, in far memory too.
    pub fn empty_cache(&mut self) {
        self.trim_all();
        self.far.iter_mut().for_each(|far| far.trim_all());
    }

    /// The same, of its own pages alone.
    pub fn trim_all(&mut self) {
        self.trim(Zone::Heap);
        self.trim(Zone::Arena);
    }

    fn take_grant(&mut self, bytes: usize) -> Result<()> {
        if self.grants_left == Some(0) {
            return Err(self.shortage(bytes));
        }
        self.grants_left = self.grants_left.map(|left| left - 1);
        Ok(())
    }

    pub(super) fn allocate(&mut self, holding: Holding) -> Result<u64> {
        self.take_grant(holding.bytes)?;
        let heap = &self.regions[Zone::Heap as usize];
        match heap.free.best_fit(holding.bytes) {
            Some(offset) => self.allocate_at(Zone::Heap, offset, holding),
            None => Err(self.shortage(holding.bytes)),
        }
    }

    pub(super) fn allocate_far(&mut self, holding: Holding) -> Result<u64> {
        let bytes = holding.bytes;
        self.take_grant(bytes)?;
        let Some(far) = &mut self.far else {
            return Err(self.shortage(bytes));
        };
        let address = far.allocate(holding).map_err(|error| {
            error.noting("That is the host's memory, which holds what the GPU has no room for.")
        })?;
        far.note_peak(None);
        Ok(address)
    }

    pub(super) fn allocate_at(
        &mut self,
        zone: Zone,
        offset: usize,
        holding: Holding,
    ) -> Result<u64> {
        // Taken first, so that emptying the cache spares the pages that it already has.
        let range = offset..offset + holding.bytes;
        self.regions[zone as usize].free.remove(range.clone());
        if let Err(error) = self.back(zone, range.clone()) {
            self.regions[zone as usize].free.insert(range);
            return Err(error);
        }
        Ok(self.register(zone, offset, holding))
    }

    pub(super) fn free(&mut self, address: u64) {
        let Some(zone) = self.zone_of(address) else {
            return self.far.as_mut().expect("it is far").free(address);
        };
        let holding = self
            .blocks
            .remove(&address)
            .expect("a block was freed twice");
        let region = &mut self.regions[zone as usize];
        let offset = (address - region.base) as usize;
        region.free.insert(offset..offset + holding.bytes);
        self.by_kind[holding.kind as usize] -= holding.bytes;
        self.running_sums -= holding.running_sum_bytes();
        self.statistics.allocated -= holding.bytes;
        self.history.lines.remove(&holding);
    }

    pub fn state_bytes(&self) -> Kept {
        Kept {
            all: self.by_kind[MemoryKind::Optimizer as usize] + self.running_sums,
            running_sums: self.running_sums,
        }
    }

    pub(super) fn edit(&mut self, address: u64, edit: impl FnOnce(&mut Holding)) {
        let Some(holding) = self.blocks.get_mut(&address) else {
            return self.far.as_mut().expect("it is live").edit(address, edit);
        };
        self.by_kind[holding.kind as usize] -= holding.bytes;
        self.running_sums -= holding.running_sum_bytes();
        self.history.lines.remove(holding);
        edit(holding);
        self.history.lines.add(holding);
        if let Some(serial) = holding.serial.take_if(|_| holding.label.is_some()) {
            self.peak.reclassify(serial, holding);
            self.history.current.reclassify(serial, holding);
        }
        self.by_kind[holding.kind as usize] += holding.bytes;
        self.running_sums += holding.running_sum_bytes();
        let state = self.state_bytes();
        self.needs
            .iter_mut()
            .for_each(|needs| needs.note_state(state));
    }

    /// Gives one program what is free of the arena's first `extent` bytes, and the places of the
    /// blocks that it inherits. The result is the lease's number.
    pub(super) fn lease(&mut self, extent: usize, inherited: &[Range<usize>]) -> Result<usize> {
        self.take_grant(extent)?;
        let arena = &self.regions[Zone::Arena as usize];
        if extent > arena.span {
            return Err(self.shortage(extent));
        }
        let is_mapped = extent <= self.arena_mapped();
        if !is_mapped {
            let cached: usize = self.cached(Zone::Heap).iter().map(Range::len).sum();
            if cached > self.statistics.reserved / CACHE_SHARE {
                self.trim(Zone::Heap);
            }
        }
        let mut runs = gaps_between(self.arena_occupied(), 0..extent);
        runs.extend_from_slice(inherited);
        let lease = self.leases.add(runs);
        if is_mapped {
            return Ok(lease);
        }
        self.back(Zone::Arena, 0..extent)
            .map(|()| lease)
            .inspect_err(|_| self.end_lease(lease))
    }

    pub(super) fn end_lease(&mut self, lease: usize) {
        self.leases.remove(lease);
    }

    /// Counts a lease's program toward the peak from now on, or with `None` no longer.
    pub(super) fn set_running(&mut self, lease: usize, program: Option<&Arc<Footprint>>) {
        let load = program.map_or_else(Load::default, |program| Load::of(program));
        self.leases.set_load(lease, load);
        if let Some(running) = program {
            self.kernels += running.kernels;
            self.history.outlay.add(running);
            self.note_peak(program);
        }
    }

    /// Makes a block of what a program leaves at `offset` in its lease.
    pub(super) fn keep(&mut self, offset: usize, holding: Holding) -> u64 {
        let range = offset..offset + holding.bytes;
        self.regions[Zone::Arena as usize].free.remove(range);
        self.register(Zone::Arena, offset, holding)
    }

    /// Counts the live blocks and the running programs' temporaries toward the peak. Reports
    /// describe it by `program`.
    pub fn note_peak(&mut self, program: Option<&Arc<Footprint>>) {
        let Load { growth, workspace } = self.leases.load();
        let mut by_kind = self.by_kind;
        by_kind[MemoryKind::Activations as usize] += growth;
        by_kind[MemoryKind::Activations as usize] -= workspace;
        by_kind[MemoryKind::Workspace as usize] += workspace;
        let program = program.cloned();
        let peak = Peak {
            by_kind,
            program,
            serial: self.serial,
        };
        self.history.note(&peak);
        self.needs
            .iter_mut()
            .for_each(|needs| needs.note_peak(&peak));
        if peak.bytes() > self.statistics.peak_allocated {
            self.statistics.peak_allocated = peak.bytes();
            self.peak = peak;
        }
    }

    fn register(&mut self, zone: Zone, offset: usize, mut holding: Holding) -> u64 {
        holding.serial = (holding.kind == MemoryKind::Tensors).then_some(self.serial);
        self.serial += 1;
        let address = self.regions[zone as usize].base + offset as u64;
        holding.address.store(address, Ordering::Relaxed);
        self.by_kind[holding.kind as usize] += holding.bytes;
        self.running_sums += holding.running_sum_bytes();
        self.statistics.allocated += holding.bytes;
        self.history.lines.add(&holding);
        self.blocks.insert(address, holding);
        address
    }

    /// Maps the pages under `range`. If they do not fit, empties the cache and tries again.
    fn back(&mut self, zone: Zone, range: Range<usize>) -> Result<()> {
        let page = self.driver.page();
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        self.map(zone, pages.clone()).or_else(|_| {
            self.trim_all();
            self.map(zone, pages)
        })
    }

    fn map(&mut self, zone: Zone, pages: Range<usize>) -> Result<()> {
        let missing = self.regions[zone as usize].mapped.gaps(pages);
        let bytes: usize = missing.iter().map(Range::len).sum();
        let allowed = match bytes {
            WORTH_ASKING.. => self.ceiling(),
            _ => self.driver.capacity().min(self.limit.unwrap_or(usize::MAX)),
        };
        if self.statistics.reserved + bytes > allowed {
            return Err(self.shortage(bytes));
        }
        let (region, statistics) = (&mut self.regions[zone as usize], &mut self.statistics);
        for run in missing {
            // SAFETY: the run is within the region's reservation, and `mapped` lacks all of it.
            unsafe { self.driver.map(region.base + run.start as u64, run.len()) }?;
            statistics.driver_allocations += 1;
            statistics.reserved += run.len();
            statistics.peak_reserved = statistics.peak_reserved.max(statistics.reserved);
            region.mapped.insert(run);
        }
        Ok(())
    }

    /// The runs of mapped pages that no block or running program touches.
    fn cached(&self, zone: Zone) -> Vec<Range<usize>> {
        let page = self.driver.page();
        let region = &self.regions[zone as usize];
        let free = match zone {
            Zone::Heap => region.free.iter().collect(),
            Zone::Arena => gaps_between(self.arena_occupied(), 0..region.span),
        };
        free.into_iter()
            .map(|run| run.start.next_multiple_of(page)..run.end / page * page)
            .filter(|pages| !pages.is_empty())
            .flat_map(|pages| region.mapped.within(pages))
            .collect()
    }

    fn trim(&mut self, zone: Zone) {
        for run in self.cached(zone) {
            let region = &mut self.regions[zone as usize];
            // SAFETY: the run is mapped, and no block or lease covers it, so nothing can use it.
            unsafe { self.driver.unmap(region.base + run.start as u64, run.len()) };
            self.statistics.reserved -= run.len();
            self.statistics.releases += 1;
            region.mapped.remove(run);
        }
    }

    fn shortage(&self, bytes: usize) -> Error {
        let message = format!(
            "out of memory: {} more is needed, with {} in use and a limit of {}",
            Bytes(bytes),
            Bytes(self.statistics.allocated),
            Bytes(self.ceiling()),
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }
}

impl<D: Driver + ?Sized> Drop for Allocator<D> {
    fn drop(&mut self) {
        // Each block and lease keeps the allocator alive, so this unmaps everything.
        self.empty_cache();
        let heap = &self.regions[Zone::Heap as usize];
        if self.statistics.reserved == 0 {
            // SAFETY: this is the reservation made by `new`, and none of it is mapped.
            unsafe { self.driver.release(heap.base, 2 * heap.span) };
        }
    }
}
