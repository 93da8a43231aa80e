//! Recording changes to state. They wait together until the step commits.

use std::sync::Arc;

use super::{
    Core, Engine, Receipt, Skips, Store,
    commit::conflict,
    record::{Context, Input, Recording, StoreRole},
    state::{Standing, Use},
    writer::Writer,
};
use crate::{
    autodiff::{Expr, Node},
    device::inbox::Hold,
    dtype::DType,
    error::{Result, mistake},
    graph::{Data, ValueId},
    kernel::Check,
    shape::Meta,
};

/// A store's value and its bf16 copy, before or after an update.
#[derive(Clone, Copy)]
pub(crate) struct Written<'r> {
    pub value: Expr<'r>,
    pub mirror: Option<ValueId>,
}

impl<'r> Written<'r> {
    #[inline]
    pub fn mirror(&self) -> Option<Expr<'r>> {
        let meta = Meta {
            dtype: DType::Bf16,
            ..self.value.meta()
        };
        Some(self.value.recorder.expr(Node::plain(self.mirror?, meta)))
    }
}

impl Engine {
    #[inline]
    fn change(
        &mut self,
        position: usize,
        value: ValueId,
        mirror: Option<ValueId>,
        standing: Standing,
    ) {
        let is_update = matches!(standing, Standing::Queued { .. });
        self.has_update |= is_update;
        self.uses.change(position, |current| {
            if current.base().is_none() {
                let (thread, step) = (self.thread, self.me.clone());
                current.cell().peek().writers.push(Writer {
                    thread,
                    step,
                    is_update,
                });
            }
            current.advance(&self.recorder, value, mirror, standing);
        });
    }

    /// Whether a change computed from `values` may go ahead. While a failure waits to be reported the
    /// step changes nothing; after that, building on it is an error.
    fn may_change(&mut self, values: impl IntoIterator<Item = ValueId>) -> Result<bool> {
        self.take_earlier_failure();
        if self.unreported().is_some() {
            return Ok(false);
        }
        let graph = self.recorder.graph.get_mut();
        for value in values {
            if let Data::Failed(error) = &graph.values[value].data {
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
            let position = self.uses.position(id);
            self.uses.change(position, |current| {
                current.standing = Standing::Assigned { base, site, check }
            });
        }
    }
}

type Assignment<'a> = dyn for<'r> FnMut(Expr<'r>, &[Expr<'r>]) -> Expr<'r> + 'a;
type Updating<'a> = dyn for<'r> FnMut(&mut [Written<'r>], &[Expr<'r>]) + 'a;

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
        let mut operands = Default::default();
        let (mut locked, admitted) = self.enter(context, |engine| {
            let admitted = engine.admit_use(store, role)?;
            engine.admit(inputs, &mut operands).map(|()| admitted)
        });
        let (position, old) = (admitted.position, admitted.node(store));
        let engine = &mut *locked.0;
        let (recorder, meta) = (
            &engine.recorder,
            engine.uses.at(position).map_or(old.meta, Use::meta),
        );
        let operands = Vec::from_iter(operands.iter().map(|node| recorder.expr(*node).untracked()));
        let new = compute(recorder.expr(old).untracked(), &operands);
        if new.shape() != meta.shape {
            mistake!(
                "a value of shape {:?} cannot replace one of shape {:?}",
                new.shape(),
                meta.shape
            );
        }
        let new = new.cast(meta.dtype).node.value;
        let is_overtaken = engine
            .uses
            .at(position)
            .is_some_and(|known| known.overtaken);
        // A follower's new value comes from `old` alone, and any other's may from the earlier version.
        if is_overtaken && role != StoreRole::Follower {
            engine.fail(conflict(&store.describe()));
        }
        if !engine.may_change([old.value, new])? {
            return Ok(());
        }
        store.edit.note(Some(self));
        let current = engine.uses.at(position).expect("it has been read");
        let base = current.base().unwrap_or(old.value);
        // What was computed from the bf16 copy would not follow a new base.
        engine.recorder.graph.borrow_mut().values[base].observed |= current.mirror.is_some();
        let standing = Standing::Assigned {
            base,
            site: context.site,
            check: None,
        };
        engine.change(position, new, None, standing);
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

    /// Changes stores through the in-place kernels that `record` queues. It replaces each version
    /// that it is shown by the next.
    pub fn update(
        &self,
        context: Context,
        stores: &[(&Arc<Store>, StoreRole)],
        inputs: &[Node],
        record: &mut Updating,
    ) -> Result<()> {
        let (mut locked, old) = self.enter(context, |engine| {
            engine.dry_run.iter().for_each(|dry_run| dry_run.note_op());
            engine.make_mirrors();
            let is_changed = |(store, _): &(&Arc<Store>, StoreRole)| {
                (engine.uses.get(store.id)).is_some_and(|known| known.base().is_some())
            };
            if engine.uses.unsaved().any(|known| known.base().is_some())
                && stores.iter().any(is_changed)
            {
                engine.commit();
            }
            let mut old = Vec::with_capacity(stores.len());
            for (store, role) in stores {
                // Only a failure drops a use, and then the value is not looked at.
                let position = engine.uses.position(store.id);
                old.push((position, engine.refresh(position, store, *role)?));
            }
            Ok(old)
        });
        let engine = &mut *locked.0;
        let read = inputs.iter().map(|node| node.value);
        if !engine.may_change(read.chain(old.iter().map(|(_, value)| *value)))? {
            return Ok(());
        }
        let mirrored = engine.takes_bf16();
        let mirror = |(position, _): &(usize, _)| engine.uses.at(*position)?.mirror;
        let mirrors = Vec::from_iter(old.iter().map(|old| mirror(old).filter(|_| mirrored)));
        let meta = |(position, _): &(usize, _)| {
            let own = engine.uses.at(*position).expect("it has been read");
            own.form.stored(own.store.shape)
        };
        let metas = Vec::from_iter(old.iter().map(meta));
        let new = engine.recording(|Recording { recorder, .. }| {
            let state = metas.iter().zip(&old).zip(&mirrors);
            let mut state = Vec::from_iter(state.map(|((meta, (_, value)), mirror)| Written {
                value: recorder.expr(Node::plain(*value, *meta)),
                mirror: *mirror,
            }));
            let inputs = inputs.iter().map(|node| recorder.expr(*node).untracked());
            record(&mut state, &Vec::from_iter(inputs));
            Vec::from_iter(state.iter().map(|new| (new.value.node.value, new.mirror)))
        });
        for ((position, base), (value, mirror)) in old.into_iter().zip(new) {
            engine.change(position, value, mirror, Standing::Queued { base });
        }
        Ok(())
    }
}
