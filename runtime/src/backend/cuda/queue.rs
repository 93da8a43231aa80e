//! The back end: plan every call, load what the plan lacks, and only then queue it.

use std::{sync::Arc, time::Duration};

use super::{
    api::driver,
    attention,
    branches::{self, Branch, Touch},
    card::Card,
    commands::Commands,
    context::Context,
    convolution,
    cublaslt::{self, Handle},
    cudnn::Cudnn,
    event::Event,
    graph::CudaGraph,
    kernels,
    library::Version,
    modules::{Function, Modules},
    nccl::Communicator,
    nvrtc::Compiler,
    products::{self, Products},
    signals::{Signals, Zeroed},
    transfers::{self, Transfers},
    upload::Uploads,
};
use crate::{
    backend::{Backend, Call, Cancelled, Capture, Peers, Report, Start},
    cluster::Lines,
    error::Result,
    kernel::Kernel::{Attention, AttentionGrad, Convolution, Matmul, Transfer},
};

pub(super) struct Queue {
    cudnn: Cudnn,
    /// Whether it has run a convolution.
    convolves: bool,
    products: Products,
    modules: Modules,
    signals: Signals,
    tickets: Zeroed,
    uploads: Uploads,
    transfers: Transfers,
    /// The ends of the last two steps, the older first.
    step_ends: [Event; 2],
    /// What the context's card can do with this compiler.
    card: Card,
    has_captured: bool,
    has_fp8: bool,
    libraries_take_turns: bool,
    context: Arc<Context>,
}

/// Which calls may run side by side.
#[derive(Clone, Copy)]
enum Order<'a> {
    Chain,
    TransfersBeside,
    Branches(&'a [Branch]),
}

impl Queue {
    pub fn new(
        context: Arc<Context>,
        compiler: Compiler,
        blas: cublaslt::Functions,
    ) -> Result<Queue> {
        let mut card = context.card;
        if compiler.version < (12, 1) {
            card.parameter_bytes = Card::FEW_PARAMETER_BYTES;
        }
        let knows_ada = compiler.version >= (12, 1) && blas.version() >= Version([12, 1, 3]);
        let mut queue = Queue {
            card,
            has_captured: false,
            has_fp8: card.arch >= 90 || card.arch == 89 && knows_ada,
            libraries_take_turns: branches::libraries_take_turns(card.arch, blas.version()),
            products: Products::new(Handle::new(blas, context.clone())?),
            cudnn: Cudnn::new(context.clone()),
            convolves: false,
            modules: Modules::new(context.clone(), compiler),
            signals: Signals::new(&context)?,
            tickets: Zeroed::tickets(&context)?,
            uploads: Uploads::new(context.clone())?,
            transfers: Transfers::new(&context)?,
            step_ends: [Event::new(&context, false)?, Event::new(&context, false)?],
            context,
        };
        // Loading a kernel can wait for queued work, so this one is loaded while there is none.
        queue.start_report(0, Start::Known(Cancelled::No))?;
        Ok(queue)
    }

    fn touches(&self, call: &Call) -> Vec<Touch> {
        branches::touches(call, self.workspace(call), self.libraries_take_turns)
    }

    fn new_plan(&self) -> Commands {
        let mut commands = Commands::new(self.card);
        commands.signals = self.signals.address();
        commands
    }

    /// Runs the calls with an event after each, and with the kernels that a replay would use.
    ///
    /// # Safety
    /// The context is current, and the terms of [`Backend::launch`] hold.
    unsafe fn time(&mut self, calls: &[Call], times: &mut Vec<Duration>) -> Result<()> {
        let mut plan = self.new_plan();
        plan.call(0, |plan| {
            kernels::delay::plan(plan, calls.len());
            Ok(())
        })?;
        let (plan, functions) = self.prepare(plan, calls, Order::Chain, self.has_captured)?;
        let events = (0..=calls.len()).map(|_| Event::new(&self.context, true));
        let events = events.collect::<Result<Vec<_>>>()?;
        let mut unrecorded = events.iter();
        let mark = || unrecorded.next().map_or(Ok(()), Event::record);
        // SAFETY: by the caller's terms.
        unsafe { plan.issue(&self.context, &functions, mark) }?;
        self.context.synchronize()?;
        for pair in events.windows(2) {
            times.push(pair[1].since(&pair[0])?);
        }
        Ok(())
    }

