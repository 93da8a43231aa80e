//! Keeping the ranks' state equal.
//!
//! A replicated update changes every rank alike. Any other change marks its store, and when the ranks
//! next meet they compare what is marked, so a run that only trains compares nothing.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;

use super::{Member, RankGroup, Request};
use crate::{
    engine::{EditStage, Store},
    error::{Error, ErrorKind, Result},
    shape::Meta,
    step::Step,
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StateKind {
    Param,
    Buffer,
    Optimizer,
    /// A sharded optimizer's counts. They stand in for its moments, which no two ranks can compare.
    ShardedCounts,
}

/// A store that must be equal on all ranks for as long as its optimizer lives.
#[derive(Clone)]
pub(super) struct Replicated {
    pub name: String,
    pub kind: StateKind,
    pub meta: Meta,
    pub store: Weak<Store>,
    pub owner: Weak<dyn Member>,
}

impl Replicated {
    pub fn live(&self) -> Option<Arc<Store>> {
        (self.store.upgrade()).filter(|_| self.owner.strong_count() > 0)
    }
}

/// Why the ranks have met.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    Update,
    Barrier,
    Mean,
    /// Only rank 0 has worked since they last agreed, so what it has changed is meant for all.
    AfterOnce,
}

/// How many ranks say each thing of one store.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Marks {
    dropped: u64,
    replaced: u64,
    sent: u64,
    made: u64,
    in_step: u64,
    /// Rank 0 does not count, as its value is the one that is saved.
    evaluated: u64,
}

impl Marks {
    fn own(store: Option<&Store>, rank: usize) -> Marks {
        let edit = store.map(|store| store.edit.get()).unwrap_or_default();
        Marks {
            dropped: store.is_none().into(),
            replaced: (edit.stage == EditStage::Replaced).into(),
            sent: (edit.stage == EditStage::Sent).into(),
            made: (edit.stage == EditStage::Made).into(),
            in_step: (edit.stage == EditStage::InStep).into(),
            evaluated: (edit.evaluated && rank > 0).into(),
        }
    }
}

struct Suspect {
    name: String,
    kind: StateKind,
    store: Arc<Store>,
    marks: Marks,
}

impl Suspect {
    fn misread(&self) -> String {
        format!(
            "an eval step used `{}` while it differed between the ranks, so this mean is of no one \
             model. It had changed since the last update: call `world.barrier()?` before evaluating",
            self.name
        )
    }

    /// Why taking rank 0's value would be wrong, given that `rank` has another.
    fn refusal(&self, rank: usize, occasion: Occasion) -> Option<String> {
        let differs = format!("`{}` on rank {rank} differs from rank 0's", self.name);
        match (self.kind, occasion) {
            (StateKind::Buffer, Occasion::Mean) if self.marks.evaluated > 0 => Some(self.misread()),
            (StateKind::Buffer, _)
            | (StateKind::Param | StateKind::Optimizer, Occasion::AfterOnce) => None,
            (StateKind::Param, _) => Some(format!(
                "{differs}: it was set, loaded or updated outside the replicated optimizer. Make the \
                 same change on every rank, make it in `world.once(..)`, or follow it with \
                 `world.broadcast(&model)?`"
            )),
            (StateKind::Optimizer | StateKind::ShardedCounts, _) => Some(format!(
                "the optimizer's state for {differs}. Load the same state on every rank"
            )),
        }
    }
}

impl RankGroup {
    /// The latest stage that any replicated store is in on this rank.
    pub(super) fn edit_stage(&self) -> u32 {
        let replicated = self.replicated.lock();
        let stores = replicated.iter().filter_map(Replicated::live);
        let stages = stores.map(|store| store.edit.get().stage as u32);
        stages.max().unwrap_or(0)
    }

