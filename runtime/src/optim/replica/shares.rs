//! Moments that are sharded over the ranks. A `State` holds them whole, so it suits any number of ranks.

use std::sync::Arc;

use super::Replica;
use crate::{
    device::{Device, DryRun},
    distributed::{Purpose, Request},
    engine::Store,
    error::Result,
    kernel::share,
    memory::MemoryKind,
    nn::State,
    ops::Ops,
    optim::updater::{Kept, Updater},
    shape::Meta,
    tensor::Tensor,
};

#[track_caller]
fn own_share(whole: &Tensor, (rank, ranks): (usize, usize)) -> Tensor {
    let range = share(whole.numel(), rank, ranks);
    whole
        .reshape([whole.numel()])
        .narrow(0, range.start, range.len())
}

/// For each parameter, new stores with one rank's share of its moments.
pub(super) fn cut(updater: &Updater, place: (usize, usize)) -> Result<Vec<Vec<Kept>>> {
    let cut = |name: &str, whole: &Arc<Store>| -> Result<_> {
        let len = share(whole.shape.numel(), place.0, place.1).len();
        let part = |_| own_share(&Tensor::snapshot_of(whole), place).storage();
        let content = whole.content().map(part).transpose()?;
        let meta = Meta::new(&[len], whole.dtype());
        let store = Store::new(
            MemoryKind::Optimizer,
            meta,
            content.map(Ok),
            whole.label.site,
        );
        store.offer_name(name);
        Ok(store)
    };
    let all = updater.trained.iter().map(|trained| {
        let share = |kept: &Kept| {
            let store = cut(&trained.name, &kept.store)?;
            Ok(Kept { store, ..*kept })
        };
        trained.moments.iter().map(share).collect()
    });
    all.collect()
}

impl Replica {
    pub fn is_sharded(&self) -> bool {
        self.sharded
    }

    /// Shows each whole moment to `take`, one at a time so that the device needs room for no more.
    #[track_caller]
    pub(super) fn gather_moments(&self, updater: &Updater, take: &mut dyn FnMut(String, Tensor)) {
        for (name, kept, _) in updater.saved_moments() {
            take(name, self.group.gather(&kept.store, kept.whole));
        }
    }

    /// Makes the moments in the optimizer's own `state` whole, on the CPU.
    #[track_caller]
    pub fn complete(&self, updater: &Updater, state: &mut State) {
        if !self.sharded {
            return;
        }
        let asked = Request::new(Purpose::State, [0; 3]).about(self.number);
        let is_real = DryRun::current().is_none();
        match is_real.then(|| self.group.agree(asked, None)) {
            Some(Ok(_agreement)) => self.gather_moments(updater, &mut |name, whole| {
                let on_host = whole.to(&Device::cpu()).and_then(|moved| moved.storage());
                state.insert(name, Tensor::from_storage(whole.meta, on_host));
            }),
            otherwise => {
                for (name, kept, _) in updater.saved_moments() {
                    let whole = match &otherwise {
                        Some(Err(error)) => Tensor::from_storage(kept.whole, Err(error.clone())),
                        _ => Tensor::zeros(&kept.whole.shape[..]),
                    };
                    state.insert(name, whole);
                }
            }
        }
    }

    /// The part of a whole moment that this rank keeps.
    #[track_caller]
    pub fn kept(&self, whole: &Tensor) -> Tensor {
        match self.sharded {
            true => own_share(whole, self.group.place()),
            false => whole.clone(),
        }
    }
}
