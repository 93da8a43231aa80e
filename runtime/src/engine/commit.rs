//! Making a step's pending changes, all together or not at all.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    Engine,
    state::{Standing, Use, lasting},
    store::TURNS,
};
use crate::{
    autodiff::Node,
    error::{Error, ErrorKind, Result},
    execute::Committed,
    graph::{Data, Goal, Phase, Primitive},
    kernel::Check,
    memory::Storage,
};

/// Pending work runs when this much has gathered, which bounds the graph of a long step.
const MAX_BACKLOG: usize = 16_384;

pub(super) fn conflict(store: &str) -> Error {
    let message = format!(
        "another thread changed a parameter or buffer, {store}, after this step had used it and before the step could \
         change it. Run the step again, or let the threads take turns"
    );
    Error::new(ErrorKind::Conflict, message)
}

impl Engine {
    /// Runs all work that anything refers to, and makes the changes. A failure is kept for whoever
    /// asks next.
    pub(super) fn commit(&mut self) {
        self.queue_assignments();
        self.forget_dropped_tensors();
        self.commit_queued();
    }

    pub(super) fn commit_queued(&mut self) {
        let mut cells = Vec::with_capacity(self.uses.unsaved().len());
        let queued = self.uses.unsaved().filter(|current| current.is_queued());
        cells.extend(queued.map(|current| current.cell().clone()));
        let _claim = TURNS.claim(cells.iter().map(|cell| &**cell).collect());
        if let Err(error) = self.follow_other_threads() {
            return self.fail(error);
        }
        self.run(Goal::Everything);
        if let Some(receipt) = self.receipt.take() {
            receipt.mark_ran(self.status.clone());
        }
        self.wake_readers();
    }

    /// Runs the work that has gathered, if it is much. That commits nothing.
    pub(super) fn bound_backlog(&mut self) {
        if self.recorder.graph.borrow().backlog() >= MAX_BACKLOG {
            self.forget_dropped_tensors();
            self.run(Goal::SinceLastChange);
        }
    }

    /// Queues the kernels of the assignments made so far, after their checks.
    pub(super) fn queue_assignments(&mut self) {
        let is_assigned = |current: &Use| matches!(current.standing, Standing::Assigned { .. });
        let assigned = Vec::from_iter(self.uses.unsaved().filter(|current| is_assigned(current)));
        if assigned.is_empty() {
            return;
        }
        let recorder = &self.recorder;
        let expr = |value, current: &Use| recorder.expr(Node::plain(value, current.meta()));
        let context = (recorder.site.get(), recorder.phase.get());
        recorder.phase.set(Phase::Forward { checkpoint: 0 });
        let (mut checks, mut writes) = (Vec::new(), None);
        for kind in [Check::Fail, Check::Skip] {
            let checked = Vec::from_iter(assigned.iter().filter_map(
                |current| match current.standing {
                    Standing::Assigned { base, site, check } if check == Some(kind) => {
                        recorder.site.set(site);
                        let (old, new) = (expr(base, current), expr(current.value, current));
                        // A parameter may hold infinities on purpose, as a mask does.
                        Some(if current.is_param {
                            let [old, new] = writes
                                .get_or_insert_with(|| recorder.graph.borrow().row_writes())
                                .get(&current.value)
                                .filter(|write| write.base == base)
                                .map_or([old, new], |write| new.rows_changed_from(old, write));
                            (new.unless(new.equals(old), 0.0) * 0.0).sum_all()
                        } else {
                            new
                        })
                    }
                    _ => None,
                },
            ));
            checks
                .extend((!checked.is_empty()).then(|| recorder.square_sum(&checked).checked(kind)));
        }
        self.uses.change_unsaved(|current| {
            if let Standing::Assigned { base, site, .. } = current.standing {
                recorder.site.set(site);
                let mut inputs = vec![expr(base, current), expr(current.value, current)];
                inputs.append(&mut checks);
                let value = recorder.queue(Primitive::Assign, &inputs, &[current.meta()])[0]
                    .node
                    .value;
                // It is the same version, so derivatives by it must still find its history.
                let leaf = current.leaf.take();
                // A fault may cancel the kernel, and a bf16 copy of the new value would then be wrong.
                current.advance(recorder, value, None, Standing::Queued { base });
                current.leaf = leaf;
            }
        });
        recorder.site.set(context.0);
        recorder.phase.set(context.1);
        recorder.release_temporaries();
    }

