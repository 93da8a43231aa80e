//! Owned memory: blocks that free themselves, and a program's lease of the arena.

use std::{
    marker::PhantomData,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::{
    Allocator, Destination, Driver, Footprint, Holding, HostDriver, Label, MemoryKind, Place, Turn,
    Unbacked, allocator::Zone,
};
use crate::error::{Error, ErrorKind, Result, Site};

#[derive(Clone, Copy, PartialEq)]
enum Backing {
    Host,
    Device,
    None,
}

/// One device's memory.
pub(crate) struct Pool {
    pub place: Place,
    backing: Backing,
    arena: Range<u64>,
    far: Range<u64>,
    turns: RwLock<()>,
    allocator: Mutex<Allocator>,
}

/// The address of a real block, and its imitation.
type Twin = (u64, Block);

impl Pool {
    pub fn host() -> Result<Arc<Self>> {
        Pool::new(Place::Cpu, Backing::Host, Box::new(HostDriver::new()), None)
    }

    pub fn device(
        place: Place,
        driver: Box<dyn Driver>,
        far: Option<Box<dyn Driver>>,
    ) -> Result<Arc<Self>> {
        Pool::new(place, Backing::Device, driver, far)
    }

    /// Counts bytes as a real pool with such pages does, but has none.
    pub fn unbacked(place: Place, page: usize, far_page: Option<usize>) -> Result<Arc<Self>> {
        let driver = |page, base| Box::new(Unbacked { page, base }) as Box<dyn Driver>;
        let far = far_page.map(|page| driver(page, 1 << 62));
        Pool::new(place, Backing::None, driver(page, page as u64), far)
    }

    fn new(
        place: Place,
        backing: Backing,
        driver: Box<dyn Driver>,
        far: Option<Box<dyn Driver>>,
    ) -> Result<Arc<Self>> {
        let mut allocator = Allocator::new(driver, place.alignment())?;
        let far = far.map(|driver| Allocator::new(driver, place.alignment()));
        allocator.far = far.transpose()?.map(Box::new);
        Ok(Arc::new(Pool {
            place,
            backing,
            arena: allocator.addresses(Zone::Arena),
            far: (allocator.far.as_ref()).map_or(0..0, |far| far.addresses(Zone::Heap)),
            turns: RwLock::default(),
            allocator: Mutex::new(allocator),
        }))
    }

    /// An unbacked pool with this one's limits and blocks.
    /// They lie alike, since that decides which pages they share.
    pub fn imitation(&self) -> Result<(Arc<Self>, Vec<Twin>)> {
        let real = self.allocator();
        let far_page = real.far.as_ref().map(|far| far.page());
        let (pool, mut blocks) = (
            Pool::unbacked(self.place, real.page(), far_page)?,
            Vec::new(),
        );
        let heap = real.addresses(Zone::Heap);
        for (&address, holding) in real.all_blocks() {
            let zones = [(Zone::Heap, &heap), (Zone::Arena, &self.arena)];
            let near = zones.into_iter().find(|(_, all)| all.contains(&address));
            let block = pool.block(holding.clone(), false, |own, holding| match near {
                Some((zone, all)) => own.allocate_at(zone, (address - all.start) as usize, holding),
                None => own.allocate_far(holding),
            });
            blocks.push((address, block?));
        }
        let mut own = pool.allocator();
        own.limit = real.limit;
        if let Some((own, real)) = own.far.as_mut().zip(real.far.as_ref()) {
            own.limit = Some(real.ceiling());
        }
        drop(own);
        Ok((pool, blocks))
    }

    pub fn has_far(&self) -> bool {
        !self.far.is_empty()
    }

    pub fn is_backed(&self) -> bool {
        self.backing != Backing::None
    }

    pub fn allocator(&self) -> MutexGuard<'_, Allocator> {
        self.allocator.lock()
    }

    /// It holds no lock yet.
    pub fn turn(&self) -> Turn<'_> {
        Turn::new(&self.turns)
    }

    /// A block on the heap, with arbitrary contents.
    pub fn allocate(self: &Arc<Self>, bytes: usize, site: Site) -> Result<Block> {
        let block = self.allocate_quietly(bytes, site)?;
        self.allocator().note_peak(None);
        Ok(block)
    }

    /// As [`Pool::allocate`], for a caller that notes the peak once it has all that it needs.
    pub fn allocate_quietly(self: &Arc<Self>, bytes: usize, site: Site) -> Result<Block> {
        let holding = Holding::new(bytes, MemoryKind::Tensors, site);
        self.block(holding, false, Allocator::allocate)
    }

    /// A block in far memory. If it `is_left`, it is for a later program of the step.
    pub fn allocate_far(
        self: &Arc<Self>,
        bytes: usize,
        site: Site,
        is_left: bool,
    ) -> Result<Block> {
        let kind = if is_left {
            MemoryKind::Activations
        } else {
            MemoryKind::Tensors
        };
        self.block(
            Holding::new(bytes, kind, site),
            is_left,
            Allocator::allocate_far,
        )
    }

    /// Moves the block at `address`, by way of `copy`, which is given the new place, the old and the
    /// length. No span of that block may be in use: on a GPU the caller holds the runner, and on the
    /// CPU the block is its step's own.
    pub fn relocate(
        self: &Arc<Self>,
        address: u64,
        to: Destination,
        copy: impl FnOnce(Span, Span, usize) -> Result<()>,
    ) -> Result<()> {
        self.allocator()
            .relocate(address, to, |to, from, bytes| match self.is_backed() {
                true => copy(
                    Span::new(self, to, bytes),
                    Span::new(self, from, bytes),
                    bytes,
                ),
                false => Ok(()),
            })
    }

    /// What is free of the arena's first `extent` bytes, and the places of inherited blocks.
    pub fn lease(self: &Arc<Self>, extent: usize, inherited: &[Range<usize>]) -> Result<Lease> {
        let number = self.allocator().lease(extent, inherited)?;
        Ok(Lease {
            pool: self.clone(),
            number,
            extent,
            end: inherited.iter().map(|run| run.end).fold(extent, usize::max),
        })
    }

    fn block(
        self: &Arc<Self>,
        mut holding: Holding,
        is_left: bool,
        allocate: impl FnOnce(&mut Allocator, Holding) -> Result<u64>,
    ) -> Result<Block> {
        let (mut allocator, bytes) = (self.allocator(), holding.bytes);
        (holding.bytes, holding.address) = (allocator.rounded(bytes), Arc::default());
        let address = holding.address.clone();
        allocate(&mut allocator, holding)?;
        Ok(Block {
            pool: self.clone(),
            is_left,
            address,
            bytes,
        })
    }
}

