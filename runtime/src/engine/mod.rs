//! A step's graph together with what waits on it, and running its work.
//!
//! The engine sits behind a mutex that is never held across user code, nor while another engine's is
//! taken. Pending tensors point to it weakly, so any thread can have it run.

mod career;
mod cell;
mod change;
mod commit;
mod edit;
mod end;
mod failure;
mod form;
mod lower;
mod past;
mod placement;
mod promise;
mod recall;
mod receipt;
mod record;
mod run;
mod state;
mod store;
mod turns;
mod uses;
mod writer;

use std::{
    cell::OnceCell,
    sync::{Arc, Weak},
    thread::{self, ThreadId},
};

use parking_lot::{Condvar, Mutex};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) use cell::Held;
pub(crate) use change::Written;
pub(crate) use edit::EditStage;
pub(crate) use form::{Birth, Form, Maker};
pub(crate) use promise::{Promise, Unmade};
pub(crate) use receipt::{Outcome, Receipt, Skips};
pub(crate) use record::{Context, Input, RecordOp, Recording, StoreRole};
pub(crate) use store::Store;

use crate::{
    autodiff::Recorder,
    device::{Device, DryRun, inbox::Hold},
    error::{Error, Result, Site},
    execute::{Committed, RunGate, Status},
    graph::ValueId,
    memory::{Place, Storage},
    random::Draws,
};

/// `turns` is model-checked with other locks under this name.
mod sync {
    pub use std::sync::atomic::AtomicBool;

    pub use parking_lot::{Condvar, Mutex, MutexGuard};
}

/// A step starts with room for this many ops, since growing its tables is a large part of recording.
const USUAL_OPS: usize = 300;

/// Readers on other threads wait on the condition for its update.
pub(crate) struct Core(Mutex<Engine>, Condvar);

struct Engine {
    me: Weak<Core>,
    recorder: Recorder,
    /// Whether this is a step's engine, rather than one tensor op's.
    is_step: bool,
    began_at: Site,
    /// The thread that records and ends it.
    thread: ThreadId,
    /// Where the work runs: with the parameters, or else with the first input that is on a GPU.
    device: Device,
    /// The first parameter used, which fixes the device.
    anchor: Option<Arc<Store>>,
    /// Where the weights were when the step, with no device yet, first needed a precision.
    likely_device: OnceCell<Device>,
    /// The first op that took bf16 before there was an anchor, and the device that it went by.
    assumed_bf16: Option<(Site, Place)>,
    dry_run: Option<Arc<DryRun>>,
    /// The pending values that tensors wait for, held once each.
    promises: FxHashMap<ValueId, Weak<Promise>>,
    uses: uses::Uses,
    past: past::Past,
    /// Operands of the op in hand that have been made for it alone, by their promises' addresses.
    made: Vec<(usize, Result<Storage>)>,
    /// A store that could not be made, and why.
    stillborn: Option<(u64, Error)>,
    /// Every parameter that has been given history.
    tracked: FxHashMap<u64, Arc<Store>>,
    /// By the number of an eval step inside this one, how much history came before it.
    covers: FxHashMap<u64, u64>,
    draws: Draws,
    /// Owed to the other ranks for the queued collectives.
    gate: Option<Arc<dyn RunGate>>,
    /// The last failure.
    failure: Option<Error>,
    /// The last error with which a change was refused.
    refusal: Option<Error>,
    committed: Committed,
    /// For the pending changes, if anything has asked for it.
    receipt: Option<Receipt>,
    /// From the step's first change or failure on.
    hold: Option<Hold>,
    /// Whether an update is among the pending changes, and how often one has ceased to be.
    has_update: bool,
    updates_ended: u64,
    /// It goes up with each op and each run.
    activity: u64,
    /// The other threads' steps that this one has waited for.
    awaited: Vec<Weak<Core>>,
    /// Of the last program that has one. It takes in the faults of those before.
    status: Option<Arc<Status>>,
    /// Those from before a failure that have no verdict yet, and may cancel changes that were to stay.
    earlier_statuses: Vec<Arc<Status>>,
    /// Queued kernels may yet find a bad index, or a gradient that is not finite.
    may_fault: bool,
    /// A read has waited for the device, which has had no work since.
    drained: bool,
    finished: bool,
}

impl Core {
    pub fn new(is_step: bool, site: Site) -> Arc<Core> {
        let room = if is_step { USUAL_OPS } else { 0 };
        let mut recorder = Recorder::new(site);
        recorder.reserve(room);
        Arc::new_cyclic(|me| {
            Core(
                Mutex::new(Engine {
                    me: me.clone(),
                    recorder,
                    is_step,
                    began_at: site,
                    thread: thread::current().id(),
                    device: Device::cpu(),
                    anchor: None,
                    likely_device: OnceCell::new(),
                    assumed_bf16: None,
                    dry_run: DryRun::current(),
                    promises: FxHashMap::default(),
                    uses: uses::Uses::with_capacity(room),
                    past: past::Past::default(),
                    made: Vec::new(),
                    stillborn: None,
                    tracked: FxHashMap::with_capacity_and_hasher(room / 2, FxBuildHasher),
                    covers: FxHashMap::default(),
                    draws: Draws::default(),
                    gate: None,
                    failure: None,
                    refusal: None,
                    committed: Committed::Nothing,
                    receipt: None,
                    hold: None,
                    has_update: false,
                    updates_ended: 0,
                    activity: 0,
                    awaited: Vec::new(),
                    status: None,
                    earlier_statuses: Vec::new(),
                    may_fault: false,
                    drained: false,
                    finished: false,
                }),
                Condvar::new(),
            )
        })
    }

    /// Takes on the gate for collectives on `device` that are about to be recorded.
    pub fn gate_with(&self, gate: Arc<dyn RunGate>, device: &Device) {
        let mut engine = self.0.lock();
        engine.lean_toward(device.place());
        match engine.unreported() {
            Some(error) => gate.withdraw(error),
            None => engine.gate = Some(gate),
        }
    }

    /// Where the work would run if it ran now.
    pub fn device(&self) -> Device {
        self.0.lock().device.clone()
    }
}

impl Engine {
    /// The failure that the user's code has yet to hear of.
    fn unreported(&self) -> Option<&Error> {
        self.failure.as_ref().filter(|error| !error.is_delivered())
    }
}
