//! Copying a module with weights of its own.

use std::{
    fmt,
    panic::Location,
    sync::{Arc, atomic::Ordering},
};

use rustc_hash::FxHashMap;

use crate::{
    engine::Store,
    error::Site,
    tensor::{Buffer, Param},
};

/// Remembers what has been copied, so that tied weights stay tied. See [`DeepCopy`].
pub struct Copier {
    copies: FxHashMap<u64, Arc<Store>>,
    site: Site,
}

/// What [`Module::deep_copy`](super::Module::deep_copy) needs. `#[derive(Module)]` implements it if
/// every field does, and every skipped field is `Clone`.
///
/// ```
/// use stepscope::{nn::{Copier, DeepCopy}, prelude::*};
///
/// struct Scaled(nn::Linear);
///
/// impl DeepCopy for Scaled {
///     fn copy_with(&self, copier: &mut Copier) -> Self {
///         Scaled(self.0.copy_with(copier))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be deep-copied",
    note = "a module can be if it owns all its parts, and its `#[module(skip)]` fields are `Clone`"
)]
pub trait DeepCopy: Sized {
    /// A copy, each of whose parts is copied with `copier`.
    fn copy_with(&self, copier: &mut Copier) -> Self;
}

impl Copier {
    #[track_caller]
    pub(super) fn new() -> Self {
        Copier {
            copies: FxHashMap::default(),
            site: Location::caller(),
        }
    }

    /// The two share their bytes until either is updated.
    fn copy(&mut self, store: &Store) -> Arc<Store> {
        let copy = self.copies.entry(store.id).or_insert_with(|| {
            let copy = Store::holding(store.label.kind, store.shape, store.held(), self.site);
            copy.frozen
                .store(store.frozen.load(Ordering::Relaxed), Ordering::Relaxed);
            for (flag, own) in [
                (&copy.sparse, &store.sparse),
                (&copy.stays_wide, &store.stays_wide),
            ] {
                flag.store(own.load(Ordering::Relaxed), Ordering::Relaxed);
            }
            copy
        });
        copy.clone()
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Copier").finish_non_exhaustive()
    }
}

impl DeepCopy for Param {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        Param(copier.copy(&self.0))
    }
}

impl DeepCopy for Buffer {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        Buffer(copier.copy(&self.0))
    }
}
