//! Recording one op: bringing its operands into the graph, and handing out its result.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::{Core, Engine, Promise, Store, promise::Progress};
use crate::{
    autodiff::{Expr, Node, Recorder},
    dtype::{DType, Literal},
    error::{Error, ErrorKind, Site, mistake},
    graph::{Claim, Data, Phase, ValueId, fill, mapped},
    kernel::Requirement,
    random::Draws,
    shape::Meta,
};

/// An operand.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    /// It takes the type of the first operand that is not a number.
    Number(Literal),
    Node(Node),
    Tensor(&'a Promise, Meta),
    State(&'a Arc<Store>, StoreRole),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StoreRole {
    /// Fixes the step's device. A `factor` is wanted as bf16 if products take that.
    Param { tracked: bool, factor: bool },
    /// Draws the step to its device, as an input does.
    Buffer,
    /// Goes wherever the step runs.
    Follower,
}

/// The circumstances of an op.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub site: Site,
    /// The checkpoint region that it is in, or zero.
    pub checkpoint: u32,
    /// The number of the eval step, inside its own, that it is in.
    pub cover: Option<u64>,
}

impl Context {
    /// The caller's line, outside any checkpoint.
    #[track_caller]
    pub fn here() -> Self {
        Context {
            site: std::panic::Location::caller(),
            checkpoint: 0,
            cover: None,
        }
    }
}

/// What must run, with this engine unlocked, before an operand can be had.
pub(super) enum Blocker<'a> {
    Promise(&'a Promise),
    /// A step of this thread.
    Writer(Arc<Core>),
    /// Another thread's.
    Updater(Arc<Core>),
    Unborn(Arc<Store>),
}

/// What an op may use while it is being recorded.
pub(crate) struct Recording<'r> {
    pub recorder: &'r Recorder,
    /// Absent inside `plan`.
    draws: Option<RefCell<&'r mut Draws>>,
    failure: Cell<Option<Error>>,
    device_checks: Cell<bool>,
}

impl<'r> Recording<'r> {
    pub fn random_key(&self) -> u64 {
        /// Keys inside `plan` differ too, or their work would seem to repeat.
        static PLANNED: AtomicU64 = AtomicU64::new(0);
        match &self.draws {
            Some(draws) => draws.borrow_mut().next_key(),
            None => PLANNED.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Has the device fail the step if any of the bools `unmet` is true. It gives a one, which the
    /// op's result must be [multiplied by](Expr::provided), or the check would never run.
    #[must_use]
    pub fn require(&self, requirement: Requirement, unmet: Expr<'r>) -> Expr<'r> {
        self.device_checks.set(true);
        unmet.none_unmet(requirement)
    }

    /// Fails the step unless `indices` lie in `0..bound` or are `ignored`. Those that are not at
    /// hand on the host are left to the kernel.
    pub fn check_indices(&self, indices: Expr, bound: usize, ignored: Option<i64>) {
        let graph = self.recorder.graph.borrow();
        let Some(bytes) = graph.values[indices.node.value]
            .data
            .storage()
            .and_then(|storage| storage.host_bytes())
        else {
            return self.device_checks.set(true);
        };
        let is_bad =
            |(_, index): &(usize, i64)| *index as u64 >= bound as u64 && Some(*index) != ignored;
        let bad = match indices.dtype() {
            DType::I64 => bytemuck::cast_slice::<_, i64>(bytes)
                .iter()
                .copied()
                .enumerate()
                .find(is_bad),
            DType::I32 => bytemuck::cast_slice::<_, i32>(bytes)
                .iter()
                .map(|index| i64::from(*index))
                .enumerate()
                .find(is_bad),
            DType::U8 => bytes
                .iter()
                .map(|index| i64::from(*index))
                .enumerate()
                .find(is_bad),
            _ => None,
        };
        if let Some((position, index)) = bad {
            let (site, shape) = (self.recorder.site.get(), indices.shape());
            let message = format!(
                "index {index} at {site} is out of range for a size of {bound}: it is element {position} of the {shape:?} indices"
            );
            self.failure
                .set(Some(Error::new(ErrorKind::BadIndex, message)));
        }
    }
}

/// Records an op's results from its operands.
pub(crate) type RecordOp<'a> =
    dyn for<'r> FnMut(&Recording<'r>, &[Expr<'r>]) -> SmallVec<[Expr<'r>; 1]> + 'a;

/// A locked engine that lets go of the op's temporaries on every exit.
pub(super) struct LockedEngine<'a>(pub MutexGuard<'a, Engine>);

impl Drop for LockedEngine<'_> {
    fn drop(&mut self) {
        self.0.recorder.release_temporaries();
    }
}

impl Core {
    /// Locks the engine once `prepare` finds nothing in the way.
    pub(super) fn enter<'a, T>(
        &self,
        context: Context,
        mut prepare: impl FnMut(&mut Engine) -> Result<T, Blocker<'a>>,
    ) -> (LockedEngine<'_>, T) {
        loop {
            let mut locked = LockedEngine(self.0.lock());
            let engine = &mut *locked.0;
            if engine.finished {
                mistake!("this value's step has ended");
            }
            engine.activity += 1;
            engine.recorder.site.set(context.site);
            engine.recorder.phase.set(Phase::Forward {
                checkpoint: context.checkpoint,
            });
            let blocker = match prepare(engine) {
                Ok(prepared) => {
                    engine.made.clear();
                    return (locked, prepared);
                }
                Err(blocker) => blocker,
            };
            drop(locked);
            match blocker {
                Blocker::Promise(promise) => {
                    let outcome = promise.force();
                    if promise.as_unmade().is_some() {
                        self.0
                            .lock()
                            .made
                            .push((std::ptr::from_ref(promise).addr(), outcome));
                    }
                }
                Blocker::Writer(writer) => writer.run_pending(),
                Blocker::Updater(updater) => updater.await_update(),
                Blocker::Unborn(store) => {
                    let failure = store.bear_all().err().map(|error| (store.id, error));
                    self.0.lock().stillborn = failure;
                }
            }
        }
    }

