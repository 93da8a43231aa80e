//! Planning memory by running the user's code on pools that count bytes but have none.

use std::{
    any::Any,
    cell::RefCell,
    cmp::Reverse,
    fmt,
    panic::Location,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Device;
use crate::{
    dtype::DType,
    error::Result,
    memory::{Bytes, MemoryKind, Place, Pool, Resident, Storage},
};

/// How many of the largest values a plan lists.
const LISTED: usize = 10;

thread_local! {
    static CURRENT: RefCell<Option<Arc<Rehearsal>>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub(crate) struct Rehearsal {
    stages: Mutex<FxHashMap<Place, Stage>>,
    /// The copies of parameters and other state that are updated in place of the real ones.
    pub understudies: Mutex<FxHashMap<u64, Arc<dyn Any + Send + Sync>>>,
}

struct Stage {
    pool: Arc<Pool>,
    /// For each block that the real device held at the start, by its address.
    stand_ins: FxHashMap<u64, Storage>,
    real: Weak<Pool>,
    /// What the real pool had allocated when the stand-ins were last compared with it.
    allocated: usize,
}

impl Stage {
    fn new(device: &Device) -> Result<Self> {
        let real = device.open()?.pool.clone();
        let (page, limit, blocks) = {
            let allocator = real.allocator();
            (
                allocator.page(),
                allocator.limit,
                allocator.blocks().clone(),
            )
        };
        let (pool, mut stand_ins) = (Pool::unbacked(device.place(), page)?, FxHashMap::default());
        let allocated = blocks.values().map(|holding| holding.bytes).sum();
        for (address, holding) in blocks {
            stand_ins.insert(address, Arc::new(pool.allocate_as(holding)?));
        }
        pool.allocator().limit = limit;
        Ok(Stage {
            pool,
            stand_ins,
            real: Arc::downgrade(&real),
            allocated,
        })
    }

    /// Lets go of the stand-ins for tensors that the planned code has dropped.
    fn follow_drops(&mut self) {
        let Some(real) = self.real.upgrade() else {
            return;
        };
        let real = real.allocator();
        let allocated = real.statistics().allocated;
        if std::mem::replace(&mut self.allocated, allocated) != allocated {
            self.stand_ins
                .retain(|address, _| real.blocks().contains_key(address));
        }
    }
}

impl Rehearsal {
    /// The plan that this thread is inside, if any.
    pub fn current() -> Option<Arc<Rehearsal>> {
        // A tensor may be used while its thread's locals are being destroyed.
        CURRENT
            .try_with(|current| current.borrow().clone())
            .ok()
            .flatten()
    }

    fn with_stage<T>(&self, place: Place, action: impl FnOnce(&mut Stage) -> T) -> Result<T> {
        let mut stages = self.stages.lock();
        let stage = match stages.entry(place) {
            std::collections::hash_map::Entry::Occupied(entry) => entry.into_mut(),
            std::collections::hash_map::Entry::Vacant(entry) => {
                entry.insert(Stage::new(&Device::at(place))?)
            }
        };
        Ok(action(stage))
    }

    pub fn pool(&self, place: Place) -> Result<Arc<Pool>> {
        self.with_stage(place, |stage| {
            stage.follow_drops();
            stage.pool.clone()
        })
    }

    /// The block that is counted in place of a real one. It is shared if the real one is, so that
    /// an update is planned in place exactly when it would run in place.
    pub fn stand_in(&self, real: &Storage) -> Storage {
        let address = real.span().address_in(&real.pool, 0);
        let find = |stage: &mut Stage| match Arc::strong_count(real) {
            1 => stage.stand_ins.remove(&address),
            _ => stage.stand_ins.get(&address).cloned(),
        };
        let found = real
            .pool
            .is_backed()
            .then(|| self.with_stage(real.pool.place, find));
        found
            .and_then(Result::ok)
            .flatten()
            .unwrap_or_else(|| real.clone())
    }
}

/// What the closure of [`Device::plan`] may return: `()`, a number or a [`Result`].
pub trait PlanOutcome {
    #[doc(hidden)]
    fn into_result(self) -> Result<()>;
}

macro_rules! infallible {
    ($($outcome:ty),*) => { $(
        impl PlanOutcome for $outcome {
            fn into_result(self) -> Result<()> {
                Ok(())
            }
        }
    )* };
}
infallible!((), f32, f64, usize);

impl<T> PlanOutcome for Result<T> {
    fn into_result(self) -> Result<()> {
        self.map(drop)
    }
}

/// The memory that some steps will need, in bytes, from [`Device::plan`]. It prints as a table.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn score() -> Result<f32> {
///     step.randn([1024, 1024]).softmax(-1).max().item()
/// }
///
/// assert!(Device::cpu().plan(score)?.activations >= 4 << 20);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// What [`Memory::peak_allocated`](super::Memory::peak_allocated) will be: the sum of the five kinds.
    pub peak: usize,
    /// Parameters, their bf16 copies, and buffers.
    pub weights: usize,
    /// Optimizer state and accumulated gradients.
    pub optimizer: usize,
    /// Values inside the step, gradients included.
    pub activations: usize,
    /// Scratch memory of kernels and libraries.
    pub workspace: usize,
    /// Other tensors on the device, such as data.
    pub tensors: usize,
    /// The largest values inside the step at its peak.
    pub largest: Vec<PlannedValue>,
}

/// A value that is live when a step needs the most memory.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn score() -> Result<f32> {
///     step.randn([1024, 1024]).softmax(-1).max().item()
/// }
///
/// assert_eq!(Device::cpu().plan(score)?.largest[0].shape, [1024, 1024]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedValue {
    /// Its size.
    pub bytes: usize,
    /// The kind of op that makes it.
    pub op: &'static str,
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// The line that asked for it, or for the value whose gradient it is.
    pub location: &'static Location<'static>,
}