    /// All that can fail. `recurring` allows set-up that pays only over many runs.
    fn prepare(
        &mut self,
        mut plan: Commands,
        calls: &[Call],
        order: Order,
        recurring: bool,
    ) -> Result<(Commands, Vec<Function>)> {
        self.cudnn.start_program();
        self.transfers.begin_list();
        let is_beside = matches!(order, Order::TransfersBeside);
        for (position, call) in calls.iter().enumerate() {
            let lane = match order {
                Order::Branches(branches) => branches[position].lane % branches::LANES,
                Order::Chain | Order::TransfersBeside => 0,
            };
            plan.tickets = self.tickets.tickets_of(lane);
            if is_beside {
                let touches = self.touches(call);
                self.transfers.plan(&mut plan, call, touches)?;
            }
            plan.call(call.workspace, |plan| match &call.kernel {
                Transfer if is_beside => Ok(()),
                Attention(_) | AttentionGrad(_) => {
                    attention::plan(&mut self.cudnn, plan, call, recurring);
                    Ok(())
                }
                Convolution(spec) => {
                    self.convolves = true;
                    if !convolution::offer(&mut self.cudnn, plan, spec, call, recurring) {
                        convolution::plan(plan, spec, call);
                    }
                    Ok(())
                }
                Matmul(product) => self.products.plan(plan, product, call),
                _ => {
                    kernels::plan(plan, call);
                    Ok(())
                }
            })?;
        }
        if is_beside {
            self.transfers.end_list(&mut plan);
            plan.call(0, |_| Ok(()))?;
        }
        let functions = self.modules.resolve(plan.launches())?;
        Ok((plan, functions))
    }
}

pub(super) fn workspace(card: &Card, call: &Call) -> usize {
    match &call.kernel {
        Attention(_) | AttentionGrad(_) => attention::workspace(card, call),
        Convolution(spec) => convolution::workspace(card, spec, call),
        Matmul(product) => products::workspace(card, product, call),
        _ => kernels::workspace(card, call),
    }
}

impl Backend for Queue {
    fn workspace(&self, call: &Call) -> usize {
        workspace(&self.card, call)
    }

    unsafe fn launch(&mut self, calls: &[Call], times: Option<&mut Vec<Duration>>) -> Result<()> {
        let _entered = self.context.enter()?;
        if let Some(times) = times {
            // SAFETY: by the caller's terms.
            return unsafe { self.time(calls, times) };
        }
        let order = match calls.iter().any(|call| call.kernel == Transfer) {
            true => Order::TransfersBeside,
            false => Order::Chain,
        };
        let (plan, functions) = self.prepare(self.new_plan(), calls, order, false)?;
        // SAFETY: by the caller's terms.
        unsafe { plan.issue(&self.context, &functions, || Ok(())) }
    }

    fn shortcomings(&self) -> Vec<String> {
        let cudnn = self.cudnn.absence().filter(|_| self.convolves).map(|why| {
            format!(
                "Convolutions run without cuDNN, with which a ResNet trains about a third faster: \
                 {why}"
            )
        });
        let blas = self.products.unserved.map(|problem| {
            let (product, dtype) = (problem.product, problem.factors);
            let (m, n, k) = (product.m, product.n, product.k);
            format!(
                "cuBLASLt has no algorithm for the {dtype} product [{m}, {k}] x [{k}, {n}] on this \
                 GPU, so a much slower kernel runs it. A newer cuBLASLt or another precision may \
                 have one."
            )
        });
        cudnn.into_iter().chain(blas).collect()
    }

