//! The handle to a device: its settings, and opening and closing it.

mod dry_run;
pub(crate) mod inbox;
mod limit;
mod link;
mod transfer;

use std::{
    fmt,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU8, Ordering},
    },
};

use parking_lot::Mutex;

pub(crate) use dry_run::DryRun;
pub(crate) use link::Link;
pub(crate) use transfer::{
    allocate, allocate_state, moved, moved_state, overwrite, read_bytes, require_usable,
    write_bytes, write_part,
};

use crate::{
    backend::{self, Backend, Gpu, cuda::Simulated},
    error::{Error, ErrorKind, Result},
    execute::{Runner, Runners},
    memory::{Holders, MemoryKind, Place, Pool},
    random,
};

/// The arithmetic of matrix products and attention.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn product_type() -> DType {
///     step.ones([2, 2]).matmul(step.ones([2, 2])).dtype()
/// }
///
/// Device::cpu().set_precision(Precision::Bf16);
/// assert_eq!(product_type(), DType::Bf16);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Everything is f32, with TF32 off.
    #[default]
    F32,
    /// Values stay f32, but inside steps a CUDA card from Ampere on may round the factors of f32
    /// products, convolutions and attention to TF32's 10 bits of fraction, and so multiply on tensor
    /// cores. So may their gradients. Older cards and the CPU compute as under `F32`.
    Tf32,
    /// Inside steps, products, attention and embeddings take and give bf16. Reductions, norms and
    /// losses accumulate in f32, and weights, their gradients and optimizer state stay f32.
    /// `softmax`, `exp`, `log`, `pow` and the others that CUDA's autocast runs in f32 give f32. Layer
    /// norm rounds its f32 result to its input's type, as the product after it would.
    Bf16,
    /// As `Bf16`, but a CUDA card from Ada on rounds the factors of large products to eight bits,
    /// each scaled by its largest magnitude. Other devices run it as `Bf16`, and say so once.
    Fp8,
}

impl Precision {
    pub(crate) fn takes_bf16(self) -> bool {
        matches!(self, Precision::Bf16 | Precision::Fp8)
    }
}

/// A handle to the CPU or a GPU. Two handles to one device share all state.
///
/// ```
/// use stepscope::prelude::*;
///
/// let device = Device::best();
/// let x = Tensor::zeros([256, 256]).to(&device)?;
/// assert!(device.memory().allocated >= 256 * 256 * 4);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Device(&'static Registered);

struct Registered {
    place: Place,
    precision: AtomicU8,
    has_fast_bf16: bool,
    has_fp8: bool,
    has_said_it_lacks_fp8: AtomicBool,
    detect_nan: AtomicBool,
    limit: Mutex<Option<usize>>,
    open: Mutex<Option<Arc<Open>>>,
}

// Its locks are never held while user code runs, so no panic there leaves it half changed.
impl std::panic::RefUnwindSafe for Registered {}

/// What a device holds until it is closed. Locks are taken in the order engine, claim, runner,
/// the pool's turn, allocator.
pub(crate) struct Open {
    pub runners: Runners,
    pub pool: Arc<Pool>,
    pub replays: bool,
}

impl Open {
    fn cpu() -> Result<Arc<Self>> {
        let pool = Pool::host()?;
        Ok(Arc::new(Open {
            runners: Runners::many(
                backend::cpu::Cpu::with_shared_threads(backend::cpu::default_threads()),
                pool.clone(),
            ),
            pool,
            replays: false,
        }))
    }

    fn gpu(place: Place, gpu: Gpu) -> Result<Arc<Self>> {
        Ok(Open::new(
            Pool::device(place, gpu.memory, gpu.far)?,
            gpu.backend,
        ))
    }

    /// For use outside `plan`.
    pub fn usable_pool(&self) -> Result<&Arc<Pool>> {
        (self.pool.is_backed().then_some(&self.pool)).ok_or_else(Simulated::refusal)
    }

    fn new(pool: Arc<Pool>, backend: Box<dyn Backend>) -> Arc<Self> {
        let replays = backend.replays();
        limit::limit_far_memory(&pool);
        Arc::new(Open {
            runners: Runners::one(backend, pool.clone()),
            pool,
            replays,
        })
    }
}

static CPU: LazyLock<Registered> = LazyLock::new(|| Registered::new(Place::Cpu, None));
static GPUS: Mutex<Vec<&'static Registered>> = Mutex::new(Vec::new());

fn gpus() -> Vec<Device> {
    Vec::from_iter(GPUS.lock().iter().map(|state| Device(state)))
}

