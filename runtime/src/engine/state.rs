//! A step's view of parameters and other state, and its changes to them.

use std::sync::{Arc, Weak, atomic::Ordering};

use super::{
    Core, Engine, Store,
    record::{Blocker, Context, Input, Recording, Role},
    store::SharedCell,
};
use crate::{
    autodiff::{Expr, Leaf, Node, Recorder},
    device::Device,
    dtype::DType,
    error::{Error, Result, Site, mistake},
    graph::{Data, Phase},
    kernel::Kernel,
    memory::{Place, Storage},
    shape::Meta,
};

/// One version of a store, as this step sees it. It holds each of its nodes once.
pub(super) struct Use {
    pub cell: SharedCell,
    version: u64,
    pub value: Node,
    /// The value as the start of a history.
    leaf: Option<Node>,
    /// The value as bf16.
    pub mirror: Option<Node>,
    pub change: Change,
    /// Whether the engine's `unsaved` names it.
    listed: bool,
    is_param: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    None,
    /// The value is to replace `base`. The kernel is recorded only when it must run, so that any
    /// number of assignments make one, and it comes last.
    Assigned {
        base: Node,
        site: Site,
    },
    /// The value is the output of a queued kernel that changes the store.
    Queued,
}

/// A store's value and its bf16 copy, before or after an update.
#[derive(Clone, Copy)]
pub(crate) struct Written<'r> {
    pub value: Expr<'r>,
    pub mirror: Option<Expr<'r>>,
}

impl Use {
    fn is_changed(&self) -> bool {
        !matches!(self.change, Change::None)
    }

    fn release(&self, recorder: &Recorder) {
        let base = match self.change {
            Change::Assigned { base, .. } => Some(base),
            _ => None,
        };
        [Some(self.value), self.leaf, self.mirror, base]
            .iter()
            .flatten()
            .for_each(|node| recorder.release(node));
    }

    /// Moves on to the next version.
    fn advance(&mut self, recorder: &Recorder, value: Node, mirror: Option<Node>, change: Change) {
        let base = match change {
            Change::Assigned { base, .. } => Some(base),
            _ => None,
        };
        [Some(value), mirror, base]
            .iter()
            .flatten()
            .for_each(|node| recorder.retain(node));
        self.release(recorder);
        (self.value, self.leaf, self.mirror, self.change) = (value, None, mirror, change);
    }

    fn list(&mut self, id: u64, unsaved: &mut Vec<u64>) {
        if !std::mem::replace(&mut self.listed, true) {
            unsaved.push(id);
        }
    }
}

fn lasting(recorder: &Recorder, data: Data, meta: Meta) -> Node {
    let node = recorder.value(data, meta).node;
    recorder.graph.borrow_mut().values[node.value].lasting = true;
    node
}

fn failure_of(recorder: &Recorder, node: &Node) -> Option<Error> {
    match &recorder.graph.borrow().values[node.value].data {
        Data::Failed(error) => Some(error.clone()),
        _ => None,
    }
}

impl Engine {
    /// Makes `uses` hold the store's current version.
    fn refresh<'a>(&mut self, store: &Arc<Store>, role: Role) -> Result<(), Blocker<'a>> {
        let known = self.uses.get(&store.id);
        if known.is_some_and(|known| known.is_changed()) {
            return Ok(());
        }
        let shared = known.map_or_else(|| store.cell(), |known| known.cell.clone());
        let cell = shared.lock();
        if let Some(writer) = cell.writer.upgrade() {
            return Err(Blocker::Writer(writer));
        }
        if known.is_some_and(|known| known.version == cell.version) {
            return Ok(());
        }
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
        [Some(value), mirror]
            .iter()
            .flatten()
            .for_each(|node| self.recorder.retain(node));
        let listed = self.uses.get(&store.id).is_some_and(|stale| stale.listed);
        let is_param = matches!(role, Role::Param { .. });
        let current = Use {
            cell: shared,
            version,
            value,
            leaf: None,
            mirror,
            change: Change::None,
            listed,
            is_param,
        };
        if let Some(stale) = self.uses.insert(store.id, Box::new(current)) {
            stale.release(&self.recorder);
        }
        Ok(())
    }

    fn follow(&mut self, store: &Arc<Store>, place: Place, role: Role) {
        match (role, &self.anchor) {
            (Role::Follower, _) => {}
            (Role::Buffer, _) => self.lean_toward(place),
            (Role::Param { .. }, Some(_)) if place == self.device.place() => {}
            (Role::Param { .. }, Some(anchor)) if anchor.place() != place => mistake!(
                "a step runs on one device, but of its parameters {} is on {place}, and {} is on {}. Move both with `to(&device)`",
                store.describe(),
                anchor.describe(),
                self.device
            ),
            (Role::Param { .. }, _) => {
                (self.device, self.anchor) = (Device::at(place), Some(store.clone()))
            }
        }
    }

