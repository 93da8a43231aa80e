//! Replacing many stores' contents: all or none, and without a second copy of them on the device.

use std::{
    hash::{DefaultHasher, Hasher},
    panic::Location,
    sync::Arc,
};

use crate::{
    device::{self, Device},
    dtype::DType,
    engine::{Birth, Form, Held, Store},
    error::{Result, Site},
    io::Stored,
    memory::{Block, Place},
    ops::Ops,
    shape::{Meta, Shape},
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

    /// Whether it is the bytes of a weight of this form, as a checkpoint has them.
    pub fn is_packed_as(&self, form: Form, shape: Shape) -> bool {
        let stored = form.stored(shape);
        form.quantization.is_some()
            && self.shape() == &*stored.shape
            && self.dtype().is_ok_and(|own| own == stored.dtype)
    }

    /// `stored` is the type that the block holds.
    fn write(&self, stored: DType, block: &mut Block, staging: &mut [u8]) -> Result<()> {
        if !block.pool.is_backed() {
            return Ok(());
        }
        match (self, block.host_bytes_mut()) {
            (WeightSource::Stored(own), Some(bytes)) => own.read_into(stored, bytes),
            (WeightSource::Stored(own), None) => {
                let staged = &mut staging[..block.len()];
                own.read_into(stored, staged)?;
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
    /// What the store's block holds.
    stored: Meta,
    place: Place,
    /// For a store whose own block cannot be written over, as when a snapshot shares it.
    spare: Option<Block>,
}

/// Changes that have been checked and have all their memory.
pub(crate) struct Filling<'a> {
    changes: Vec<Change<'a>>,
    /// Stores that are yet to be made, and are now to be made from a file; or that go back to zeros.
    unmade: Vec<(&'a Arc<Store>, Held)>,
    /// Host memory for the largest tensor that goes from a file to a GPU.
    staging: Vec<u8>,
    site: Site,
}

impl Change<'_> {
    /// The tensor, if the store can simply share its memory.
    fn shareable(&self) -> Option<&Tensor> {
        match &self.source {
            WeightSource::Held(tensor)
                if tensor.device().place() == self.place
                    && tensor.promise.as_unmade().is_none() =>
            {
                Some(tensor)
            }
            _ => None,
        }
    }
}

impl<'a> Filling<'a> {
    /// Does all that can fail, short of a disk or device that stops working. Shapes must agree.
    #[track_caller]
    pub fn prepare(targets: Vec<(&'a Arc<Store>, WeightSource, Place)>) -> Result<Self> {
        let (site, mut changes, mut staged) = (Location::caller(), Vec::new(), 0);
        let mut unmade = Vec::new();
        for (store, mut source, place) in targets {
            Device::at(place).take_parked()?;
            let form = store.form();
            let stored = form.stored(store.shape);
            let needs_packing =
                form.quantization.is_some() && !source.is_packed_as(form, store.shape);
            let packed = |storage| WeightSource::Held(Tensor::from_storage(stored, Ok(storage)));
            match &mut source {
                WeightSource::Held(tensor) if needs_packing => {
                    source = packed(tensor.storage_as(form, place, site)?)
                }
                WeightSource::Held(tensor) => {
                    if tensor.dtype() != stored.dtype {
                        *tensor = tensor.to_dtype(stored.dtype);
                    }
                    device::require_usable(&tensor.storage()?)?;
                }
                WeightSource::Stored(own) if store.is_unborn() && own.shape() == &*store.shape => {
                    own.verify(form.dtype)?;
                    let birth = Some(Birth::new(own.maker(site), form.dtype));
                    unmade.push((
                        store,
                        Held {
                            form,
                            content: None,
                            birth,
                        },
                    ));
                    continue;
                }
                WeightSource::Stored(own) if needs_packing => {
                    source = packed(own.maker(site)(form, place)?)
                }
                WeightSource::Stored(own) => {
                    own.verify(stored.dtype)?;
                    if place != Place::Cpu {
                        staged = staged.max(stored.bytes());
                    }
                }
            }
            let mut change = Change {
                store,
                source,
                stored,
                place,
                spare: None,
            };
            if change.shareable().is_none() && !store.can_overwrite(place) {
                change.spare = Some(device::allocate_state(place, stored.bytes(), site)?);
            }
            changes.push(change);
        }
        let siblings = Arc::<[_]>::from_iter(unmade.iter().map(|(store, _)| Arc::downgrade(store)));
        (unmade.iter_mut().flat_map(|(_, held)| &mut held.birth))
            .for_each(|own| own.siblings = siblings.clone());
        Ok(Filling {
            changes,
            unmade,
            staging: crate::memory::filled(0, staged)?,
            site,
        })
    }

    pub fn commit(mut self) -> Result<()> {
        let stores = self.changes.iter().map(|change| change.store);
        let stores = Vec::from_iter(stores.chain(self.unmade.iter().map(|(store, _)| &***store)));
        let committed = Store::change_all(&stores, |claimed| {
            let unmade = claimed[self.changes.len()..].iter().zip(self.unmade);
            unmade.for_each(|(claimed, (_, held))| claimed.set_held(held));
            self.changes
                .into_iter()
                .zip(claimed)
                .try_for_each(|(change, claimed)| {
                    if let Some(tensor) = change.shareable() {
                        claimed.set(tensor.storage()?);
                        return Ok(());
                    }
                    let mut write = |block: &mut Block| {
                        change
                            .source
                            .write(change.stored.dtype, block, &mut self.staging)
                    };
                    let mut block = match change.spare {
                        Some(block) => block,
                        None => match claimed.overwrite(&mut write) {
                            Some(outcome) => return outcome,
                            // Another thread has taken a snapshot since.
                            None => device::allocate_state(
                                change.place,
                                change.stored.bytes(),
                                self.site,
                            )?,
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

/// Gives each store its tensor, on the place beside it, or changes nothing. No tensor stands for zeros.
#[track_caller]
pub(crate) fn fill(stores: &[(&Arc<Store>, Option<&Tensor>, Place)]) -> Result<()> {
    // Zeros that take no memory, as a frozen parameter's moments do, stay that way.
    let is_zero = |bytes: &[u8]| Ok(bytes.iter().all(|byte| *byte == 0));
    let targets = stores.iter().filter_map(|&(store, tensor, place)| {
        let tensor =
            tensor.filter(|own| !store.is_blank() || !own.with_bytes(is_zero).unwrap_or(false))?;
        Some((store, WeightSource::Held(tensor.clone()), place))
    });
    let mut filling = Filling::prepare(targets.collect())?;
    for (store, ..) in stores.iter().filter(|(_, tensor, _)| tensor.is_none()) {
        filling.unmade.push((
            store,
            Held {
                form: store.form(),
                content: None,
                birth: None,
            },
        ));
    }
    filling.commit()
}
