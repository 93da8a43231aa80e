//! The kernels on the CPU. Addresses are host pointers.
//!
//! Sums are split by the problem's shape alone, so results depend neither on timing nor on the
//! number of threads.

mod attention;
mod convolution;
mod copy;
mod float;
mod fp8;
mod grouped;
mod lookup;
mod loss;
mod map;
mod math;
mod matmul;
mod measure;
mod norm;
mod philox;
mod resample;
mod running_sum;
mod simd;
mod sort;
mod span;
mod square_sum;
mod strided;
mod team;
mod tile;
mod transpose;
mod unpack;

pub use self::philox::philox;
use self::{
    float::with_float,
    span::Span,
    team::{Helpers, Team},
};
use crate::kernel::{
    Call, Cancelled, Check, Fused, Kernel, REPORTS, Report, Reuse, Role, Start, When,
};

pub struct Cpu {
    team: Team,
    reports: Vec<Report>,
    /// The number of the report in use.
    current: usize,
}

/// The vectors that kernels use, in words.
pub fn vectors() -> &'static str {
    match simd::level() {
        simd::Level::Baseline if cfg!(target_arch = "aarch64") => "NEON",
        simd::Level::Baseline => "neither AVX2 nor NEON, so products are slow",
        #[cfg(target_arch = "x86_64")]
        simd::Level::Avx2 => "AVX2",
        #[cfg(target_arch = "x86_64")]
        simd::Level::Avx512 => "AVX-512",
    }
}

impl Cpu {
    /// Makes several that run side by side, and among them use so many threads. Those start when first needed.
    pub fn with_shared_threads(threads: usize) -> impl Fn() -> Self + Send + Sync {
        let helpers = Helpers::new(threads);
        move || Cpu::with_team(Team::with(helpers.clone()))
    }

    pub fn with_threads(threads: usize) -> Self {
        Cpu::with_team(Team::new(threads))
    }

    fn with_team(team: Team) -> Self {
        Cpu {
            team,
            reports: vec![Report::default(); REPORTS],
            current: 0,
        }
    }

    fn cancelled(&self) -> Cancelled {
        self.reports[self.current].cancelled
    }

    fn cancel(&mut self, report: Report) {
        if !self.cancelled().is_fault() {
            self.reports[self.current] = report;
        }
    }

    /// `number` is the first that a [`Kernel::Check`] is given.
    fn check(&mut self, check: Check, number: f64, tag: u32) {
        let mut unmet = None;
        let cancelled = match check {
            Check::Unmet(_) if number == 0.0 => return,
            Check::Unmet(requirement) => {
                unmet = Some(requirement);
                Cancelled::BadIndex
            }
            _ if number.is_finite() => return,
            Check::Ranks if number.is_nan() => Cancelled::BadIndex,
            Check::Ranks if number > 0.0 => Cancelled::Skipped,
            Check::Skip => Cancelled::Skipped,
            Check::Fail | Check::Ranks => Cancelled::NonFinite,
        };
        self.cancel(Report {
            cancelled,
            on_other_rank: check == Check::Ranks,
            tag,
            unmet,
            ..Report::default()
        });
    }

    /// Raises the fault for the first of the call's indices that is out of range. The kernels skip
    /// such indices themselves; looking here keeps the one reported independent of timing.
    ///
    /// # Safety
    /// As for `Cpu::run`.
    unsafe fn check_indices(&mut self, call: &Call) {
        let (count, bound, ignored) = match &call.kernel {
            Kernel::ScatterAdd(at) | Kernel::ScatterReduce(_, at) => {
                (at.index_count(), at.axis.len as u64, None)
            }
            Kernel::CrossEntropy(loss)
            | Kernel::CrossEntropyGrad(loss)
            | Kernel::CrossEntropyWithGrad(loss) => (loss.rows, loss.classes as u64, loss.ignored),
            _ => return,
        };
        // SAFETY: each of these kernels has that many indices.
        let indices = unsafe { Span::<i64>::of(&call[Role::Indices], count).all() };
        let bad = |index: &&i64| **index as u64 >= bound && Some(**index) != ignored;
        if let Some(&index) = indices.iter().find(bad) {
            self.cancel(Report::bad_index(call.tag, index, bound));
        }
    }

