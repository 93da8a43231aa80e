//! Moving bytes between the host and devices.

use std::sync::Arc;

use super::{Device, DryRun};
use crate::{
    error::{ErrorKind, Result, Site},
    memory::{Block, Place, Storage},
};

/// A block with arbitrary contents. Inside `plan` it is only counted.
pub(crate) fn allocate(place: Place, bytes: usize, site: Site) -> Result<Block> {
    if let Some(dry_run) = DryRun::current() {
        return dry_run.pool(place)?.allocate(bytes, site);
    }
    let open = Device::at(place).open()?;
    match open.pool.allocate(bytes, site) {
        // The memory may be that of programs which other threads are running.
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            let mut turn = open.pool.turn();
            turn.be_alone();
            open.pool.allocate(bytes, site)
        }
        outcome => outcome,
    }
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
    if storage.pool.place == place {
        return Ok(storage.clone());
    }
    if let Some(dry_run) = DryRun::current() {
        return dry_run
            .pool(place)?
            .allocate(storage.len(), site)
            .map(Arc::new);
    }
    if let Some(bytes) = storage.host_bytes() {
        return write_bytes(place, bytes, site);
    }
    let mut block = allocate(Place::Cpu, storage.len(), site)?;
    read_bytes(
        storage,
        block
            .host_bytes_mut()
            .expect("the CPU's memory is the host's"),
    )?;
    moved(&Arc::new(block), place, site)
}
