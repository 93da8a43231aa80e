//! The host's virtual memory.

use std::{io, path::Path};

use super::{Bytes, Driver, control_group::ControlGroup};
use crate::error::{Error, ErrorKind, Result};

pub(crate) struct HostDriver {
    page: usize,
    capacity: usize,
    groups: Vec<ControlGroup>,
}

impl HostDriver {
    pub fn new() -> Self {
        HostDriver::within(ControlGroup::limiting(Path::new("/")))
    }

    pub(super) fn within(mut groups: Vec<ControlGroup>) -> Self {
        let (page, machine) = system::page_and_capacity();
        groups.retain(|group| group.limit < machine);
        let capacity = groups
            .iter()
            .map(|group| group.limit)
            .min()
            .unwrap_or(machine);
        HostDriver {
            page,
            capacity,
            groups,
        }
    }
}

/// What Linux could still give without killing a process. Other systems have no such file.
fn spare() -> Option<usize> {
    let table = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |name: &str| {
        let figure = table.lines().find_map(|line| line.strip_prefix(name))?;
        Some(figure.trim().strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
    };
    Some(bytes("MemAvailable:")? + bytes("SwapFree:").unwrap_or(0))
}

fn refused(bytes: usize) -> Error {
    let cause = io::Error::last_os_error();
    let message = format!(
        "out of memory: the system refused {}: {cause}",
        Bytes(bytes)
    );
    Error::new(ErrorKind::OutOfMemory, message)
}

impl Driver for HostDriver {
    fn page(&self) -> usize {
        self.page
    }

    // Systems that overcommit would grant more than this, and then kill the process.
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn available(&self) -> usize {
        let rooms = self.groups.iter().filter_map(ControlGroup::room);
        rooms.fold(spare().unwrap_or(self.capacity), usize::min)
    }

    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        system::reserve(bytes).ok_or_else(|| refused(bytes))
    }

    unsafe fn map(&mut self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller passes unused pages of our reservation.
        let mapped = unsafe { system::commit(address, bytes) };
        mapped.then_some(()).ok_or_else(|| refused(bytes))
    }

    unsafe fn unmap(&mut self, address: u64, bytes: usize) {
        // SAFETY: the caller passes unused pages of our reservation.
        unsafe { system::decommit(address, bytes) }
    }

    unsafe fn release(&mut self, address: u64, bytes: usize) {
        // SAFETY: the caller passes a whole, unused reservation.
        unsafe { system::release(address, bytes) }
    }
}

#[cfg(unix)]
mod system {
    use libc::{MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

    /// The allocator reserves four times the capacity; this leaves the program a third of a
    /// limited address space.
    const ADDRESSES_PER_BYTE: usize = 6;

    pub fn page_and_capacity() -> (usize, usize) {
        let mut addresses = libc::rlimit {
            rlim_cur: libc::RLIM_INFINITY,
            rlim_max: 0,
        };
        // SAFETY: these only read settings, the last into a live struct.
        let (page, pages, _) = unsafe {
            (
                libc::sysconf(libc::_SC_PAGESIZE) as usize,
                libc::sysconf(libc::_SC_PHYS_PAGES) as usize,
                libc::getrlimit(libc::RLIMIT_AS, &mut addresses),
            )
        };
        let addresses = usize::try_from(addresses.rlim_cur).unwrap_or(usize::MAX);
        let machine = page.saturating_mul(pages);
        (page, machine.min(addresses / ADDRESSES_PER_BYTE))
    }

    pub fn reserve(bytes: usize) -> Option<u64> {
        // SAFETY: without `MAP_FIXED` the system picks unused addresses.
        unsafe { inaccessible(0, bytes, 0) }
    }

    unsafe fn inaccessible(address: u64, bytes: usize, flags: i32) -> Option<u64> {
        let flags = flags | MAP_PRIVATE | MAP_ANON;
        // SAFETY: the caller either names no address or owns the range.
        let start = unsafe { libc::mmap(address as *mut _, bytes, PROT_NONE, flags, -1, 0) };
        if start == MAP_FAILED {
            return None;
        }
        #[cfg(target_os = "linux")]
        // SAFETY: advice on the range just mapped. Huge pages spare the TLB in matrix products.
        unsafe {
            libc::madvise(start, bytes, libc::MADV_HUGEPAGE)
        };
        Some(start as u64)
    }

    pub unsafe fn commit(address: u64, bytes: usize) -> bool {
        // SAFETY: the caller owns the range.
        unsafe { libc::mprotect(address as *mut _, bytes, PROT_READ | PROT_WRITE) == 0 }
    }

    pub unsafe fn decommit(address: u64, bytes: usize) {
        // SAFETY: the caller owns the range. Mapping over it discards its pages.
        unsafe { inaccessible(address, bytes, MAP_FIXED) };
    }

    pub unsafe fn release(address: u64, bytes: usize) {
        // SAFETY: the caller owns the range.
        unsafe { libc::munmap(address as *mut _, bytes) };
    }
}

#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::{
        Memory::{
            MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
            VirtualAlloc, VirtualFree,
        },
        SystemInformation::GetPhysicallyInstalledSystemMemory,
    };

    pub fn page_and_capacity() -> (usize, usize) {
        // Windows refuses what it cannot back, so a generous guess is harmless if the query fails.
        let mut kibibytes = 0;
        // SAFETY: writes one live integer.
        let known = unsafe { GetPhysicallyInstalledSystemMemory(&mut kibibytes) } != 0;
        (
            4096,
            if known {
                kibibytes as usize * 1024
            } else {
                1 << 40
            },
        )
    }

    pub fn reserve(bytes: usize) -> Option<u64> {
        // SAFETY: with no address given, the system picks unused ones.
        let start = unsafe { VirtualAlloc(std::ptr::null(), bytes, MEM_RESERVE, PAGE_NOACCESS) };
        (!start.is_null()).then_some(start as u64)
    }

    pub unsafe fn commit(address: u64, bytes: usize) -> bool {
        // SAFETY: the caller owns the range.
        !unsafe { VirtualAlloc(address as *const _, bytes, MEM_COMMIT, PAGE_READWRITE) }.is_null()
    }

    pub unsafe fn decommit(address: u64, bytes: usize) {
        // SAFETY: the caller owns the range.
        unsafe { VirtualFree(address as *mut _, bytes, MEM_DECOMMIT) };
    }

    pub unsafe fn release(address: u64, _bytes: usize) {
        // SAFETY: the caller owns the reservation.
        unsafe { VirtualFree(address as *mut _, 0, MEM_RELEASE) };
    }
}
