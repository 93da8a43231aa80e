//! The memory that steps will need, found by a dry run of them.

use std::{fmt, panic::Location};

use crate::{
    device::{Device, DryRun},
    error::Result,
    memory::{Bytes, Choice, MemoryKind, Needs, PlannedValue},
};

/// How many of the largest values a plan lists.
const LISTED: usize = 10;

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
///     step.randn([1024, 1024]).matmul(step.ones([1024])).max().item()
/// }
///
/// assert!(Device::cpu().plan(score)?.activations >= 4 << 20);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// What [`Memory::peak_allocated`](super::Memory::peak_allocated) will be: the sum of the five kinds.
    /// State that an update makes is counted from the start, as it is in every step but the first.
    pub peak: usize,
    /// The least [limit](Device::set_memory_limit) under which the steps run.
    pub floor: usize,
    /// The most that a GPU keeps in the host's memory.
    pub host: usize,
    /// The steps' predicted time under the present limit, over that with memory to spare.
    pub slowdown: f64,
    /// What is done to fit that limit, the largest first.
    pub choices: Vec<Choice>,
    /// The reads that gave a made-up 1, and that later ops may have depended on. If a shape or a branch
    /// did, the figures are those of that shape or branch.
    pub assumed: Vec<&'static Location<'static>>,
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
    /// How many kernels the steps run, after fusion.
    pub kernels: usize,
    /// The largest values inside the step at its peak.
    pub largest: Vec<PlannedValue>,
}

impl Device {
    /// The peak memory of the steps that `steps` takes on this thread, without running them.
    ///
    /// No parameter, optimizer, `Plateau` or `Mean` changes, and no random number is used up. Reads give
    /// 1.0, and are [listed](Plan::assumed). Tensors and modules made inside get shapes but no storage, so a laptop can plan a model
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
        // Modules built inside an outer plan live in its pools, so an inner plan shares them.
        let dry_run = DryRun::current().unwrap_or_default();
        let pool = dry_run.pool(self.place())?;
        let mut allocator = pool.allocator();
        allocator.reset_peak();
        (allocator.needs, allocator.history.outlay) = (Some(Needs::default()), Default::default());
        let kernels_before = allocator.kernels;
        drop(allocator);
        dry_run.clone().enter(|| steps().into_result())?;
        let allocator = pool.allocator();
        let kernels = allocator.kernels - kernels_before;
        let needs = allocator.needs.as_ref().expect("they have been counted");
        let (lasting, mut peak) = (
            needs.lasting(allocator.page(), pool.has_far()),
            allocator.peak().clone(),
        );
        if lasting.peak.bytes() > peak.bytes() {
            peak = lasting.peak;
            // Under a limit, later steps give up more for that state.
            let mut excess = (peak.bytes()).saturating_sub(allocator.limit.unwrap_or(usize::MAX));
            for kind in [MemoryKind::Activations, MemoryKind::Optimizer] {
                let bytes = &mut peak.by_kind[kind as usize];
                (*bytes, excess) = (bytes.saturating_sub(excess), excess.saturating_sub(*bytes));
            }
        }
        let [weights, optimizer, activations, workspace, tensors] = peak.by_kind;
        let largest = peak
            .program
            .as_ref()
            .map(|program| PlannedValue::largest(program.at_peak(), LISTED))
            .unwrap_or_default();
        Ok(Plan {
            peak: peak.bytes(),
            floor: lasting.floor,
            host: allocator.far_statistics().peak_allocated,
            slowdown: allocator.history.outlay.slowdown(),
            choices: allocator.history.outlay.choices.clone(),
            assumed: dry_run.assumed_reads(),
            weights,
            optimizer,
            activations,
            workspace,
            tensors,
            kernels,
            largest,
        })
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
        write!(f, "\n{:>11}  floor", Bytes(self.floor).rounded_up())?;
        if self.host > 0 {
            write!(f, "\n{:>11}  on the host", Bytes(self.host))?;
        }
        if !self.choices.is_empty() {
            write!(
                f,
                "\nto fit the limit, at {:.2} times the time:",
                self.slowdown
            )?;
        }
        (self.choices.iter().take(LISTED)).try_for_each(|choice| write!(f, "\n{choice}"))?;
        for site in &self.assumed {
            write!(
                f,
                "\nthis assumes that the read at {site} gives 1, which matters if a shape or a branch rests on it"
            )?;
        }
        if !self.largest.is_empty() {
            f.write_str("\nlargest values at the peak:")?;
        }
        self.largest
            .iter()
            .try_for_each(|value| write!(f, "\n{value}"))
    }
}