    /// Records an op, and gives its results held once each.
    pub fn record(
        &self,
        context: Context,
        inputs: &[Input],
        op: &mut RecordOp,
    ) -> SmallVec<[Node; 1]> {
        let mut operands = SmallVec::new();
        let (mut locked, ()) = self.enter(context, |engine| {
            engine.bound_backlog();
            engine.dry_run.iter().for_each(|dry_run| dry_run.note_op());
            engine.admit(inputs, &mut operands)
        });
        match context.cover {
            Some(cover) => locked.0.hide_history(cover, &mut operands),
            None => locked.0.covers.clear(),
        }
        locked.0.recording(|recording| {
            let recorder = recording.recorder;
            let mut exprs = SmallVec::<[Expr; 4]>::new();
            fill(&mut exprs, operands.iter().map(|node| recorder.expr(*node)));
            mapped(&op(recording, &exprs), |result| {
                recorder.retain(&result.node);
                Node {
                    weak: false,
                    ..result.node
                }
            })
        })
    }

    /// The parameters with these ids, which have been given history.
    pub fn tracked(&self, ids: &[u64]) -> Vec<Arc<Store>> {
        let engine = self.0.lock();
        ids.iter().map(|id| engine.tracked[id].clone()).collect()
    }

    /// How many ops' history is kept.
    pub fn history_len(&self) -> usize {
        self.0.lock().recorder.history_len()
    }

    pub fn began_at(&self) -> Site {
        self.0.lock().began_at
    }

    /// Holds a node once more. After the step's end nothing is counted.
    pub fn retain(&self, node: &Node) {
        let engine = self.0.lock();
        if !engine.finished {
            engine.recorder.retain(node);
        }
    }

    pub fn release(&self, node: &Node) {
        let engine = self.0.lock();
        if !engine.finished {
            engine.recorder.release(node);
        }
    }

    /// A promise of this value in storage that does not depend on the step.
    pub fn export(&self, context: Context, node: Node) -> Arc<Promise> {
        let (mut locked, ()) = self.enter(context, |_| Ok(()));
        let engine = &mut *locked.0;
        let data = engine.recorder.graph.borrow().values[node.value]
            .data
            .clone();
        match data {
            Data::Ready(storage) if !storage.is_left => {
                engine.recorder.graph.borrow_mut().values[node.value].observed = true;
                Promise::settled(Ok(storage))
            }
            Data::Failed(error) => Promise::settled(Err(error)),
            Data::Pending => engine.promise(node.value),
            Data::Ready(_) | Data::Dropped | Data::Literal(_) => {
                let copy = engine.recorder.expr(node).untracked().convert(node.meta);
                let copy = copy.node.value;
                let promise = engine.promise(copy);
                // A value that has been computed is not lost if the step later fails.
                if !matches!(data, Data::Literal(_)) {
                    drop(data);
                    engine.compute(&[copy]);
                }
                promise
            }
        }
    }
}