    /// The stores that any rank has changed alone. It forgets those that any has dropped.
    fn suspects(&self) -> Result<Vec<Suspect>> {
        let mut replicated = self.replicated.lock();
        let stores = Vec::from_iter(replicated.iter().map(Replicated::live));
        let own = |store: &Option<Arc<Store>>| Marks::own(store.as_deref(), self.place().0);
        let mut marks_by_store = Vec::from_iter(stores.iter().map(own));
        self.sum(bytemuck::cast_slice_mut(&mut marks_by_store))?;
        let (mut suspects, mut seen) = (Vec::new(), FxHashSet::default());
        let mut found = stores.into_iter().zip(marks_by_store);
        replicated.retain(|one| {
            let (store, marks) = found.next().expect("there is one for each");
            let Some(store) = store.filter(|_| marks.dropped == 0) else {
                return false;
            };
            let marked = marks.replaced + marks.sent + marks.made + marks.in_step;
            if marked > 0 && seen.insert(store.id) {
                suspects.push(Suspect {
                    name: one.name.clone(),
                    kind: one.kind,
                    store,
                    marks,
                });
            }
            true
        });
        Ok(suspects)
    }

    /// Gives every rank rank 0's value where they differ and that is what the program means, and
    /// fails on all where it may not be. All must be in the agreement that `requests` are from.
    ///
    /// Of what a step is still changing, it compares the parameters as the `updating` step sees them,
    /// and gives the buffers.
    #[track_caller]
    pub fn reconcile(
        self: &Arc<Self>,
        requests: &[Request],
        occasion: Occasion,
        updating: Option<&Step>,
    ) -> Result<Vec<Arc<Store>>> {
        let least = match occasion {
            Occasion::Update => EditStage::Made,
            Occasion::Barrier | Occasion::AfterOnce => EditStage::Sent,
            Occasion::Mean => EditStage::Replaced,
        };
        let ranks = requests.len();
        if ranks == 1 || requests.iter().all(|one| one.edit_stage < least as u32) {
            return Ok(Vec::new());
        }
        let (in_step, mut ended): (Vec<_>, Vec<_>) =
            (self.suspects()?.into_iter()).partition(|one| one.marks.in_step > 0);
        let mut replaced = ended.iter().filter(|one| one.marks.replaced > 0);
        if let Some(one) = replaced.next().filter(|_| occasion == Occasion::Mean) {
            return Err(Error::new(ErrorKind::Usage, one.misread()));
        }
        ended.retain(|one| one.marks.made > 0 || one.marks.sent > 0 && least <= EditStage::Sent);
        let loaded_by_some =
            |one: &Suspect| one.kind == StateKind::ShardedCounts && one.marks.made < ranks as u64;
        if ended.iter().any(loaded_by_some) {
            let message = "only some ranks have loaded the state of a sharded optimizer. Each \
                           keeps a share of it, so load it on every rank";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let stores = Vec::from_iter(ended.iter().map(|one| &one.store));
        let odd_ranks = self.first_unlike_rank_0(&stores, None)?;
        let different = (ended.iter().zip(odd_ranks)).filter_map(|(one, odd)| Some((one, odd?)));
        let refusal = (different.clone()).find_map(|(one, odd)| one.refusal(odd, occasion));
        if let Some(message) = refusal {
            return Err(Error::new(ErrorKind::Usage, message));
        }
        self.copy_from_rank_0(&Vec::from_iter(
            different.clone().map(|(one, _)| &one.store),
        ))?;
        let misread =
            different.filter(|(one, _)| self.place().0 > 0 && one.store.edit.get().evaluated);
        let misread = Vec::from_iter(misread.map(|(one, _)| &one.store));
        stores.iter().for_each(|store| store.edit.clear());
        misread
            .iter()
            .for_each(|store| store.edit.mark(EditStage::Replaced));
        let assigned = Vec::from_iter(
            in_step
                .iter()
                .filter(|one| one.kind == StateKind::Param && updating.is_some()),
        );
        let stores = Vec::from_iter(assigned.iter().map(|one| &one.store));
        let mut odd_ranks = assigned
            .iter()
            .zip(self.first_unlike_rank_0(&stores, updating)?);
        if let Some(message) = odd_ranks.find_map(|(one, odd)| one.refusal(odd?, occasion)) {
            return Err(Error::new(ErrorKind::Usage, message));
        }
        stores.iter().for_each(|store| store.edit.clear());
        let buffers = (in_step.into_iter()).filter(|one| one.kind == StateKind::Buffer);
        Ok(buffers.map(|one| one.store).collect())
    }
}
