//! A step's view of parameters and other state.

use std::sync::{Arc, atomic::Ordering};

use super::{
    Engine, Store,
    record::{Blocker, StoreRole},
    store::{SharedCell, TURNS},
};
use crate::{
    autodiff::{Leaf, Node, Recorder},
    dtype::DType,
    error::Site,
    graph::{Data, ValueId},
    kernel::Check,
    shape::Meta,
};

/// One version of a store, as this step sees it. It holds each of its nodes once.
pub(super) struct Use {
    pub cell: SharedCell,
    /// That of the cell when it was read.
    pub version: u64,
    pub value: Node,
    /// The value as the start of a history.
    pub leaf: Option<Node>,
    /// The value as bf16.
    pub mirror: Option<Node>,
    pub standing: Standing,
    pub is_param: bool,
    /// The step has also read an earlier version, which another thread replaced.
    pub overtaken: bool,
}

/// How a use's value stands to its store. The cell's `writers` name the step while
/// it is `Assigned` or `Queued`.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    Stored,
    /// As `Stored`, and the store is to get the bf16 copy once that is computed.
    Mirroring,
    /// The value is to replace `base`. The kernel is recorded only when the step commits, so that
    /// any number of assignments make one, and it comes last.
    Assigned {
        base: Node,
        site: Site,
        /// What becomes of the step if the value is not finite.
        check: Option<Check>,
    },
    /// A queued kernel makes the value from `base`, which it keeps alive and may overwrite.
    Queued {
        base: Node,
    },
}

impl Standing {
    fn held_base(&self) -> Option<&Node> {
        match self {
            Standing::Assigned { base, .. } => Some(base),
            Standing::Stored | Standing::Mirroring | Standing::Queued { .. } => None,
        }
    }
}

impl Use {
    /// The store's value, if the step is to replace it.
    pub fn base(&self) -> Option<Node> {
        match self.standing {
            Standing::Assigned { base, .. } | Standing::Queued { base } => Some(base),
            Standing::Stored | Standing::Mirroring => None,
        }
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.standing, Standing::Queued { .. })
    }

    pub fn is_saved(&self) -> bool {
        matches!(self.standing, Standing::Stored)
    }

    /// The values that the store is to get.
    pub fn results(&self) -> impl Iterator<Item = ValueId> + use<> {
        [self.value.value]
            .into_iter()
            .chain(self.mirror.as_ref().map(|mirror| mirror.value))
    }

    pub fn release(&self, recorder: &Recorder) {
        let nodes = [
            Some(&self.value),
            self.leaf.as_ref(),
            self.mirror.as_ref(),
            self.standing.held_base(),
        ];
        nodes
            .into_iter()
            .flatten()
            .for_each(|node| recorder.release(node));
    }

    /// Moves on to the next version.
    pub fn advance(
        &mut self,
        recorder: &Recorder,
        value: Node,
        mirror: Option<Node>,
        standing: Standing,
    ) {
        let nodes = [Some(&value), mirror.as_ref(), standing.held_base()];
        nodes
            .into_iter()
            .flatten()
            .for_each(|node| recorder.retain(node));
        self.release(recorder);
        (self.value, self.leaf, self.mirror, self.standing) = (value, None, mirror, standing);
    }
}

pub(super) fn lasting(recorder: &Recorder, data: Data, meta: Meta) -> Node {
    let node = recorder.value(data, meta).node;
    recorder.graph.borrow_mut().values[node.value].lasting = true;
    node
}

impl Engine {
    /// Makes `uses` hold the store's current version.
    fn refresh<'a>(&mut self, store: &Arc<Store>, role: StoreRole) -> Result<(), Blocker<'a>> {
        let known = self.uses.get(store.id);
        if let Some(known) = known.filter(|known| known.base().is_some()) {
            // A check of work that follows an update could not take the update back, so the two are
            // never in one program. With ranks, the update also gives the buffers their values.
            let is_updated = known.is_queued()
                || role == StoreRole::Buffer && self.has_update && self.gate.is_some();
            return match self.me.upgrade().filter(|_| is_updated) {
                Some(own) => Err(Blocker::Writer(own)),
                None => Ok(()),
            };
        }
        let shared = known.map_or_else(|| store.cell(), |known| known.cell.clone());
        let cell = TURNS.read(&shared);
        if let Some(writer) = cell.writer(self.thread) {
            return Err(Blocker::Writer(writer));
        }
        if let Some(updater) = cell.updater()
            && self.should_await(&updater)
        {
            return Err(Blocker::Updater(updater));
        }
        let known = self.uses.get(store.id);
        if known.is_some_and(|known| known.version == cell.version) {
            return Ok(());
        }
        let overtaken =
            known.is_some_and(|known| known.overtaken || cell.author != Some(self.thread));
        let (content, mirror, version) = (cell.content.clone(), cell.mirror.clone(), cell.version);
        drop(cell);
        let value = match content {
            None => self.recorder.zeros(store.meta).node,
            Some(Ok(storage)) => {
                self.follow(store, storage.pool.place, role);
                lasting(&self.recorder, Data::Ready(storage), store.meta)
            }
            Some(Err(error)) => {
                let data = self.inherit_failure(&error);
                lasting(&self.recorder, data, store.meta)
            }
        };
        let mirror = mirror.map(|mirror| {
            lasting(
                &self.recorder,
                Data::Ready(mirror),
                Meta {
                    dtype: DType::Bf16,
                    ..store.meta
                },
            )
        });
        self.recorder.retain(&value);
        mirror
            .iter()
            .for_each(|mirror| self.recorder.retain(mirror));
        let current = Use {
            cell: shared,
            version,
            value,
            leaf: None,
            mirror,
            standing: Standing::Stored,
            is_param: matches!(role, StoreRole::Param { .. }),
            overtaken,
        };
        self.uses
            .insert(store.id, current, |stale| stale.release(&self.recorder));
        Ok(())
    }

    pub(super) fn admit_state<'a>(
        &mut self,
        store: &Arc<Store>,
        role: StoreRole,
    ) -> Result<Node, Blocker<'a>> {
        self.refresh(store, role)?;
        let takes_bf16 = self.takes_bf16();
        let (recorder, tracked_params) = (&self.recorder, &mut self.tracked);
        let node = self.uses.change(store.id, |current| {
            let StoreRole::Param { tracked, factor } = role else {
                return current.value;
            };
            let (value, mut node) = (recorder.expr(current.value), current.value);
            if tracked && store.meta.dtype.is_float() && !store.frozen.load(Ordering::Relaxed) {
                node = *current.leaf.get_or_insert_with(|| {
                    tracked_params
                        .entry(store.id)
                        .or_insert_with(|| store.clone());
                    let leaf = value.leaf(Leaf::Param(store.id)).node;
                    recorder.retain(&leaf);
                    leaf
                });
            }
            if !(factor && takes_bf16 && store.meta.dtype == DType::F32) {
                return node;
            }
            if current.mirror.is_none() && current.is_saved() {
                current.standing = Standing::Mirroring;
            }
            let mirror = *current.mirror.get_or_insert_with(|| {
                let mirror = value.cast(DType::Bf16).node;
                recorder.retain(&mirror);
                mirror
            });
            Node {
                tape: node.tape,
                ..mirror
            }
        });
        // A later operand's failure may drop this use.
        Ok(recorder.borrow(node).node)
    }
}