impl PlannedValue {
    pub(crate) fn largest<'a>(
        residents: impl Iterator<Item = &'a Resident>,
        count: usize,
    ) -> Vec<Self> {
        let mut residents = Vec::from_iter(residents);
        residents.sort_by_key(|resident| Reverse(resident.bytes));
        let values = residents.iter().take(count).map(|resident| PlannedValue {
            bytes: resident.bytes,
            op: resident.op,
            dtype: resident.meta.dtype,
            shape: match resident.kind {
                MemoryKind::Workspace => vec![resident.bytes],
                _ => resident.meta.shape.to_vec(),
            },
            location: resident.site,
        });
        values.collect()
    }
}

impl Device {
    /// The peak memory of the steps that `steps` takes on this thread, without running them.
    ///
    /// No parameter, optimizer state or `Mean` changes, and no random number is used up. Reads give
    /// 1.0. Tensors and modules made inside get shapes but no storage, so a laptop can plan a model
    /// that it cannot hold. The plan honours [`Device::set_memory_limit`], but not the device's size.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// #[train_step]
    /// fn train(model: &nn::Linear, opt: &mut AdamW) -> Result<()> {
    ///     opt.step(model.forward(&step.randn([512, 100_000])).sqr().mean().backward())
    /// }
    ///
    /// let plan = Device::cpu().plan(|| {
    ///     let model = nn::Linear::new(100_000, 100_000);
    ///     train(&model, &mut AdamW::new(&model, 1e-3))
    /// })?;
    /// assert!(plan.optimizer >= 80_000_000_000);
    /// println!("{plan}");
    /// # Ok::<(), Error>(())
    /// ```
    pub fn plan<R: PlanOutcome>(&self, steps: impl FnOnce() -> R) -> Result<Plan> {
        struct Restore(Option<Arc<Rehearsal>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        // Modules built inside an outer plan live in its pools, so an inner plan shares them.
        let rehearsal = Rehearsal::current().unwrap_or_default();
        let pool = rehearsal.pool(self.place())?;
        pool.allocator().reset_peak();
        let restore = Restore(CURRENT.replace(Some(rehearsal)));
        steps().into_result()?;
        drop(restore);
        let peak = pool.allocator().peak().clone();
        let [weights, optimizer, activations, workspace, tensors] = peak.by_kind;
        let largest = peak
            .program
            .as_ref()
            .map(|program| PlannedValue::largest(program.at_peak(), LISTED))
            .unwrap_or_default();
        Ok(Plan {
            peak: peak.bytes(),
            weights,
            optimizer,
            activations,
            workspace,
            tensors,
            largest,
        })
    }
}

impl fmt::Display for PlannedValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:>11}  {} {:?} from {} at {}",
            Bytes(self.bytes),
            self.dtype,
            self.shape,
            self.op,
            self.location
        )
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:>11}  planned peak", Bytes(self.peak))?;
        let kinds = [
            self.weights,
            self.optimizer,
            self.activations,
            self.workspace,
            self.tensors,
        ];
        for (bytes, kind) in kinds.into_iter().zip(MemoryKind::ALL) {
            write!(f, "\n{:>11}    {kind}", Bytes(bytes))?;
        }
        if !self.largest.is_empty() {
            f.write_str("\nlargest values at the peak:")?;
        }
        self.largest
            .iter()
            .try_for_each(|value| write!(f, "\n{value}"))
    }
}
