//! Owned memory: blocks that free themselves, and a program's lease of the arena.

use std::{fmt, marker::PhantomData, ops::Range, sync::Arc};

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::{
    Allocator, Driver, Footprint, Holding, HostDriver, Label, MemoryKind, Turn, Unbacked,
    allocator::Zone,
};
use crate::error::{Error, ErrorKind, Result, Site};

/// Which device memory belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Cpu,
    Cuda(usize),
}

impl Place {
    fn alignment(self) -> usize {
        match self {
            Place::Cpu => 64,
            Place::Cuda(_) => 256,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Place::Cpu => f.write_str("cpu"),
            Place::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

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
    arena_base: u64,
    turns: RwLock<()>,
    allocator: Mutex<Allocator>,
}

impl Pool {
    pub fn host() -> Result<Arc<Self>> {
        Pool::new(Place::Cpu, Backing::Host, Box::new(HostDriver::new()))
    }

    pub fn device(place: Place, driver: Box<dyn Driver>) -> Result<Arc<Self>> {
        Pool::new(place, Backing::Device, driver)
    }

    /// Counts bytes as a real pool does, but has none.
    pub fn unbacked(place: Place, page: usize) -> Result<Arc<Self>> {
        Pool::new(place, Backing::None, Box::new(Unbacked { page }))
    }

    fn new(place: Place, backing: Backing, driver: Box<dyn Driver>) -> Result<Arc<Self>> {
        let allocator = Allocator::new(driver, place.alignment())?;
        Ok(Arc::new(Pool {
            place,
            backing,
            arena_base: allocator.arena_base(),
            turns: RwLock::default(),
            allocator: Mutex::new(allocator),
        }))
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
        self.allocate_as(Holding {
            bytes,
            kind: MemoryKind::Tensors,
            site,
            kept_at: None,
            label: None,
            serial: None,
        })
    }

    pub fn allocate_as(self: &Arc<Self>, mut holding: Holding) -> Result<Block> {
        let (mut allocator, bytes) = (self.allocator(), holding.bytes);
        holding.bytes = allocator.rounded(bytes);
        let address = allocator.allocate(holding)?;
        Ok(self.block(Zone::Heap, address, bytes))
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

    fn block(self: &Arc<Self>, zone: Zone, address: u64, bytes: usize) -> Block {
        let pool = self.clone();
        Block {
            pool,
            zone,
            address,
            bytes,
        }
    }
}

/// A value's bytes. They change only while one program holds every reference.
pub(crate) type Storage = Arc<Block>;

pub(crate) struct Block {
    pub pool: Arc<Pool>,
    zone: Zone,
    address: u64,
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

    pub fn in_arena(&self) -> bool {
        self.zone == Zone::Arena
    }

    /// Where in the arena this block is, if it is there.
    pub fn arena_offset(&self) -> Option<usize> {
        let offset = || (self.address - self.pool.arena_base) as usize;
        self.in_arena().then(offset)
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        Span::new(&self.pool, self.address, self.bytes)
    }

    /// The contents, if this is host memory.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        // SAFETY: the block is mapped host memory, which the system gave us zeroed, and a program
        // writes to it only while it holds every reference, so never during this borrow.
        let bytes = || unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) };
        (self.pool.backing == Backing::Host).then(bytes)
    }

    pub fn host_bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `host_bytes`, and the borrow is exclusive.
        let bytes =
            || unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) };
        (self.pool.backing == Backing::Host).then(bytes)
    }

    /// Names the line that has taken this block as a tensor.
    pub fn keep_at(&self, site: Site) {
        self.pool
            .allocator()
            .edit(self.address, |holding| holding.kept_at = Some(site));
    }

    /// That of the parameter or buffer that it belongs to.
    pub fn weight_name(&self) -> Option<String> {
        let allocator = self.pool.allocator();
        allocator
            .blocks()
            .get(&self.address)
            .filter(|holding| holding.kind == MemoryKind::Weights)?
            .name()
    }

    /// Counts this block as the state that `label` names.
    pub fn label(&self, label: &Arc<Label>) {
        self.pool.allocator().edit(self.address, |holding| {
            holding.kind = label.kind;
            holding.label = Some(label.clone());
        });
    }

    /// Counts this block as a plain tensor again if `label` is still the one that it bears.
    pub fn unlabel(&self, label: &Arc<Label>) {
        self.pool.allocator().edit(self.address, |holding| {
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
        self.pool.allocator().free(self.zone, self.address);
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
        Span::new(&self.pool, self.pool.arena_base + offset as u64, bytes)
    }

    /// Keeps a value where the program left it, for a later program of its step.
    pub fn keep(&self, offset: usize, bytes: usize, site: Site) -> Block {
        assert!(offset + bytes <= self.end, "kept outside the lease");
        let mut allocator = self.pool.allocator();
        let holding = Holding {
            bytes: allocator.rounded(bytes),
            kind: MemoryKind::Activations,
            site,
            kept_at: None,
            label: None,
            serial: None,
        };
        let address = allocator.keep(offset, holding);
        self.pool.block(Zone::Arena, address, bytes)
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

    /// The address, after checking that this is `pool`'s memory and holds `bytes`.
    #[inline]
    pub fn address_in(&self, pool: &Arc<Pool>, bytes: usize) -> u64 {
        assert!(self.pool == Arc::as_ptr(pool), "another device's memory");
        assert!(bytes <= self.bytes, "a buffer is too small");
        self.address
    }
}
