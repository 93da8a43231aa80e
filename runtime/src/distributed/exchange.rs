//! Recording collectives, and running those that stand alone.

use std::{ops::Range, sync::Arc};

use smallvec::{SmallVec, smallvec};

use super::{Purpose, RankGroup, Request, fingerprint};
use crate::{
    autodiff::Expr,
    engine::{Context, Core, Input, Role, Store, Written},
    error::{Error, ErrorKind, Result},
    kernel::{Collective, Exchange, Kernel},
    nn,
    shape::Meta,
    tensor::Tensor,
};

/// Queues a collective on one or more `values`. `shares` are a gather's further inputs.
pub(crate) fn exchange<'r>(
    exchange: Exchange,
    values: &[Expr<'r>],
    shares: &[Expr<'r>],
) -> SmallVec<[Expr<'r>; 2]> {
    let kernel = Kernel::Collective(Collective {
        exchange,
        values: values.len(),
    });
    let outputs = Vec::from_iter(values.iter().map(Expr::meta));
    (values[0].recorder).launch(kernel, &[values, shares].concat(), &outputs)
}

/// Cuts values of these sizes into runs of at most `limit` bytes, or of one value. The last comes
/// first, as a backward pass finishes them.
pub(crate) fn buckets(sizes: &[usize], limit: usize) -> Vec<Range<usize>> {
    let (mut buckets, mut filled) = (Vec::<Range<usize>>::new(), 0);
    for (position, bytes) in sizes.iter().enumerate().rev() {
        match buckets.last_mut().filter(|_| filled + bytes <= limit) {
            Some(bucket) => (bucket.start, filled) = (position, filled + bytes),
            None => {
                buckets.push(position..position + 1);
                filled = *bytes;
            }
        }
    }
    buckets
}

impl RankGroup {
    /// Gives every rank the contents that rank 0 has in a module's `members` and in `extra`.
    #[track_caller]
    pub fn broadcast(
        self: &Arc<Self>,
        members: &[nn::Member],
        extra: &[&Arc<Store>],
    ) -> Result<()> {
        let device = &self.device;
        let misplaced = members
            .iter()
            .find(|one| one.store.place() != device.place());
        let misplaced = misplaced.map(|member| {
            let (name, place) = (&member.name, member.store.place());
            let message = format!(
                "`{name}` is on {place}, but the ranks talk through {device}. First move the model with `to(&world.device())`"
            );
            Error::new(ErrorKind::Usage, message)
        });
        let mut stores = Vec::from_iter(members.iter().map(|member| &member.store));
        stores.extend(extra);
        let names = Vec::from_iter(members.iter().map(|member| &member.name));
        let metas = Vec::from_iter(stores.iter().map(|store| store.meta));
        let own = Request::new(Purpose::Broadcast, [fingerprint((names, metas)), 0, 0]);
        let agreement = self.agree(own, misplaced.as_ref())?;
        if let Some(odd) = agreement.first_different() {
            let message = format!(
                "the model of rank {odd} differs from rank 0's in its names, shapes or types"
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        // Stores that stand for zeros on every rank go on taking no memory.
        let mut holders = Vec::from_iter(stores.iter().map(|one| one.content().is_some().into()));
        self.sum(&mut holders)?;
        let held = stores
            .into_iter()
            .zip(holders)
            .filter(|(_, ranks)| *ranks > 0);
        let held = Vec::from_iter(held.map(|(store, _)| (store, Role::Follower)));
        if held.is_empty() {
            return Ok(());
        }
        let context = Context::here();
        let core = Core::new(false, context.site);
        self.owe_vote(&core);
        let recorded = core.update(context, &held, &[], &mut |_, old, _| {
            let old = Vec::from_iter(old.iter().map(|old| old.value));
            let new = exchange(Exchange::Broadcast, &old, &[]).into_iter();
            Vec::from_iter(new.map(|value| Written {
                value,
                mirror: None,
            }))
        });
        // As a new error, since one that the user has heard of does not fail an engine.
        recorded.unwrap_or_else(|error| core.refuse(error.noting("Nothing was broadcast.")));
        core.finish().map_or(Ok(()), |error| Err(error.delivered()))
    }

    /// The value of which each rank has its share in `share`. All must be in an agreement for it.
    #[track_caller]
    pub fn gather(self: &Arc<Self>, share: &Arc<Store>, whole: Meta) -> Tensor {
        let context = Context::here();
        let core = Core::new(false, context.site);
        self.owe_vote(&core);
        let inputs = [Input::State(share, Role::Follower)];
        let gathered = core.record(context, &inputs, &mut |recording, share| {
            smallvec![exchange(Exchange::Gather, &[recording.recorder.zeros(whole)], share)[0]]
        });
        let promise = core.export(context, gathered[0]);
        Tensor::from_storage(whole, core.finish().map_or_else(|| promise.force(), Err))
    }
}

#[cfg(test)]
mod tests {
    use super::buckets;

    #[test]
    fn buckets_fill_from_the_back_and_keep_large_values_apart() {
        assert_eq!(buckets(&[50, 4, 6, 3, 7, 0], 10), [3..6, 1..3, 0..1]);
        assert_eq!(buckets(&[1, 50, 1], 10), [2..3, 1..2, 0..1]);
        assert!(buckets(&[], 10).is_empty());
    }
}