    fn has_fast_bf16(&self) -> bool {
        self.context.card.is_ampere_or_later()
    }

    fn has_fp8(&self) -> bool {
        self.has_fp8
    }

    fn replays(&self) -> bool {
        true
    }

    unsafe fn capture(&mut self, calls: &[Call]) -> Result<Option<Capture>> {
        let _entered = self.context.enter()?;
        let touches = |call| self.touches(call);
        let direction = |position| transfers::direction(&self.context, &calls[position]);
        let branches = branches::arrange(&Vec::from_iter(calls.iter().map(touches)), direction);
        let (plan, functions) =
            self.prepare(self.new_plan(), calls, Order::Branches(&branches), true)?;
        self.has_captured = true;
        // SAFETY: by the caller's terms.
        match unsafe { CudaGraph::capture(&self.context, plan, functions, &branches) } {
            Ok(graph) => Ok(Some(Box::new(graph))),
            Err(error) => {
                log::warn!("a step cannot be replayed as a CUDA graph: {error}");
                Ok(None)
            }
        }
    }

    unsafe fn replay(&mut self, capture: &Capture) -> Result<()> {
        let _entered = self.context.enter()?;
        let graph: &CudaGraph = capture.downcast_ref().expect("the capture is ours");
        // SAFETY: by the caller's terms.
        unsafe { graph.replay() }
    }

    unsafe fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        if self.context.is_far(address) {
            self.context.synchronize()?;
            // SAFETY: by the caller's terms. This is the host's memory, and no work is queued.
            unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
            return Ok(());
        }
        let _entered = self.context.enter()?;
        // SAFETY: by the caller's terms.
        unsafe { self.uploads.send(address, bytes) }
    }

    unsafe fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if self.context.is_far(address) {
            self.context.synchronize()?;
            // SAFETY: by the caller's terms. This is the host's memory, and no work is queued.
            unsafe { (address as *const u8).copy_to(bytes.as_mut_ptr(), bytes.len()) };
            return Ok(());
        }
        let _entered = self.context.enter()?;
        let Context { api, stream, .. } = *self.context;
        if !bytes.is_empty() {
            let (host, count) = (bytes.as_mut_ptr().cast(), bytes.len());
            // SAFETY: by the caller's terms, and the copy ends before this returns.
            unsafe { driver!(api, cuMemcpyDtoHAsync_v2(host, address, count, stream)) }?;
        }
        self.context.synchronize()
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: by the caller's terms.
        unsafe { self.context.copy(to, from, bytes, self.context.stream) }
    }

    fn connect(&mut self, lines: &Arc<Lines>) -> Result<Arc<dyn Peers>> {
        Ok(Communicator::new(
            &self.context,
            self.signals.halt_flag(),
            lines,
        )?)
    }

    fn end_step(&mut self) -> Result<()> {
        let _entered = self.context.enter()?;
        self.step_ends[0].wait()?;
        self.step_ends.swap(0, 1);
        self.step_ends[1].record()
    }

    fn synchronize(&mut self) -> Result<()> {
        self.context.synchronize()
    }

    fn queues(&self) -> bool {
        true
    }

    fn start_report(&mut self, number: usize, start: Start) -> Result<()> {
        let _entered = self.context.enter()?;
        let mut plan = self.new_plan();
        plan.call(0, |plan| {
            let address = |number| self.signals.report_address(number);
            kernels::cancel::start_report(plan, number, start, address);
            Ok(())
        })?;
        let functions = self.modules.resolve(plan.launches())?;
        // SAFETY: the kernel touches only the signals and the reports, which outlive queued work.
        unsafe { plan.issue(&self.context, &functions, || Ok(())) }
    }

    fn report(&self, number: usize) -> Report {
        self.signals.report(number)
    }
}