/// A value's bytes. They change only while one program holds every reference.
pub(crate) type Storage = Arc<Block>;

pub(crate) struct Block {
    pub pool: Arc<Pool>,
    /// A program has left it for a later one of its step, which it must not outlast.
    pub is_left: bool,
    /// It changes only under the allocator's lock.
    address: Arc<AtomicU64>,
    bytes: usize,
}

impl Block {
    /// Fails if this is only counted.
    #[inline]
    pub fn require_data(&self) -> Result<()> {
        let message = "a tensor or module that was made inside `plan` has no data, so it cannot be used outside";
        if self.pool.is_backed() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Usage, message))
        }
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.address.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn is_far(&self) -> bool {
        self.pool.far.contains(&self.address())
    }

    /// Where in the arena this block is, if it is there.
    pub fn arena_offset(&self) -> Option<usize> {
        let (address, arena) = (self.address(), &self.pool.arena);
        (arena.contains(&address)).then(|| (address - arena.start) as usize)
    }

    fn edit(&self, edit: impl FnOnce(&mut Holding)) {
        let mut allocator = self.pool.allocator();
        allocator.edit(self.address(), edit);
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        Span::new(&self.pool, self.address(), self.bytes)
    }

    /// The contents, if this is host memory.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        // SAFETY: the block is mapped host memory, which the system gave us zeroed, and a program
        // writes to it only while it holds every reference, so never during this borrow.
        let bytes =
            || unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.bytes) };
        (self.pool.backing == Backing::Host).then(bytes)
    }

    pub fn host_bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `host_bytes`, and the borrow is exclusive.
        let bytes =
            || unsafe { std::slice::from_raw_parts_mut(self.address() as *mut u8, self.bytes) };
        (self.pool.backing == Backing::Host).then(bytes)
    }

    /// Names the line that has taken this block as a tensor.
    pub fn keep_at(&self, site: Site) {
        self.edit(|holding| holding.kept_at = Some(site));
    }

    /// That of the parameter or buffer that it belongs to.
    pub fn weight_name(&self) -> Option<String> {
        let allocator = self.pool.allocator();
        allocator
            .holding(self.address())
            .filter(|holding| holding.kind == MemoryKind::Weights)?
            .name()
    }

    /// Counts this block as the state that `label` names.
    pub fn label(&self, label: &Arc<Label>) {
        self.edit(|holding| {
            holding.kind = label.kind;
            holding.label = Some(label.clone());
        });
    }

    /// Counts this block as a plain tensor again if `label` is still the one that it bears.
    pub fn unlabel(&self, label: &Arc<Label>) {
        self.edit(|holding| {
            if holding
                .label
                .take_if(|own| Arc::ptr_eq(own, label))
                .is_some()
            {
                holding.kind = MemoryKind::Tensors;
            }
        });
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut allocator = self.pool.allocator();
        allocator.free(self.address());
    }
}

