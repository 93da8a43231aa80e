//! Recording changes to state. They wait together until the step commits.

use std::sync::Arc;

use super::{
    Core, Engine, Receipt, Skips, Store,
    commit::conflict,
    record::{Context, Input, Recording, StoreRole},
    state::Standing,
    writer::Writer,
};
use crate::{
    autodiff::{Expr, Node},
    device::inbox::Hold,
    error::{Result, mistake},
    graph::Data,
    kernel::Check,
};

/// A store's value and its bf16 copy, before or after an update.
#[derive(Clone, Copy)]
pub(crate) struct Written<'r> {
    pub value: Expr<'r>,
    pub mirror: Option<Expr<'r>>,
}

impl Engine {
    fn change(&mut self, id: u64, value: Node, mirror: Option<Node>, standing: Standing) {
        let is_update = matches!(standing, Standing::Queued { .. });
        self.has_update |= is_update;
        self.uses.change(id, |current| {
            if current.base().is_none() {
                let (thread, step) = (self.thread, self.me.clone());
                current.cell.peek().writers.push(Writer {
                    thread,
                    step,
                    is_update,
                });
            }
            current.advance(&self.recorder, value, mirror, standing);
        });
    }

    /// Whether a change computed from `nodes` may go ahead. While a failure waits to be reported the
    /// step changes nothing; after that, building on it is an error.
    fn may_change(&mut self, nodes: &[Node]) -> Result<bool> {
        self.take_earlier_failure();
        if self.unreported().is_some() {
            return Ok(false);
        }
        for node in nodes {
            if let Data::Failed(error) = &self.recorder.graph.borrow().values[node.value].data {
                return Err(error.clone());
            }
        }
        self.hold.get_or_insert_with(Hold::new);
        self.refusal = None;
        Ok(true)
    }

    /// Readies the step for a check that values are finite, which skips the step if there are `skips`.
    fn expect_check(&mut self, skips: Option<&Skips>) -> Check {
        let Some(skips) = skips else {
            self.may_fault = true;
            return Check::Fail;
        };
        if self.dry_run.is_none() {
            skips.watch(self.receipt.get_or_insert_default());
        }
        Check::Skip
    }

    /// Makes the pending assignment to a store count only if it is finite, as for `param`'s gradient.
    fn require_finite(&mut self, id: u64, param: &Store) {
        if let Some(Standing::Assigned { base, site, .. }) =
            self.uses.get(id).map(|current| current.standing)
        {
            let skips = param.skips.lock().upgrade();
            let check = Some(self.expect_check(skips.as_deref()));
            self.uses.change(id, |current| {
                current.standing = Standing::Assigned { base, site, check }
            });
        }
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
        role: StoreRole,
        inputs: &[Input],
        compute: &mut Assignment,
    ) -> Result<()> {
        let (mut session, (old, operands)) = self.enter(context, |engine| {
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
        let is_overtaken = engine
            .uses
            .get(store.id)
            .is_some_and(|known| known.overtaken);
        // A follower's new value comes from `old` alone, and any other's may from the earlier version.
        if is_overtaken && role != StoreRole::Follower {
            engine.fail(conflict(&store.describe()));
        }
        if !engine.may_change(&[old, new])? {
            return Ok(());
        }
        store.edit.note(Some(self));
        let current = engine.uses.get(store.id).expect("it has been read");
        let base = current.base().unwrap_or(Node { tape: None, ..old });
        // What was computed from the bf16 copy would not follow a new base.
        engine.recorder.graph.borrow_mut().values[base.value].observed |= current.mirror.is_some();
        let standing = Standing::Assigned {
            base,
            site: context.site,
            check: None,
        };
        engine.change(store.id, new, None, standing);
        // This is how an optimizer of the user's own makes its update.
        if engine.tracked.contains_key(&store.id) {
            engine.require_finite(store.id, store);
        }
        Ok(())
    }

    /// Makes the pending assignment to `store` count only if it is finite, as for `param`'s gradient.
    pub fn require_finite(&self, store: &Store, param: &Store) {
        self.0.lock().require_finite(store.id, param);
    }

    /// For the changes that have been asked for since the step last committed.
    pub fn receipt(&self) -> Receipt {
        let mut engine = self.0.lock();
        if engine.unreported().is_none() {
            return engine.receipt.get_or_insert_default().clone();
        }
        let receipt = Receipt::default();
        receipt.mark_dropped();
        receipt
    }

    /// Notes that the update just recorded checks its gradients, and skips the step if there are `skips`.
    pub fn expect_check(&self, skips: Option<&Skips>) {
        let mut engine = self.0.lock();
        if engine.unreported().is_none() {
            engine.expect_check(skips);
        }
    }

    /// Changes stores through the in-place kernels that `record` queues.
    pub fn update(
        &self,
        context: Context,
        stores: &[(&Arc<Store>, StoreRole)],
        inputs: &[Node],
        record: &mut Updating,
    ) -> Result<()> {
        let (mut session, old) = self.enter(context, |engine| {
            if stores.iter().any(|(store, _)| {
                engine
                    .uses
                    .get(store.id)
                    .is_some_and(|known| known.base().is_some())
            }) {
                engine.commit();
            }
            let mut old = Vec::with_capacity(stores.len());
            for (store, role) in stores {
                old.push(engine.admit_state(store, *role)?);
            }
            Ok(old)
        });
        let engine = &mut *session.0;
        if !(engine.may_change(inputs)? && engine.may_change(&old)?) {
            return Ok(());
        }
        let mirrored = engine.takes_bf16();
        let mirrors = Vec::from_iter(
            stores
                .iter()
                .map(|(store, _)| mirrored.then(|| engine.uses.get(store.id)?.mirror)?),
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
        for (((store, _), old), (value, mirror)) in stores.iter().zip(old).zip(new) {
            let base = Node { tape: None, ..old };
            engine.change(store.id, value, mirror, Standing::Queued { base });
        }
        Ok(())
    }
}