impl Registered {
    fn new(place: Place, open: Option<Arc<Open>>) -> Self {
        Registered {
            place,
            precision: AtomicU8::new(Precision::F32 as u8),
            has_fast_bf16: (open.as_ref())
                .is_some_and(|open| open.runners.first().queue.has_fast_bf16()),
            has_fp8: (open.as_ref()).is_some_and(|open| open.runners.first().queue.has_fp8()),
            has_said_it_lacks_fp8: AtomicBool::new(false),
            detect_nan: AtomicBool::new(*crate::settings::DETECT_NAN),
            limit: Mutex::new(None),
            open: Mutex::new(open),
        }
    }
}

fn start(place: Place) -> Result<Arc<Open>> {
    match place {
        Place::Cpu => Open::cpu(),
        Place::SIMULATED => {
            let [page, far_page] = Simulated::PAGES;
            Ok(Open::new(
                Pool::unbacked(place, page, Some(far_page))?,
                Box::new(Simulated),
            ))
        }
        Place::Cuda(ordinal) => Open::gpu(place, backend::cuda::open(ordinal)?),
    }
}

impl Device {
    /// The host's cores and memory.
    pub fn cpu() -> Device {
        Device(&CPU)
    }

    /// The NVIDIA GPU with this ordinal. If it, the driver or a library is missing, the error says
    /// which and how to get it.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        // The highest ordinals are those of devices that are no cards.
        let device = Device::registered(Place::Cuda(ordinal.min(usize::MAX / 2)), start)?;
        device.open()?;
        Ok(device)
    }

    /// The first GPU if it can be used, and otherwise the CPU. If a GPU is passed over, one line on
    /// stderr says why.
    pub fn best() -> Device {
        static SAID: std::sync::Once = std::sync::Once::new();
        Device::cuda(0).unwrap_or_else(|reason| {
            SAID.call_once(|| {
                let line = format!("using the CPU: {reason}").replace('\n', " ");
                match crate::backend::cuda::is_gpu_expected() {
                    true => crate::error::warn(line),
                    false => log::info!("{line}"),
                }
            });
            Device::cpu()
        })
    }

    /// A Hopper card of any size that exists only inside [`Device::plan`], with a host to move values to.
    /// With [a limit](Device::set_memory_limit) it stands for a card of that size.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// #[train_step]
    /// fn train(model: &nn::Linear, opt: &mut AdamW) -> Result<()> {
    ///     opt.step(model.forward(&step.randn([8192, 16_384])).sqr().mean().backward())
    /// }
    ///
    /// let card = Device::simulated_gpu();
    /// card.set_memory_limit(Some(4 << 30));
    /// let plan = card.plan(|| {
    ///     let model = nn::Linear::new(16_384, 16_384);
    ///     model.to(&card)?;
    ///     train(&model, &mut AdamW::new(&model, 1e-3))
    /// })?;
    /// assert!(plan.peak <= 4 << 30 && plan.host > 0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn simulated_gpu() -> Device {
        Device::at(Place::SIMULATED)
    }

    /// A device that queues and replays work as a GPU does.
    #[cfg(test)]
    pub(crate) fn fake() -> Device {
        let start = |place| Open::gpu(place, backend::fake::open());
        Device::registered(Place::Cuda(usize::MAX), start).unwrap()
    }

    fn registered(place: Place, start: impl FnOnce(Place) -> Result<Arc<Open>>) -> Result<Device> {
        let mut gpus = GPUS.lock();
        if let Some(state) = gpus.iter().find(|state| state.place == place) {
            return Ok(Device(state));
        }
        let state = Box::leak(Box::new(Registered::new(place, Some(start(place)?))));
        gpus.push(state);
        Ok(Device(state))
    }

    pub(crate) fn at(place: Place) -> Device {
        match place {
            Place::Cpu => Device::cpu(),
            _ => Device::registered(place, start).expect("a place is known only from its device"),
        }
    }

    pub(crate) fn place(&self) -> Place {
        self.0.place
    }

    /// Opens the device if it is closed.
    pub(crate) fn open(&self) -> Result<Arc<Open>> {
        let mut slot = self.0.open.lock();
        if let Some(open) = &*slot {
            return Ok(open.clone());
        }
        let open = start(self.place())?;
        open.pool.allocator().limit = *self.0.limit.lock();
        Ok(slot.insert(open).clone())
    }

    pub(crate) fn if_open(&self) -> Option<Arc<Open>> {
        self.0.open.lock().clone()
    }

    /// Whether this is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.place() != Place::Cpu
    }

    /// Restarts the random numbers. All devices draw from one stream and give the same values, so
    /// this also seeds the initial weights of layers, which start on the CPU.
    ///
    /// Without this call the seed comes from the system. After it, ranks with the same seed draw the
    /// same numbers until their next step begins, and from then on each draws its own.
    pub fn seed(&self, seed: u64) {
        if DryRun::current().is_none() {
            random::seed(seed);
        }
    }

    /// Sets the arithmetic of the steps that run here.
    pub fn set_precision(&self, precision: Precision) {
        self.0.precision.store(precision as u8, Ordering::Relaxed);
        if precision == Precision::Fp8
            && !self.0.has_fp8
            && !self.0.has_said_it_lacks_fp8.swap(true, Ordering::Relaxed)
        {
            crate::error::warn(format_args!(
                "{self} has no fp8 arithmetic, so it runs `Precision::Fp8` as bf16"
            ));
        }
    }

    /// Whether [`Precision::Bf16`] is faster here than f32, as it is on a GPU from Ampere on. It is
    /// not on the CPU, a T4 or a V100.
    pub fn has_fast_bf16(&self) -> bool {
        self.0.has_fast_bf16
    }

    pub(crate) fn multiplies_in_fp8(&self) -> bool {
        self.0.has_fp8 && self.precision() == Precision::Fp8
    }

    /// The arithmetic of the steps that run here.
    pub fn precision(&self) -> Precision {
        use Precision::*;
        [F32, Tf32, Bf16, Fp8][usize::from(self.0.precision.load(Ordering::Relaxed))]
    }

    /// Makes work that gives a NaN fail with [`ErrorKind::Nan`] before it changes anything. The error
    /// names the line that made the first NaN. Work then runs op by op and every value is read, so
    /// this is for debugging. `STEPSCOPE_DETECT_NAN=1` turns it on for every device.
    pub fn set_detect_nan(&self, on: bool) {
        self.0.detect_nan.store(on, Ordering::Relaxed);
    }

    pub(crate) fn detects_nan(&self) -> bool {
        self.0.detect_nan.load(Ordering::Relaxed)
    }

    /// Gives reserved memory that holds nothing back to the system. Training never needs this: the
    /// allocator does it by itself before it fails.
    pub fn empty_cache(&self) {
        if let Some(open) = self.if_open() {
            open.pool.allocator().empty_cache();
        }
    }

    /// Waits for all queued work, which gives each program its verdict.
    pub(crate) fn drain(&self) -> Result<()> {
        self.with_queue(Runner::synchronize)
    }

    /// Does nothing if no work can be unfinished here, and then waits for no other thread's either.
    fn with_queue(&self, action: fn(&mut Runner) -> Result<()>) -> Result<()> {
        let open = self.if_open();
        let runner = open.as_ref().and_then(|open| open.runners.queueing());
        runner.map_or(Ok(()), |mut runner| action(&mut runner))
    }

    /// Gives back all memory, the libraries and the context. The next use opens the device again.
    ///
    /// If tensors or parameters still live here, the error lists them and nothing changes.
    ///
    /// This resets a GPU's primary context, unless other CUDA code in the process was using it
    /// first. Code that began to use it later must be finished with it.
    pub fn close(&self) -> Result<()> {
        self.synchronize()?;
        let mut slot = self.0.open.lock();
        let Some(open) = &*slot else { return Ok(()) };
        let idle = Arc::strong_count(open) == 1;
        let holders = Holders::of(&open.pool);
        let obstacle = match (idle, holders.is_empty()) {
            (_, false) => format!(
                "these still live on it. Drop them, or move them to another device.\n{holders}"
            ),
            (false, _) => {
                "another thread is using it, or a `World` or replicated optimizer is".to_owned()
            }
            (true, true) => {
                *slot = None;
                return Ok(());
            }
        };
        Err(Error::new(
            ErrorKind::Usage,
            format!("{self} cannot be closed: {obstacle}"),
        ))
    }

    /// Marks the end of a step that ran here.
    pub(crate) fn end_step(&self) -> Result<()> {
        self.with_queue(Runner::end_step)
    }

    /// The GPU that holds the most weights, or the CPU if none holds any.
    pub(crate) fn with_weights() -> Device {
        let gpus = gpus();
        let weights = |gpu: &Device| {
            let planned = DryRun::current().and_then(|dry_run| dry_run.pool_in_use(gpu.place()));
            planned
                .or_else(|| Some(gpu.if_open()?.pool.clone()))
                .map_or(0, |pool| {
                    let allocator = pool.allocator();
                    let all = [Some(&*allocator), allocator.far.as_deref()]
                        .into_iter()
                        .flatten();
                    all.map(|own| own.by_kind()[MemoryKind::Weights as usize])
                        .sum()
                })
        };
        let holders = gpus.into_iter().filter(|gpu| weights(gpu) > 0);
        holders.max_by_key(weights).unwrap_or_else(Device::cpu)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.place() == other.place()
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.place().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.place().fmt(f)
    }
}

/// Opens `cpu`, `cuda` or `cuda:N`, in any letter case.
impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        let lower = name.trim().to_ascii_lowercase();
        match (lower.as_str(), lower.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Device::cpu()),
            ("cuda", _) => Device::cuda(0),
            (_, Some(Ok(ordinal))) => Device::cuda(ordinal),
            _ => Err(Error::new(
                ErrorKind::Usage,
                format!("{name:?} is not a device: use cpu, cuda or cuda:N"),
            )),
        }
    }
}
