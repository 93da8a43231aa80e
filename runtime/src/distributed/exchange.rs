//! Recording collectives, and running those that stand alone.

use std::{ops::Range, sync::Arc};

use smallvec::{SmallVec, smallvec};

use super::{Purpose, RankGroup, Request, fingerprint};
use crate::{
    autodiff::Expr,
    device::inbox::Hold,
    dtype::DType,
    engine::{Context, Core, Input, Store, StoreRole, Written},
    error::{Error, ErrorKind, Result},
    kernel::{Collective, Exchange, Kernel},
    nn,
    shape::Meta,
    step::Step,
    tensor::{self, Tensor},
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
        let metas = Vec::from_iter(stores.iter().map(|store| store.form().stored(store.shape)));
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
        let held = stores.iter().zip(holders).filter(|(_, ranks)| *ranks > 0);
        self.copy_from_rank_0(&Vec::from_iter(held.map(|(store, _)| *store)))?;
        stores.iter().for_each(|store| store.edit.clear());
        Ok(())
    }

    /// All ranks must be in an agreement for it.
    #[track_caller]
    pub(super) fn copy_from_rank_0(self: &Arc<Self>, stores: &[&Arc<Store>]) -> Result<()> {
        if stores.is_empty() {
            return Ok(());
        }
        let held = Vec::from_iter(stores.iter().map(|store| (*store, StoreRole::Follower)));
        let context = Context::here();
        let core = Core::new(false, context.site);
        self.owe_vote(&core);
        let recorded = core.update(context, &held, &[], &mut |state, _| {
            let old = Vec::from_iter(state.iter().map(|old| old.value));
            for (written, value) in state
                .iter_mut()
                .zip(exchange(Exchange::Broadcast, &old, &[]))
            {
                *written = Written {
                    value,
                    mirror: None,
                };
            }
        });
        // As a new error, since one that the user has heard of does not fail an engine.
        recorded.unwrap_or_else(|error| core.refuse(error.noting("Nothing was broadcast.")));
        core.finish().map_or(Ok(()), |error| Err(error.delivered()))
    }

    /// For each store, the first rank on which it is not what it is on rank 0, as seen from `within`
    /// a step or from outside. All ranks must be in an agreement for it.
    #[track_caller]
    pub(super) fn first_unlike_rank_0(
        self: &Arc<Self>,
        stores: &[&Arc<Store>],
        within: Option<&Step>,
    ) -> Result<Vec<Option<usize>>> {
        if stores.is_empty() {
            return Ok(Vec::new());
        }
        let ((rank, ranks), context) = (self.place(), Context::here());
        // For each store, a bit for each rank.
        let width = ranks.div_ceil(64);
        let (mut words, mut failure) = (vec![0; stores.len() * width], None);
        let sizes = Vec::from_iter(stores.iter().map(|store| store.meta().bytes()));
        for bucket in buckets(&sizes, self.bucket_bytes) {
            // The others may not know of a failure yet, so this rank goes on with them.
            let counts = self.count_differences(context, &stores[bucket.clone()], within);
            for (store, count) in bucket.zip(counts.iter().flatten()) {
                words[store * width + rank / 64] = u64::from(*count != 0.0) << (rank % 64);
            }
            failure = failure.or(counts.err());
        }
        self.vote_to_run(failure.as_ref())?;
        self.sum(&mut words)?;
        let first = |bits: &[u64]| (0..ranks).find(|rank| bits[rank / 64] >> (rank % 64) & 1 == 1);
        Ok(words.chunks(width).map(first).collect())
    }

    /// How many elements of each store differ from rank 0's. The values never leave the devices.
    fn count_differences(
        self: &Arc<Self>,
        context: Context,
        stores: &[&Arc<Store>],
        within: Option<&Step>,
    ) -> Result<Vec<f32>> {
        let core = within.map_or_else(|| Core::new(false, context.site), |step| step.core.clone());
        // The other ranks are waiting, so no earlier failure may come in place of the counts.
        let _hold = Hold::new();
        self.owe_vote(&core);
        let inputs = Vec::from_iter(
            stores
                .iter()
                .map(|one| Input::State(one, StoreRole::Follower)),
        );
        let counts = core.record(context, &inputs, &mut |_, own| {
            // The broadcast works in place.
            let copies = Vec::from_iter(own.iter().map(|own| own.convert(own.meta())));
            let pairs = own.iter().zip(exchange(Exchange::Broadcast, &copies, &[]));
            let counts = Vec::from_iter(pairs.map(|(own, first)| {
                let is_number = [*own, first].map(|x| x.equals(x).cast(DType::F32));
                let numbers = is_number[0] + is_number[1];
                // Two NaNs count as equal.
                let differs = numbers.unless(own.equals(first), 0.0);
                differs.sum_all().flat()
            }));
            smallvec![Expr::cat(&counts, 0)]
        });
        let read = core.read(counts[0], |storage| {
            tensor::elements(storage, counts[0].meta, std::panic::Location::caller())
        });
        core.release(&counts[0]);
        read
    }

    /// The value of which each rank has its share in `share`. All must be in an agreement for it.
    #[track_caller]
    pub fn gather(self: &Arc<Self>, share: &Arc<Store>, whole: Meta) -> Tensor {
        let context = Context::here();
        let core = Core::new(false, context.site);
        self.owe_vote(&core);
        let inputs = [Input::State(share, StoreRole::Follower)];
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