    /// # Safety
    /// As for `Cpu::run`.
    unsafe fn run_maps(&mut self, fused: &Fused, call: &Call) {
        let is_due = match fused.when {
            When::Always => true,
            When::UnlessCancelled => self.cancelled() == Cancelled::No,
            When::IfCancelled => self.cancelled() != Cancelled::No,
        };
        if !is_due {
            return;
        }
        let plans = fused
            .maps
            .iter()
            .filter_map(|map| map::Plan::new(map, &fused.inputs));
        for plan in fused.prepared.for_cpu(|| Vec::from_iter(plans)) {
            // SAFETY: passed on from the caller.
            if let Some(bad) = unsafe { map::run(&mut self.team, plan, call) } {
                self.cancel(bad.report());
            }
        }
    }

    /// Runs any kernel but a foreign one or a collective.
    ///
    /// # Safety
    /// The arguments and the workspace are live, are what the kernel describes, and overlap only as
    /// [`Call`] allows. Nothing else uses what it writes. Every kernel's entry point asks the same.
    pub unsafe fn run(&mut self, call: &Call) {
        // SAFETY: passed on from the caller, with the element type that the arguments declare.
        unsafe {
            self.check_indices(call);
            let (cancelled, team) = (self.cancelled(), &mut self.team);
            let first = || call.inputs[0].dtype;
            match &call.kernel {
                Kernel::Fused(fused) => self.run_maps(fused, call),
                Kernel::ScatterAdd(at) => lookup::scatter_add(team, at, call),
                Kernel::ScatterReduce(how, at) => lookup::scatter_reduce(team, *how, at, call),
                Kernel::Sort(sort) => sort::run(team, sort, call),
                &Kernel::RunningSum { rows, width } => running_sum::run(team, [rows, width], call),
                Kernel::Quantize(spec) => fp8::quantize(spec, call),
                Kernel::Matmul(product) if !first().is_float() => fp8::multiply(product, call),
                Kernel::Matmul(product) => matmul::run(team, product, call),
                Kernel::Grouped(spec) => grouped::run(team, spec, call),
                Kernel::Convolution(spec) => {
                    with_float!(first(), convolution::run(team, spec, call))
                }
                Kernel::Resample(spec) => resample::run(team, spec, call),
                Kernel::Norm(norm) => with_float!(first(), norm::forward(team, norm, call)),
                Kernel::NormGrad { norm, .. } => {
                    with_float!(first(), norm::backward(team, norm, call));
                    if let Some((map, call)) = norm::column_sums(norm, call)
                        && let Some(plan) = map::Plan::new(&map, &[Reuse::None])
                    {
                        map::run(team, &plan, &call);
                    }
                }
                Kernel::CrossEntropy(loss) => {
                    with_float!(first(), loss::cross_entropy(team, loss, call))
                }
                Kernel::CrossEntropyGrad(loss) => {
                    with_float!(first(), loss::cross_entropy_grad(team, loss, call))
                }
                Kernel::CrossEntropyWithGrad(loss) => {
                    with_float!(first(), loss::cross_entropy_with_grad(team, loss, call))
                }
                Kernel::Attention(spec) => {
                    if let Some(bad) = with_float!(first(), attention::forward(team, spec, call)) {
                        self.cancel(bad.report());
                    }
                }
                Kernel::AttentionBiasGrad(spec, rows) => {
                    with_float!(first(), attention::bias_gradient(team, spec, rows, call))
                }
                Kernel::AttentionSpans(spec) => attention::spans(spec, call),
                Kernel::AttentionGrad(spec) => {
                    with_float!(first(), attention::backward(team, spec, call))
                }
                Kernel::AttentionKeep(spec) => attention::keep(team, spec, call),
                Kernel::Foreign(_) => unreachable!("the back end refuses it"),
                Kernel::Measure { pieces } => {
                    with_float!(first(), measure::run(team, *pieces, call))
                }
                Kernel::SquareSum => square_sum::run(team, call),
                Kernel::Transfer => {
                    let (from, to) = (call.inputs[0], call.outputs[0]);
                    copy::bytes(team, to.address, from.address, from.bytes())
                }
                Kernel::Unpack(packed) => {
                    with_float!(call.outputs[0].dtype, unpack::run(team, packed, call))
                }
                Kernel::Check(check) => self.check(
                    *check,
                    Span::<f64>::of(&call.inputs[0], 1).all()[0],
                    call.tag,
                ),
                Kernel::Cancellation => {
                    let first = &mut Span::<f64>::of(&call.outputs[0], 1).write(0, 1)[0];
                    *first = match cancelled {
                        Cancelled::No => *first,
                        Cancelled::Skipped => f64::INFINITY,
                        Cancelled::NonFinite => f64::NEG_INFINITY,
                        Cancelled::BadIndex => f64::NAN,
                    };
                }
                Kernel::Collective(_) => unreachable!("the queue runs collectives"),
            }
        }
    }