impl Engine {
    fn promise(&mut self, pending: ValueId) -> Arc<Promise> {
        let waiting = self.promises.entry(pending).or_insert_with(|| {
            self.recorder
                .graph
                .borrow_mut()
                .retain(pending, Claim::Hold);
            Weak::new()
        });
        waiting.upgrade().unwrap_or_else(|| {
            let kept_at = self.is_step.then(|| self.recorder.site.get());
            let promise = Promise::pending(self.me.clone(), pending, kept_at);
            *waiting = Arc::downgrade(&promise);
            promise
        })
    }

    /// Cuts off the history from before an eval step began. What that step watches keeps its own.
    fn hide_history(&mut self, cover: u64, operands: &mut [Node]) {
        let moment = *self
            .covers
            .entry(cover)
            .or_insert(self.recorder.history_so_far());
        for node in operands
            .iter_mut()
            .filter(|node| self.recorder.predates(node, moment))
        {
            node.tape = None;
        }
    }

    /// Makes `nodes` the operands, valid while the engine stays locked.
    pub(super) fn admit<'a>(
        &mut self,
        inputs: &[Input<'a>],
        nodes: &mut SmallVec<[Node; 4]>,
    ) -> Result<(), Blocker<'a>> {
        nodes.clear();
        for input in inputs {
            nodes.push(match *input {
                Input::Number(_) => continue,
                Input::Node(node) => node,
                Input::Tensor(promise, meta) => self.admit_tensor(promise, meta)?,
                Input::State(store, role) => self.admit_use(store, role)?.node(store),
            });
        }
        self.recorder.bf16_products.set(self.takes_bf16());
        self.recorder.tf32_products.set(self.takes_tf32());
        self.recorder.fp8_products.set(self.takes_fp8());
        if nodes.len() < inputs.len() {
            let dtypes = nodes.iter().map(|node| node.meta.dtype);
            let beside = dtypes.reduce(DType::promote).unwrap_or(DType::I64);
            for (position, input) in inputs.iter().enumerate() {
                if let Input::Number(number) = input {
                    nodes.insert(position, self.recorder.number(*number, beside).node);
                }
            }
        }
        Ok(())
    }

    fn admit_tensor<'a>(&mut self, promise: &'a Promise, meta: Meta) -> Result<Node, Blocker<'a>> {
        let made = self
            .made
            .iter()
            .find(|(own, _)| *own == std::ptr::from_ref(promise).addr());
        let data = match made.map_or_else(
            || promise.progress(),
            |(_, made)| Progress::Settled(made.clone()),
        ) {
            Progress::Pending(core, value) if core.ptr_eq(&self.me) => {
                return Ok(self.recorder.borrow(Node::plain(value, meta)).node);
            }
            Progress::Pending(..) | Progress::Unmade(_) => return Err(Blocker::Promise(promise)),
            Progress::Settled(Ok(storage)) => {
                self.lean_toward(storage.pool.place);
                Data::Ready(storage)
            }
            Progress::Settled(Err(error)) => self.inherit_failure(&error),
        };
        Ok(self.recorder.value(data, meta).node)
    }

    /// The data of an operand that holds an error. If that is from elsewhere, a step fails too, or it
    /// would skip its updates in silence.
    pub(super) fn inherit_failure(&mut self, error: &Error) -> Data {
        if !self.is_step || self.failure.as_ref().is_some_and(|own| own.is(error)) {
            return Data::Failed(error.clone());
        }
        let site = self.recorder.site.get();
        let error = error.noting(format_args!(
            "A tensor that holds this failure was used at {site}."
        ));
        self.fail(error.clone());
        Data::Failed(error)
    }

    pub(super) fn recording<T>(&mut self, action: impl FnOnce(&Recording) -> T) -> T {
        let recording = Recording {
            recorder: &self.recorder,
            draws: self
                .dry_run
                .is_none()
                .then(|| RefCell::new(&mut self.draws)),
            failure: Cell::new(None),
            device_checks: Cell::new(false),
        };
        let result = action(&recording);
        self.may_fault |= recording.device_checks.get();
        let failure = recording.failure.take();
        if self.recorder.used_precision.take() {
            self.keep_to_precision();
        }
        if let Some(error) = failure {
            self.fail(error);
        }
        result
    }
}
