//! Giving every rank the leader's buffers, in the program of an update.
//!
//! Validation may follow a step with no meeting of the ranks between, so the step itself must leave
//! them equal. They travel as a sum to which the others add zeros: unlike a broadcast it overlaps the
//! backward pass, and can come from any rank.

use std::{cell::RefCell, sync::Arc};

use smallvec::smallvec;

use crate::{
    autodiff::{Expr, Node, Recorder},
    distributed::exchange,
    dtype::DType,
    engine::{EditStage, Input, Store, StoreRole},
    kernel::Exchange,
    step::{Step, Var},
};

/// The buffers that any rank has assigned in the step of an update.
#[derive(Default)]
pub(super) struct Buffers {
    stores: Vec<Arc<Store>>,
    /// On the leader, their values.
    values: Vec<Node>,
    /// The leader's values, on every rank. Each is held once.
    received: RefCell<Vec<Node>>,
}

/// Floats that add up to `value` exactly.
fn as_floats(value: Expr<'_>) -> Vec<Expr<'_>> {
    match value.dtype() {
        DType::F32 | DType::F64 => vec![value],
        DType::I64 => {
            let rounded = value.cast(DType::F64);
            vec![rounded, (value - rounded.cast(DType::I64)).cast(DType::F64)]
        }
        _ => vec![value.cast(DType::F64)],
    }
}

impl Buffers {
    /// The `Var`s must live until the update has been recorded.
    #[track_caller]
    pub fn new(stores: Vec<Arc<Store>>, step: &Step, leads: bool) -> (Self, Vec<Var<'_>>) {
        let context = step.context();
        let held = Vec::from_iter(stores.iter().filter(|_| leads).map(|store| {
            let input = [Input::State(store, StoreRole::Follower)];
            let value = (step.core).record(context, &input, &mut |_, x| smallvec![x[0]]);
            Var::adopt(step, value[0])
        }));
        let buffers = Buffers {
            stores,
            values: held.iter().map(|value| value.node).collect(),
            received: RefCell::default(),
        };
        (buffers, held)
    }

    /// Records the exchange, and gives one of its results.
    pub fn send<'r>(&self, recorder: &'r Recorder) -> Option<Expr<'r>> {
        self.stores.first()?;
        let parts = Vec::from_iter(self.stores.iter().enumerate().map(|(position, store)| {
            let own = self.values.get(position);
            as_floats(own.map_or_else(
                || recorder.zeros(store.meta()),
                |value| recorder.expr(*value).untracked(),
            ))
        }));
        let sums = exchange(Exchange::Sum, &parts.concat(), &[]);
        let mut rest = sums.iter();
        for (store, parts) in self.stores.iter().zip(parts) {
            let parts = rest.by_ref().take(parts.len());
            let parts = parts.map(|part| part.cast(store.meta().dtype));
            let value = parts.reduce(|a, b| a + b).expect("each has a part").node;
            recorder.retain(&value);
            self.received.borrow_mut().push(value);
        }
        Some(sums[0])
    }

    /// Assigns what [`Buffers::send`] has received, if the update got that far.
    #[track_caller]
    pub fn assign(&self, step: &Step) {
        let context = step.context();
        for (store, value) in self.stores.iter().zip(self.received.take()) {
            let value = Var::adopt(step, value);
            let input = [Input::Node(value.node)];
            // A value that has failed changes nothing, and its step reports why.
            let _ = (step.core).assign(context, store, StoreRole::Follower, &input, &mut |_, x| {
                x[0]
            });
            store.edit.mark(EditStage::Sent);
        }
    }
}

/// `value`, but not to be had before `earlier`. A read runs only what it needs, and every rank must
/// run the same collectives in one order.
pub(super) fn after<'r>(value: Expr<'r>, earlier: Expr<'r>) -> Expr<'r> {
    let probe = earlier.flat().narrow(0, 0, earlier.numel().min(1));
    let probe = probe.sum_all();
    probe.equals(probe).select(value, value)
}