    pub(super) fn admit_state<'a>(
        &mut self,
        store: &Arc<Store>,
        role: Role,
    ) -> Result<Node, Blocker<'a>> {
        self.refresh(store, role)?;
        let takes_bf16 = self.takes_bf16();
        let (recorder, current) = (
            &self.recorder,
            self.uses.get_mut(&store.id).expect("it has been refreshed"),
        );
        let Role::Param { tracked, factor } = role else {
            return Ok(recorder.borrow(current.value).node);
        };
        let (value, mut node) = (recorder.expr(current.value), current.value);
        if tracked && store.meta.dtype.is_float() && !store.frozen.load(Ordering::Relaxed) {
            node = *current.leaf.get_or_insert_with(|| {
                self.tracked
                    .entry(store.id)
                    .or_insert_with(|| store.clone());
                let leaf = value.leaf(Leaf::Param(store.id)).node;
                recorder.retain(&leaf);
                leaf
            });
        }
        if factor && takes_bf16 && store.meta.dtype == DType::F32 {
            if current.mirror.is_none() {
                current.mirror =
                    Some(value.cast(DType::Bf16).node).inspect(|mirror| recorder.retain(mirror));
                current.list(store.id, &mut self.unsaved);
            }
            node = current.mirror.map_or(node, |mirror| Node {
                tape: node.tape,
                ..mirror
            });
        }
        // A later operand's failure may drop this use.
        Ok(recorder.borrow(node).node)
    }

    fn change(&mut self, id: u64, value: Node, mirror: Option<Node>, change: Change) {
        let current = self
            .uses
            .get_mut(&id)
            .expect("a store is read before it is changed");
        current.advance(&self.recorder, value, mirror, change);
        current.list(id, &mut self.unsaved);
        current.cell.lock().writer = self.me.clone();
    }

    /// Whether a kernel that changes state is waiting to run.
    pub(super) fn has_changes(&self) -> bool {
        let mut unsaved = self.unsaved.iter().map(|id| &self.uses[id]);
        unsaved.any(|current| matches!(current.change, Change::Queued))
    }

    /// Queues the kernels of the assignments made so far.
    pub(super) fn queue_assignments(&mut self) {
        let (recorder, context) = (
            &self.recorder,
            (self.recorder.site.get(), self.recorder.phase.get()),
        );
        recorder.phase.set(Phase::Forward { checkpoint: 0 });
        for id in &self.unsaved {
            let current = self.uses.get_mut(id).expect("listed uses exist");
            if let Change::Assigned { base, site } = current.change {
                recorder.site.set(site);
                let inputs = [recorder.expr(base), recorder.expr(current.value)];
                let value = recorder.launch(Kernel::Assign, &inputs, &[base.meta])[0].node;
                // It is the same version, so derivatives by it must still find its history.
                let leaf = current.leaf.take();
                // A fault may cancel the kernel, and a bf16 copy of the new value would then be wrong.
                current.advance(recorder, value, None, Change::Queued);
                current.leaf = leaf.map(|leaf| recorder.rebase(leaf, value.value));
            }
        }
        recorder.site.set(context.0);
        recorder.phase.set(context.1);
        recorder.release_temporaries();
    }

    /// Makes the uses agree with a graph that holds only their unsaved values and mirrors.
    pub(super) fn keep_only_unsaved(&mut self) {
        self.uses.retain(|_, current| {
            current.leaf = None;
            current.listed
        });
    }

    /// Hands the stores what has been computed for them.
    pub(super) fn save_state(&mut self, cancelled: bool) {
        let graph = &mut *self.recorder.graph.borrow_mut();
        let mut computed = |node: Node| -> Option<Storage> {
            let value = &mut graph.values[node.value];
            let storage = value.data.storage()?.clone();
            value.lasting = true;
            Some(storage)
        };
        self.unsaved.retain(|id| {
            let current = self.uses.get_mut(id).expect("listed uses exist");
            let mirror = current.mirror.and_then(&mut computed);
            let mirror_waits = current.mirror.is_some() && mirror.is_none();
            let mut cell = current.cell.lock();
            match current.change {
                Change::Assigned { .. } => return true,
                Change::Queued => {
                    let Some(storage) = computed(current.value) else {
                        return true;
                    };
                    cell.replace(Some(Ok(storage)), mirror);
                    if cell.writer.ptr_eq(&self.me) {
                        cell.writer = Weak::new();
                    }
                    (current.version, current.change) = (cell.version, Change::None);
                    self.updated |= current.is_param && !cancelled;
                }
                Change::None
                    if cell.version == current.version && cell.writer.strong_count() == 0 =>
                {
                    cell.set_mirror(mirror)
                }
                Change::None => {}
            }
            current.listed = mirror_waits;
            mirror_waits
        });
    }

    /// Forgets pending changes, and whatever else a failure has spoilt.
    pub(super) fn drop_changes(&mut self) {
        self.unsaved.clear();
        self.uses.retain(|_, current| {
            let mut cell = current.cell.lock();
            if cell.writer.ptr_eq(&self.me) {
                cell.writer = Weak::new();
            }
            drop(cell);
            let spoilt = current.is_changed()
                || current.listed
                || failure_of(&self.recorder, &current.value).is_some();
            if spoilt {
                current.release(&self.recorder);
            }
            !spoilt
        });
    }

    /// Whether a change computed from `nodes` may go ahead. While a failure waits to be reported the
    /// step changes nothing; after that, building on it is an error.
    fn may_change(&self, nodes: &[Node]) -> Result<bool> {
        if self.unreported().is_some() {
            return Ok(false);
        }
        nodes
            .iter()
            .find_map(|node| failure_of(&self.recorder, node))
            .map_or(Ok(true), Err)
    }
}