    /// The scratch bytes that a call needs.
    pub fn workspace_bytes(&self, call: &Call) -> usize {
        let threads = self.team.threads();
        let first = || call.inputs[0].dtype;
        match &call.kernel {
            Kernel::Fused(fused) => fused.maps.iter().map(map::workspace).max().unwrap_or(0),
            Kernel::Sort(sort) => sort::workspace(sort, threads),
            Kernel::Matmul(product) => matmul::workspace(product, first()),
            Kernel::Grouped(_) => matmul::MAX_PARTIAL_SUMS * first().accumulator().size(),
            Kernel::Convolution(spec) => convolution::workspace(spec, first()),
            Kernel::NormGrad { norm, .. } => {
                let sums = norm::column_sums(norm, call).map_or(0, |(map, _)| map::workspace(&map));
                norm::backward_workspace(norm, first()).max(sums)
            }
            Kernel::Attention(spec) => attention::forward_workspace(spec, first(), threads),
            Kernel::AttentionGrad(spec) => attention::backward_workspace(spec, first(), threads),
            Kernel::ScatterAdd(_)
            | Kernel::ScatterReduce(..)
            | Kernel::Resample(_)
            | Kernel::Norm(_)
            | Kernel::CrossEntropy(_)
            | Kernel::CrossEntropyGrad(_)
            | Kernel::CrossEntropyWithGrad(_)
            | Kernel::RunningSum { .. }
            | Kernel::Quantize(_)
            | Kernel::AttentionBiasGrad(..)
            | Kernel::AttentionSpans(_)
            | Kernel::AttentionKeep(_)
            | Kernel::SquareSum
            | Kernel::Measure { .. }
            | Kernel::Check(_)
            | Kernel::Cancellation
            | Kernel::Collective(_)
            | Kernel::Transfer
            | Kernel::Unpack(_)
            | Kernel::Foreign(_) => 0,
        }
    }

    /// # Safety
    /// Both addresses start that many bytes, which do not overlap and which nothing else uses.
    pub unsafe fn copy_bytes(&mut self, to: u64, from: u64, bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe { copy::bytes(&mut self.team, to, from, bytes) }
    }

    pub fn begin_report(&mut self, number: usize, start: Start) {
        let cancelled = match start {
            Start::Known(cancelled) => cancelled,
            Start::After(previous) => match self.reports[previous].cancelled {
                Cancelled::Skipped => Cancelled::No,
                cancelled => cancelled,
            },
        };
        self.current = number;
        self.reports[number] = Report {
            cancelled,
            ..Report::default()
        };
    }

    pub fn report_numbered(&self, number: usize) -> Report {
        self.reports[number]
    }

    /// For tests: no kernel may count on what its threads' scratch memory holds.
    pub fn poison_scratch(&mut self, byte: u8) {
        self.team.poison_scratch(byte);
    }
}
