//! A step's view of parameters and other state.

use std::sync::{Arc, atomic::Ordering};

use super::{
    Engine, Form, Store,
    cell::SharedCell,
    record::{Blocker, StoreRole},
    store::TURNS,
};
use crate::{
    autodiff::{Node, Recorder, TapeId},
    dtype::DType,
    error::{Site, mistake},
    graph::{Claim, Data, Graph, ValueId},
    kernel::{Check, Kernel},
    shape::Meta,
};

/// One version of a store, as this step sees it. It holds each of its values once, and its leaf.
pub(super) struct Use {
    pub store: Arc<Store>,
    /// Inside `plan`, what stands in for the store's cell.
    pub copy: Option<SharedCell>,
    /// That of the cell when it was read.
    pub version: u64,
    pub form: Form,
    pub value: ValueId,
    /// The start of the value's history.
    pub leaf: Option<TapeId>,
    /// The value as bf16.
    pub mirror: Option<ValueId>,
    pub standing: Standing,
    pub is_param: bool,
    /// The step has also read an earlier version, which another thread replaced.
    pub overtaken: bool,
    /// While it is queued and its cell is claimed: the addresses of the cell's storage and bf16 copy.
    pub claimed: [usize; 2],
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
        base: ValueId,
        site: Site,
        /// What becomes of the step if the value is not finite.
        check: Option<Check>,
    },
    /// A queued kernel makes the value from `base`, which it keeps alive and may overwrite.
    Queued {
        base: ValueId,
    },
}

/// A store as an operand.
pub(super) struct Admitted {
    /// That of its use.
    pub position: usize,
    value: ValueId,
    tape: Option<TapeId>,
    dtype: DType,
}

impl Standing {
    fn held_base(&self) -> Option<ValueId> {
        match self {
            Standing::Assigned { base, .. } => Some(*base),
            Standing::Stored | Standing::Mirroring | Standing::Queued { .. } => None,
        }
    }
}

impl Use {
    #[inline]
    pub fn cell(&self) -> &SharedCell {
        self.store.cell_or(&self.copy)
    }

    /// For a change. A quantized weight takes none.
    #[inline]
    pub fn meta(&self) -> Meta {
        if self.form.quantization.is_some() {
            mistake!(
                "{} is quantized, so a step cannot change it",
                self.store.describe()
            );
        }
        Meta {
            shape: self.store.shape,
            dtype: self.form.dtype,
        }
    }