type Assignment<'a> = dyn for<'r> FnMut(Expr<'r>, &[Expr<'r>]) -> Expr<'r> + 'a;
type Updating<'a> =
    dyn for<'r> FnMut(&Recording<'r>, &[Written<'r>], &[Expr<'r>]) -> Vec<Written<'r>> + 'a;

impl Core {
    /// Gives a store the value that `compute` makes from its present one and `inputs`.
    pub fn assign(
        self: &Arc<Self>,
        context: Context,
        store: &Arc<Store>,
        role: Role,
        inputs: &[Input],
        compute: &mut Assignment,
    ) -> Result<()> {
        let (mut session, (old, operands)) = self.enter(context, |engine| {
            if engine
                .uses
                .get(&store.id)
                .is_some_and(|known| matches!(known.change, Change::Queued))
            {
                engine.run_everything();
            }
            Ok((engine.admit_state(store, role)?, engine.admit(inputs)?))
        });
        let engine = &mut *session.0;
        let recorder = &engine.recorder;
        let operands = Vec::from_iter(operands.iter().map(|node| recorder.expr(*node).untracked()));
        let new = compute(recorder.expr(old).untracked(), &operands);
        if new.shape() != store.meta.shape {
            mistake!(
                "a value of shape {:?} cannot replace one of shape {:?}",
                new.shape(),
                store.meta.shape
            );
        }
        let new = Node {
            weak: false,
            ..new.cast(store.meta.dtype).node
        };
        if engine.may_change(&[old, new])? {
            store.edit.note(Some(self));
            let base = match engine.uses[&store.id].change {
                Change::Assigned { base, .. } => base,
                _ => Node { tape: None, ..old },
            };
            engine.change(
                store.id,
                new,
                None,
                Change::Assigned {
                    base,
                    site: context.site,
                },
            );
        }
        Ok(())
    }

    /// Changes stores through the one in-place kernel that `record` queues.
    pub fn update(
        &self,
        context: Context,
        stores: &[(&Arc<Store>, Role)],
        inputs: &[Node],
        record: &mut Updating,
    ) -> Result<()> {
        let (mut session, old) = self.enter(context, |engine| {
            if stores.iter().any(|(store, _)| {
                engine
                    .uses
                    .get(&store.id)
                    .is_some_and(|known| known.is_changed())
            }) {
                engine.run_everything();
            }
            stores
                .iter()
                .map(|(store, role)| engine.admit_state(store, *role))
                .collect::<Result<Vec<_>, _>>()
        });
        let engine = &mut *session.0;
        if !(engine.may_change(inputs)? && engine.may_change(&old)?) {
            return Ok(());
        }
        let mirrored = engine.takes_bf16();
        let mirrors = Vec::from_iter(
            stores
                .iter()
                .map(|(store, _)| engine.uses[&store.id].mirror.filter(|_| mirrored)),
        );
        let new: Vec<_> = engine.recording(|recording| {
            let expr = |node: &Node| recording.recorder.expr(*node).untracked();
            let old = old.iter().zip(&mirrors).map(|(value, mirror)| Written {
                value: expr(value),
                mirror: mirror.as_ref().map(expr),
            });
            let new = record(
                recording,
                &Vec::from_iter(old),
                &Vec::from_iter(inputs.iter().map(expr)),
            );
            new.iter()
                .map(|new| (new.value.node, new.mirror.map(|mirror| mirror.node)))
                .collect()
        });
        for ((store, _), (value, mirror)) in stores.iter().zip(new) {
            engine.change(store.id, value, mirror, Change::Queued);
        }
        Ok(())
    }
}