    /// Puts the step after those of other threads that have changed its stores meanwhile, which it
    /// can if nothing has seen the values that they replaced. The stores are claimed.
    fn follow_other_threads(&mut self) -> Result<()> {
        let (mut substitutes, mut outcome) = (FxHashMap::default(), Ok(()));
        self.uses.change_unsaved(|current| {
            let Some(base) = current.base() else { return };
            let cell = current.store.cell_or(&current.copy).peek();
            let address = |stored: Option<&Storage>| stored.map_or(0, |it| Arc::as_ptr(it).addr());
            current.claimed = [cell.storage(), cell.mirror.as_ref()].map(address);
            if cell.version == current.version {
                return;
            }
            let is_observed = self.recorder.graph.borrow().values[base].observed;
            let Some(storage) = cell
                .storage()
                .filter(|_| !is_observed && cell.form == current.form)
            else {
                return outcome = Err(conflict(&cell.describe()));
            };
            let data = Data::Ready(storage.clone());
            drop(cell);
            let new = lasting(self.recorder.graph.get_mut(), data);
            substitutes.insert(base, new);
            // If the update is cancelled, its bf16 copy stays that of the old base.
            if let Some(mirror) = current.mirror.take() {
                self.recorder.let_go(mirror, None);
            }
            current.standing = Standing::Queued { base: new };
        });
        if !substitutes.is_empty() {
            self.recorder
                .graph
                .borrow_mut()
                .redirect(|value| substitutes.get(&value).copied());
            (substitutes.values()).for_each(|new| self.recorder.let_go(*new, None));
        }
        outcome
    }

    /// Hands the stores what has been computed for them. Those that change are claimed.
    pub(super) fn save_state(&mut self) {
        let graph = &mut *self.recorder.graph.borrow_mut();
        self.uses.change_unsaved(|current| {
            let mut make_lasting = |id| {
                let value = &mut graph.values[id];
                value.lasting |= value.data.storage().is_some();
            };
            current.mirror.into_iter().for_each(&mut make_lasting);
            if current.is_queued() {
                make_lasting(current.value);
            }
            let computed = |id| graph.values[id].data.storage();
            let mirror = current.mirror.and_then(computed);
            let mirror_waits = current.mirror.is_some() && mirror.is_none();
            match current.standing {
                Standing::Assigned { .. } => return,
                Standing::Queued { .. } => {
                    let Some(storage) = computed(current.value) else {
                        return;
                    };
                    let mut cell = current.cell().peek();
                    cell.publish(storage, mirror);
                    cell.author = Some(self.thread);
                    cell.forget_writer(&self.me);
                    let version = cell.version;
                    drop(cell);
                    (current.version, current.overtaken) = (version, false);
                    let kind = if current.is_param {
                        Committed::Parameters
                    } else {
                        Committed::OtherState
                    };
                    self.committed = self.committed.max(kind);
                }
                Standing::Stored | Standing::Mirroring => {
                    if let Some(mut cell) = current.cell().try_read()
                        && cell.version == current.version
                        && mirror.is_some()
                    {
                        cell.set_mirror(mirror.cloned());
                    }
                }
            }
            current.standing = if mirror_waits {
                Standing::Mirroring
            } else {
                Standing::Stored
            };
        });
    }

    /// Forgets pending changes, and whatever else a failure has spoilt.
    pub(super) fn drop_changes(&mut self) {
        self.wake_readers();
        self.uses.retain(|current| {
            current.cell().peek().forget_writer(&self.me);
            let has_failed = matches!(
                self.recorder.graph.borrow().values[current.value].data,
                Data::Failed(_)
            );
            let spoilt = !current.is_saved() || current.overtaken || has_failed;
            if spoilt {
                current.release(&self.recorder);
            }
            !spoilt
        });
        self.receipt
            .take()
            .iter()
            .for_each(|receipt| receipt.mark_dropped());
    }
}