/// A part of the arena, mapped for as long as one program runs.
pub(crate) struct Lease {
    pool: Arc<Pool>,
    number: usize,
    extent: usize,
    /// With the places that it inherits.
    end: usize,
}

impl Lease {
    /// Counts the program's temporaries as live while `run` lasts.
    pub fn counting<T>(&self, program: &Arc<Footprint>, run: impl FnOnce() -> T) -> T {
        (self.pool.allocator()).set_running(self.number, Some(program));
        let outcome = run();
        self.pool.allocator().set_running(self.number, None);
        outcome
    }

    #[inline]
    pub fn span(&self, offset: usize, bytes: usize) -> Span<'_> {
        assert!(offset + bytes <= self.extent, "placed outside the lease");
        Span::new(&self.pool, self.pool.arena.start + offset as u64, bytes)
    }

    /// Keeps a value where the program left it, for a later program of its step.
    pub fn keep(&self, offset: usize, bytes: usize, site: Site) -> Block {
        assert!(offset + bytes <= self.end, "kept outside the lease");
        let holding = Holding::new(bytes, MemoryKind::Activations, site);
        let kept = (self.pool).block(holding, true, |own, holding| Ok(own.keep(offset, holding)));
        kept.expect("it has its memory")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.allocator().end_lease(self.number);
    }
}

/// Memory that stays mapped for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pool: *const Pool,
    address: u64,
    bytes: usize,
    owner: PhantomData<&'a ()>,
}

impl Span<'_> {
    fn new(pool: &Arc<Pool>, address: u64, bytes: usize) -> Self {
        let (pool, owner) = (Arc::as_ptr(pool), PhantomData);
        Span {
            pool,
            address,
            bytes,
            owner,
        }
    }

    pub fn after(self, offset: usize) -> Self {
        Span {
            address: self.address + offset as u64,
            bytes: self.bytes.checked_sub(offset).expect("it lies inside"),
            ..self
        }
    }

    /// The address, after checking that this is `pool`'s memory and holds `bytes`.
    #[inline]
    pub fn address_in(&self, pool: &Arc<Pool>, bytes: usize) -> u64 {
        assert!(self.pool == Arc::as_ptr(pool), "another device's memory");
        assert!(bytes <= self.bytes, "a buffer is too small");
        self.address
    }
}
