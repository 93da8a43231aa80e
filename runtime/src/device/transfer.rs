//! Moving bytes between the host and devices.

use std::sync::Arc;

use super::{Device, DryRun};
use crate::{
    error::{ErrorKind, Result, Site},
    fit,
    memory::{Block, Place, Pool, Storage},
};

/// The pool in which this thread's blocks lie. Inside `plan` they are only counted.
fn pool(place: Place) -> Result<Arc<Pool>> {
    match DryRun::current() {
        Some(dry_run) => dry_run.pool(place),
        None => Ok(Device::at(place).open()?.usable_pool()?.clone()),
    }
}

fn allocate_or(
    place: Place,
    bytes: usize,
    site: Site,
    otherwise: impl FnOnce(&Arc<Pool>) -> Result<Block>,
) -> Result<Block> {
    let pool = pool(place)?;
    match pool.allocate(bytes, site) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory && pool.has_far() => otherwise(&pool),
        // The memory may be that of programs which other threads are running.
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            let mut turn = pool.turn();
            turn.be_alone();
            pool.allocate(bytes, site)
        }
        Ok(block) if !pool.is_backed() && !pool.has_far() => {
            let mut allocator = pool.allocator();
            let (need, state) = (allocator.heap_need([], &[]), allocator.state_bytes());
            (allocator.needs.iter_mut()).for_each(|needs| needs.note_program(state, need, need));
            drop(allocator);
            Ok(block)
        }
        outcome => outcome,
    }
}

/// A block with arbitrary contents. A GPU moves state to the host to make room for it.
pub(crate) fn allocate(place: Place, bytes: usize, site: Site) -> Result<Block> {
    allocate_or(place, bytes, site, |pool| {
        let open = Device::at(place).open()?;
        let mut runner = open.runners.first();
        fit::make_room(pool, &mut runner.queue, &[bytes])?;
        pool.allocate(bytes, site)
    })
}

/// The same for a weight or other state, which lies on the host itself if its GPU is full.
pub(crate) fn allocate_state(place: Place, bytes: usize, site: Site) -> Result<Block> {
    allocate_or(place, bytes, site, |pool| {
        pool.allocate_far(bytes, site, false)
    })
}

/// Writes a block of the host or of the same device into part of another.
pub(crate) fn write_part(block: &mut Block, offset: usize, part: &Block) -> Result<()> {
    if let Some((memory, bytes)) = block.host_bytes_mut().zip(part.host_bytes()) {
        memory[offset..][..bytes.len()].copy_from_slice(bytes);
    } else if block.pool.is_backed() {
        let open = Device::at(block.pool.place).open()?;
        open.runners
            .first()
            .queue
            .fill(block.span().after(offset), part)?;
    }
    Ok(())
}

/// Replaces a block's contents, after the queued work that reads them.
pub(crate) fn overwrite(block: &mut Block, bytes: &[u8]) -> Result<()> {
    if let Some(memory) = block.host_bytes_mut() {
        memory.copy_from_slice(bytes);
    } else if block.pool.is_backed() {
        let open = Device::at(block.pool.place).open()?;
        open.runners.first().queue.upload(block.span(), bytes)?;
    }
    Ok(())
}

/// New storage that holds `bytes`.
pub(crate) fn write_bytes(place: Place, bytes: &[u8], site: Site) -> Result<Storage> {
    let mut block = allocate(place, bytes.len(), site)?;
    overwrite(&mut block, bytes)?;
    Ok(Arc::new(block))
}

/// Copies storage to the host, once the work that computes it has finished.
pub(crate) fn read_bytes(storage: &Storage, bytes: &mut [u8]) -> Result<()> {
    if let Some(memory) = storage.host_bytes() {
        bytes.copy_from_slice(memory);
        return Ok(());
    }
    storage.require_data()?;
    let open = Device::at(storage.pool.place).open()?;
    open.runners.first().download(storage.span(), bytes)
}

/// Fails if the storage has no data, unless this is inside `plan`, where none is needed.
pub(crate) fn require_usable(storage: &Storage) -> Result<()> {
    match DryRun::current() {
        Some(_) => Ok(()),
        None => storage.require_data(),
    }
}

/// The same bytes on `place`: the storage itself if it is there already.
pub(crate) fn moved(storage: &Storage, place: Place, site: Site) -> Result<Storage> {
    moved_by(allocate, storage, place, site)
}

/// The same, for a weight or other state.
pub(crate) fn moved_state(storage: &Storage, place: Place, site: Site) -> Result<Storage> {
    moved_by(allocate_state, storage, place, site)
}

fn moved_by(
    allocate: fn(Place, usize, Site) -> Result<Block>,
    storage: &Storage,
    place: Place,
    site: Site,
) -> Result<Storage> {
    if storage.pool.place == place {
        return Ok(storage.clone());
    }
    let mut block = allocate(place, storage.len(), site)?;
    match (block.host_bytes_mut(), storage.host_bytes()) {
        _ if DryRun::current().is_some() => {}
        (Some(memory), _) => read_bytes(storage, memory)?,
        (None, Some(bytes)) => overwrite(&mut block, bytes)?,
        (None, None) => write_part(&mut block, 0, &*moved(storage, Place::Cpu, site)?)?,
    }
    Ok(Arc::new(block))
}