    /// The store's value, if the step is to replace it.
    pub fn base(&self) -> Option<ValueId> {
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

    #[inline(always)]
    pub fn release(&self, recorder: &Recorder) {
        recorder.let_go(self.value, self.leaf);
        if let Some(mirror) = self.mirror {
            recorder.let_go(mirror, None);
        }
        if let Some(base) = self.standing.held_base() {
            recorder.let_go(base, None);
        }
    }

    /// Moves on to the next version.
    #[inline]
    pub fn advance(
        &mut self,
        recorder: &Recorder,
        value: ValueId,
        mirror: Option<ValueId>,
        standing: Standing,
    ) {
        let mut graph = recorder.graph.borrow_mut();
        graph.retain(value, Claim::Hold);
        if let Some(mirror) = mirror {
            graph.retain(mirror, Claim::Hold);
        }
        if let Some(base) = standing.held_base() {
            graph.retain(base, Claim::Hold);
        }
        drop(graph);
        self.release(recorder);
        (self.value, self.leaf, self.mirror, self.standing) = (value, None, mirror, standing);
    }
}

/// A new value of a store, held once.
#[inline(always)]
pub(super) fn lasting(graph: &mut Graph, data: Data) -> ValueId {
    let value = graph.add(data);
    graph.values[value].lasting = true;
    value
}

impl Engine {
    /// Makes the use at `position` that of the store's current version, and gives its value.
    #[inline(always)]
    pub(super) fn refresh<'a>(
        &mut self,
        position: usize,
        store: &Arc<Store>,
        role: StoreRole,
    ) -> Result<ValueId, Blocker<'a>> {
        let known = self.uses.at(position);
        if let Some(known) = known.filter(|known| known.base().is_some()) {
            // A check of work that follows an update could not take the update back, so the two are
            // never in one program. With ranks, the update also gives the buffers their values.
            let is_updated = known.is_queued()
                || role == StoreRole::Buffer && self.has_update && self.gate.is_some();
            return match self.me.upgrade().filter(|_| is_updated) {
                Some(own) => Err(Blocker::Writer(own)),
                None => Ok(known.value),
            };
        }
        let copy = known.map_or_else(|| store.dry_copy(), |known| known.copy.clone());
        let cell = TURNS.read(store.cell_or(&copy));
        if !cell.writers.is_empty() {
            if let Some(writer) = cell.writer(self.thread) {
                return Err(Blocker::Writer(writer));
            }
            if let Some(updater) = cell.updater()
                && self.should_await(&updater)
            {
                return Err(Blocker::Updater(updater));
            }
        }
        let known = self.uses.at(position);
        if let Some(known) = known.filter(|known| known.version == cell.version) {
            return Ok(known.value);
        }
        let overtaken =
            known.is_some_and(|known| known.overtaken || cell.author != Some(self.thread));
        let (mut content, mirror, version) =
            (cell.content.clone(), cell.mirror.clone(), cell.version);
        let form = cell.form;
        if cell.birth.is_some() {
            let failure = self.stillborn.take_if(|(id, _)| *id == store.id);
            content = Some(Err(failure
                .ok_or_else(|| Blocker::Unborn(store.clone()))?
                .1));
        }
        drop(cell);
        let value = match content {
            None => {
                let zeros = self.recorder.zeros(form.stored(store.shape)).node;
                self.recorder.retain(&zeros);
                zeros.value
            }
            Some(Ok(storage)) => {
                self.follow(store, storage.pool.place, role);
                lasting(self.recorder.graph.get_mut(), Data::Ready(storage))
            }
            Some(Err(error)) => {
                let data = self.inherit_failure(&error);
                lasting(self.recorder.graph.get_mut(), data)
            }
        };
        let graph = self.recorder.graph.get_mut();
        let current = Use {
            store: store.clone(),
            copy,
            version,
            form,
            value,
            leaf: None,
            mirror: mirror.map(|mirror| lasting(graph, Data::Ready(mirror))),
            standing: Standing::Stored,
            is_param: matches!(role, StoreRole::Param { .. }),
            overtaken,
            claimed: [0; 2],
        };
        self.uses
            .insert(position, current, |stale| stale.release(&self.recorder));
        Ok(value)
    }

    /// The operand is valid while the engine stays locked.
    pub(super) fn admit_use<'a>(
        &mut self,
        store: &Arc<Store>,
        role: StoreRole,
    ) -> Result<Admitted, Blocker<'a>> {
        let position = self.uses.position(store.id);
        self.refresh(position, store, role)?;
        let (tracked, factor) = match role {
            StoreRole::Param { tracked, factor } => (tracked, factor),
            StoreRole::Buffer | StoreRole::Follower => (false, false),
        };
        let current = self.uses.at(position).expect("it has been read");
        let (form, stored) = (current.form, current.value);
        let meta = Meta {
            shape: store.shape,
            dtype: form.dtype,
        };
        if matches!(role, StoreRole::Param { .. }) {
            self.recorder.note_weight(meta.dtype);
        }
        let tracked = tracked && meta.dtype.is_float() && !store.frozen.load(Ordering::Relaxed);
        let is_mirror = factor && meta.dtype == DType::F32 && self.takes_bf16();
        let dtype = if is_mirror { DType::Bf16 } else { meta.dtype };
        if let Some(packed) = form.packed(store.shape) {
            let bytes = self
                .recorder
                .expr(Node::plain(stored, form.stored(store.shape)));
            let floats =
                self.recorder
                    .launch(Kernel::Unpack(packed), &[bytes], &[Meta { dtype, ..meta }]);
            return Ok(Admitted {
                position,
                value: floats[0].node.value,
                tape: None,
                dtype,
            });
        }
        let (recorder, tracked_params) = (&self.recorder, &mut self.tracked);
        let (value, tape) = self.uses.change(position, |current| {
            let tape = tracked.then(|| {
                *current.leaf.get_or_insert_with(|| {
                    tracked_params
                        .entry(store.id)
                        .or_insert_with(|| store.clone());
                    recorder.param_leaf(store.id, &meta)
                })
            });
            if !is_mirror {
                return (current.value, tape);
            }
            if current.mirror.is_none() && current.is_saved() {
                current.standing = Standing::Mirroring;
            }
            let mirror = *current.mirror.get_or_insert_with(|| {
                let value = recorder.expr(Node::plain(current.value, meta));
                let mirror = value.cast(DType::Bf16).node;
                recorder.retain(&mirror);
                mirror.value
            });
            (mirror, tape)
        });
        // A later operand's failure may drop this use.
        recorder.hold_for_now(value, tape);
        Ok(Admitted {
            position,
            value,
            tape,
            dtype,
        })
    }
}

impl Admitted {
    #[inline]
    pub fn node(&self, store: &Store) -> Node {
        let mut node = Node::plain(
            self.value,
            Meta {
                shape: store.shape,
                dtype: self.dtype,
            },
        );
        node.tape = self.tape;
        node
    }
}
