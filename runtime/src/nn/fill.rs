//! Replacing many stores' contents: all or none, and without a second copy of them on the device.

use std::{
    hash::{DefaultHasher, Hasher},
    panic::Location,
    sync::Arc,
};

use crate::{
    device::{self, Device},
    dtype::DType,
    engine::Store,
    error::{Result, Site},
    io::Stored,
    memory::{Block, Place},
    ops::Ops,
    tensor::Tensor,
};

/// A tensor in memory, or in a file.
#[derive(Clone)]
pub(crate) enum WeightSource {
    Held(Tensor),
    Stored(Stored),
}

impl WeightSource {
    pub fn shape(&self) -> &[usize] {
        match self {
            WeightSource::Held(tensor) => tensor.shape(),
            WeightSource::Stored(stored) => stored.shape(),
        }
    }

    pub fn dtype(&self) -> Result<DType> {
        match self {
            WeightSource::Held(tensor) => Ok(tensor.dtype()),
            WeightSource::Stored(stored) => stored.dtype(),
        }
    }

    #[track_caller]
    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            WeightSource::Held(tensor) => Ok(tensor.clone()),
            WeightSource::Stored(stored) => stored.read(),
        }
    }

    /// A hash of the values as `dtype`, to compare two sources without holding either.
    #[track_caller]
    pub fn fingerprint(&self, dtype: DType) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        match self {
            WeightSource::Held(tensor) => tensor.to_dtype(dtype).with_bytes(|bytes| {
                hasher.write(bytes);
                Ok(())
            })?,
            WeightSource::Stored(stored) => {
                stored.inspect(dtype, &mut |piece| hasher.write(piece))?
            }
        }
        Ok(hasher.finish())
    }

    fn write(&self, dtype: DType, block: &mut Block, staging: &mut [u8]) -> Result<()> {
        if !block.pool.is_backed() {
            return Ok(());
        }
        match (self, block.host_bytes_mut()) {
            (WeightSource::Stored(stored), Some(bytes)) => stored.read_into(dtype, bytes),
            (WeightSource::Stored(stored), None) => {
                let staged = &mut staging[..block.len()];
                stored.read_into(dtype, staged)?;
                device::overwrite(block, staged)
            }
            (WeightSource::Held(tensor), _) => {
                tensor.with_bytes(|bytes| device::overwrite(block, bytes))
            }
        }
    }
}

struct Change<'a> {
    store: &'a Store,
    source: WeightSource,
    place: Place,
    /// For a store whose own block cannot be written over, as when a snapshot shares it.
    spare: Option<Block>,
}

/// Changes that have been checked and have all their memory.
pub(crate) struct Filling<'a> {
    changes: Vec<Change<'a>>,
    /// Host memory for the largest tensor that goes from a file to a GPU.
    staging: Vec<u8>,
    site: Site,
}

impl Change<'_> {
    /// The tensor, if the store can simply share its memory.
    fn shareable(&self) -> Option<&Tensor> {
        match &self.source {
            WeightSource::Held(tensor) if tensor.device().place() == self.place => Some(tensor),
            _ => None,
        }
    }
}

impl<'a> Filling<'a> {
    /// Does all that can fail, short of a disk or device that stops working. Shapes must agree.
    #[track_caller]
    pub fn prepare(targets: Vec<(&'a Store, WeightSource, Place)>) -> Result<Self> {
        let (site, mut changes, mut staged) = (Location::caller(), Vec::new(), 0);
        for (store, mut source, place) in targets {
            Device::at(place).take_parked()?;
            match &mut source {
                WeightSource::Held(tensor) => {
                    if tensor.dtype() != store.meta.dtype {
                        *tensor = tensor.to_dtype(store.meta.dtype);
                    }
                    device::require_usable(&tensor.storage()?)?;
                }
                WeightSource::Stored(stored) => {
                    stored.verify(store.meta.dtype)?;
                    if place != Place::Cpu {
                        staged = staged.max(store.meta.bytes());
                    }
                }
            }
            let mut change = Change {
                store,
                source,
                place,
                spare: None,
            };
            if change.shareable().is_none() && !store.can_overwrite(place) {
                change.spare = Some(device::allocate(place, store.meta.bytes(), site)?);
            }
            changes.push(change);
        }
        Ok(Filling {
            changes,
            staging: crate::memory::filled(0, staged)?,
            site,
        })
    }

    pub fn commit(mut self) -> Result<()> {
        let stores = Vec::from_iter(self.changes.iter().map(|change| change.store));
        let committed = Store::change_all(&stores, |claimed| {
            self.changes
                .into_iter()
                .zip(claimed)
                .try_for_each(|(change, claimed)| {
                    let store = change.store;
                    if let Some(tensor) = change.shareable() {
                        claimed.set(tensor.storage()?);
                        return Ok(());
                    }
                    let mut write = |block: &mut Block| {
                        change
                            .source
                            .write(store.meta.dtype, block, &mut self.staging)
                    };
                    let mut block = match change.spare {
                        Some(block) => block,
                        None => match claimed.overwrite(&mut write) {
                            Some(outcome) => return outcome,
                            // Another thread has taken a snapshot since.
                            None => device::allocate(change.place, store.meta.bytes(), self.site)?,
                        },
                    };
                    write(&mut block)?;
                    claimed.set(Arc::new(block));
                    Ok(())
                })
        });
        committed.map_err(|error| error.noting("This came partway, so only some tensors are new."))
    }
}

/// Gives each store its tensor, on the place beside it, or changes nothing.
#[track_caller]
pub(crate) fn fill(stores: &[(&Arc<Store>, &Tensor, Place)]) -> Result<()> {
    // Zeros that take no memory, as a frozen parameter's moments do, stay that way.
    let is_zero = |bytes: &[u8]| Ok(bytes.iter().all(|byte| *byte == 0));
    let targets = stores
        .iter()
        .filter(|(store, tensor, _)| {
            store.content().is_some() || !tensor.with_bytes(is_zero).unwrap_or(false)
        })
        .map(|&(store, tensor, place)| (&**store, WeightSource::Held(tensor.clone()), place));
    Filling::prepare(targets.collect())?.commit()
}
