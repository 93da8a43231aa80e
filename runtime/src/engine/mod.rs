//! A step's graph together with what waits on it, and running its work.
//!
//! The engine sits behind a mutex that is never held across user code, nor while another engine's is
//! taken. Pending tensors and state point to it weakly, so any thread can have it run.

mod edit;
mod lower;
mod promise;
mod record;
mod run;
mod state;
mod store;

use std::{
    sync::{Arc, Weak},
    thread::{self, ThreadId},
};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) use edit::EditStage;
pub(crate) use promise::Promise;
pub(crate) use record::{Context, Input, Op, Recording, Role};
pub(crate) use state::Written;
pub(crate) use store::Store;

use crate::{
    autodiff::Recorder,
    device::{Device, DryRun},
    error::{Error, Site},
    execute::RunGate,
    graph::ValueId,
    memory::Place,
    random::Draws,
};

/// A step starts with room for this many ops, since growing its tables is a large part of recording.
const USUAL_OPS: usize = 200;

pub(crate) struct Core(Mutex<Engine>);

struct Engine {
    me: Weak<Core>,
    recorder: Recorder,
    /// Whether this is a step's engine, rather than one tensor op's.
    is_step: bool,
    /// The thread that records and ends it.
    thread: ThreadId,
    /// Where the work runs: with the parameters, or else with the first input that is on a GPU.
    device: Device,
    /// The first parameter used, which fixes the device.
    anchor: Option<Arc<Store>>,
    dry_run: Option<Arc<DryRun>>,
    /// The pending values that tensors wait for, held once each.
    promises: FxHashMap<ValueId, Weak<Promise>>,
    /// The state that this step has used, by its store's id.
    uses: FxHashMap<u64, Box<state::Use>>,
    /// The ids of the uses that have something to write back.
    unsaved: Vec<u64>,
    /// Every parameter that has been given history.
    tracked: FxHashMap<u64, Arc<Store>>,
    draws: Draws,
    /// Owed to the other ranks for the queued collectives.
    gate: Option<Arc<dyn RunGate>>,
    /// The last failure.
    failure: Option<Error>,
    /// A parameter has been changed for good.
    updated: bool,
    /// Queued kernels may yet find a bad index.
    unchecked_indices: bool,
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
            Core(Mutex::new(Engine {
                me: me.clone(),
                recorder,
                is_step,
                thread: thread::current().id(),
                device: Device::cpu(),
                anchor: None,
                dry_run: DryRun::current(),
                promises: FxHashMap::default(),
                uses: FxHashMap::with_capacity_and_hasher(room, FxBuildHasher),
                unsaved: Vec::new(),
                tracked: FxHashMap::default(),
                draws: Draws::default(),
                gate: None,
                failure: None,
                updated: false,
                unchecked_indices: false,
                drained: false,
                finished: false,
            }))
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
    /// Moves the work to a GPU that holds one of its inputs, unless its place is already decided.
    fn lean_toward(&mut self, place: Place) {
        if place != Place::Cpu && self.anchor.is_none() && !self.device.is_cuda() {
            self.device = Device::at(place);
        }
    }

    /// The failure that the user's code has yet to hear of.
    fn unreported(&self) -> Option<&Error> {
        self.failure.as_ref().filter(|error| !error.is_delivered())
    }
}
