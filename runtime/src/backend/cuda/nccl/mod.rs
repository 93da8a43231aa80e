//! The collective interface on NCCL.
//!
//! All of NCCL's work goes to one side stream. No call into it blocks, so a thread that watches the
//! stream can abort a collective whose peers will never come.

mod api;
mod side;

use std::{
    ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use self::{
    api::{Config, Handle, IN_PROGRESS, Nccl, SUCCESS, Status, UniqueId},
    side::SideStream,
};
use super::{api::driver, context::Context, pinned::Pinned};
use crate::{
    backend::collective::{Peers, Transfer},
    cluster::Lines,
    error::{Error, Result},
};

const SCRATCH_WORDS: usize = 1 << 13;
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// A wait spins for about a step's length, and then sleeps between looks.
const SPIN_FOR: Duration = Duration::from_millis(200);

/// NCCL's clean-up waits for the other ranks of the machine, which may have work of their own left.
const CLOSE_LIMIT: Duration = Duration::from_secs(3);

pub(super) struct Communicator {
    nccl: Nccl,
    lines: Arc<Lines>,
    /// `None` once it is closed or aborted. It is locked for each call into NCCL.
    handle: Mutex<Option<Handle>>,
    stream: SideStream,
    /// Free to raise the halt flag while the other streams are stuck.
    rescue: SideStream,
    last_start: Mutex<Instant>,
    /// The address of the device's halt flag, which stays valid until [`Peers::close`].
    halt_flag: u64,
    has_halted: AtomicBool,
    /// For the host's words, on the host and on the device.
    staging: Mutex<Pinned>,
    scratch: u64,
    /// Disconnects when NCCL has let go of the communicator.
    ending: Mutex<Option<mpsc::Receiver<()>>>,
    context: Arc<Context>,
}

/// Rank 0's new id, on every rank.
fn share_id(nccl: &Nccl, lines: &Lines) -> Result<UniqueId> {
    if lines.rank > 0 {
        let bytes = lines.receive(0)?.try_into();
        return Ok(UniqueId(
            bytes.map_err(|_| lines.fail("rank 0 sent no NCCL id"))?,
        ));
    }
    let mut id = UniqueId([0; 128]);
    // SAFETY: the pointer is to a local.
    match unsafe { (nccl.ncclGetUniqueId)(&mut id) } {
        SUCCESS => (1..lines.size)
            .try_for_each(|rank| lines.send(rank, &id.0))
            .map(|()| id),
        status => Err(lines.fail(&format!("NCCL did not start: {}", nccl.describe(status)))),
    }
}

fn watch(communicator: &Weak<Communicator>) {
    while let Some(watched) = communicator.upgrade() {
        let Ok(_entered) = watched.context.enter() else {
            return;
        };
        if let Ok(false) = watched.stream.is_done() {
            let start = *watched.last_start.lock();
            if watched.inspect(start).is_err() {
                return watched.abort();
            }
        }
        drop((_entered, watched));
        thread::sleep(WATCH_EVERY);
    }
}

/// Looks for the NCCL that would be used.
pub(super) fn find() -> Result<()> {
    Nccl::find().map(drop)
}

impl Communicator {
    pub fn new(context: &Arc<Context>, halt_flag: u64, lines: &Arc<Lines>) -> Result<Arc<Self>> {
        let nccl = Nccl::find()?;
        let _entered = context.enter()?;
        let id = share_id(&nccl, lines)?;
        let (stream, rescue) = (SideStream::new(context)?, SideStream::new(context)?);
        let (bytes, mut scratch) = (SCRATCH_WORDS * size_of::<u64>(), 0);
        let staging = Mutex::new(Pinned::new(context, bytes)?);
        // SAFETY: the pointer is to a local.
        unsafe { driver!(context.api, cuMemAlloc_v2(&mut scratch, bytes)) }?;
        let (mut handle, mut config) = (Handle(ptr::null_mut()), Config::NON_BLOCKING);
        let (rank, size) = (lines.rank as i32, lines.size as i32);
        // SAFETY: the pointers are to locals, and NCCL writes the handle before it returns.
        let status =
            unsafe { (nccl.ncclCommInitRankConfig)(&mut handle, size, id, rank, &mut config) };
        let communicator = Arc::new(Communicator {
            nccl,
            lines: lines.clone(),
            handle: Mutex::new(Some(handle).filter(|handle| !handle.0.is_null())),
            stream,
            rescue,
            last_start: Mutex::new(Instant::now()),
            halt_flag,
            has_halted: AtomicBool::new(false),
            staging,
            scratch,
            ending: Mutex::default(),
            context: context.clone(),
        });
        let watched = Arc::downgrade(&communicator);
        let watchdog = thread::Builder::new().name("stepscope-watchdog".into());
        communicator.attempt(|| {
            communicator.complete(status)?;
            Ok(watchdog.spawn(move || watch(&watched)).map(drop)?)
        })?;
        Ok(communicator)
    }

    fn check(&self, status: Status) -> Result<()> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(());
        }
        // A peer's death is the usual cause, and the news of it is clearer than NCCL's.
        thread::sleep(2 * WATCH_EVERY);
        let (rank, why) = (self.lines.rank, self.nccl.describe(status));
        Err(self
            .lines
            .fail(&format!("NCCL failed on rank {rank}: {why}")))
    }

    fn with_handle<T>(&self, call: impl FnOnce(Handle) -> T) -> Result<T> {
        let outcome = self.handle.lock().map(call);
        outcome.ok_or_else(|| self.lines.fail("the communicator is closed"))
    }

    /// Whether NCCL has done the host's part of the last call, unless a wait since `start` is vain.
    fn inspect(&self, start: Instant) -> Result<bool> {
        let mut state = SUCCESS;
        // SAFETY: the communicator is live and locked, and the pointer is to a local.
        let ask = |handle| unsafe { (self.nccl.ncclCommGetAsyncError)(handle, &mut state) };
        self.check(self.with_handle(ask)?)?;
        self.check(state)?;
        self.lines.check(start).map(|()| state == SUCCESS)
    }

    fn wait(&self, is_over: impl Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        loop {
            // In this order, because an abort also ends the stream's work.
            if is_over()? & self.inspect(start)? {
                return Ok(());
            } else if start.elapsed() < SPIN_FOR {
                thread::yield_now();
            } else {
                thread::sleep(Duration::from_micros(200));
            }
        }
    }

    /// Waits for the host's part of a call that gave `status`.
    fn complete(&self, status: Status) -> Result<()> {
        self.check(status)?;
        self.wait(|| Ok(true))
    }

    /// Puts the collectives that `calls` makes in the side stream, as one group.
    fn issue(&self, calls: impl FnOnce(Handle) -> Status) -> Result<()> {
        *self.last_start.lock() = Instant::now();
        let statuses = self.with_handle(|handle| {
            // SAFETY: the two calls are paired.
            unsafe {
                [
                    (self.nccl.ncclGroupStart)(),
                    calls(handle),
                    (self.nccl.ncclGroupEnd)(),
                ]
            }
        })?;
        self.check(statuses[0]).and(self.check(statuses[1]))?;
        self.complete(statuses[2])
    }

    /// Runs `work` in the context. If it fails, the job ends and the device is freed.
    fn attempt(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let _entered = self.context.enter()?;
        work().inspect_err(|error| {
            self.lines
                .fail(&format!("rank {} failed: {error}", self.lines.rank));
            self.abort();
            self.take_failure();
        })
    }

    /// Ends the collectives in flight. Their results are arbitrary, so first this raises the flag
    /// that cancels the updates behind them.
    fn abort(&self) {
        let mut handle = self.handle.lock();
        let Some(live) = handle.take() else { return };
        self.has_halted.store(true, Ordering::SeqCst);
        if self.set_halt(1).is_ok() {
            let start = Instant::now();
            while matches!(self.rescue.is_done(), Ok(false)) && start.elapsed() < SPIN_FOR {
                thread::yield_now();
            }
        }
        self.end(live, self.nccl.ncclCommAbort);
    }

    fn set_halt(&self, value: u8) -> Result<()> {
        let (api, stream) = (self.context.api, self.rescue.handle);
        // SAFETY: the flag is a live u32, which kernels only compare with zero.
        unsafe { driver!(api, cuMemsetD8Async(self.halt_flag, value, 4, stream)) }?;
        self.rescue.mark()
    }

    /// Destroys or aborts on another thread, since either may block.
    fn end(&self, handle: Handle, how: unsafe extern "C" fn(Handle) -> Status) {
        let (context, (running, ending)) = (self.context.clone(), mpsc::channel::<()>());
        *self.ending.lock() = Some(ending);
        thread::spawn(move || {
            let (_running, context) = (running, context);
            let _entered = context.enter();
            // SAFETY: the communicator is live, and this was its last handle.
            unsafe { how(handle) };
        });
    }
}

impl Peers for Communicator {
    fn place(&self) -> (usize, usize) {
        (self.lines.rank, self.lines.size)
    }

    unsafe fn start(&self, transfers: &[Transfer]) -> Result<()> {
        self.attempt(|| {
            self.stream.follow_main()?;
            self.issue(|handle| {
                // SAFETY: by the caller's terms.
                let enqueue = |one| unsafe { self.nccl.enqueue(one, handle, self.stream.handle) };
                let mut statuses = transfers.iter().map(enqueue);
                let failure = statuses.find(|status| ![SUCCESS, IN_PROGRESS].contains(status));
                failure.unwrap_or(SUCCESS)
            })?;
            self.stream.mark()
        })
    }

    fn finish(&self) -> Result<()> {
        self.attempt(|| self.stream.hold_main())
    }

    fn sum(&self, words: &mut [u64]) -> Result<()> {
        let staging = self.staging.lock();
        let (api, stream) = (self.context.api, self.stream.handle);
        let (host, scratch) = (staging.host.cast::<u64>(), self.scratch);
        let sum = |words: &mut [u64]| {
            let (count, bytes, add) = (words.len(), size_of_val(words), self.nccl.ncclAllReduce);
            // SAFETY: both blocks hold this many words, and the last wait ended their earlier use.
            unsafe {
                host.copy_from(words.as_ptr(), count);
                driver!(
                    api,
                    cuMemcpyHtoDAsync_v2(scratch, host.cast(), bytes, stream)
                )?;
                self.issue(|on| add(scratch, scratch, count, api::U64, api::SUM, on, stream))?;
                driver!(
                    api,
                    cuMemcpyDtoHAsync_v2(host.cast(), scratch, bytes, stream)
                )?;
                self.stream.mark()?;
                self.wait(|| self.stream.is_done())?;
                host.copy_to(words.as_mut_ptr(), count);
            }
            Ok(())
        };
        self.attempt(|| words.chunks_mut(SCRATCH_WORDS).try_for_each(sum))
    }

    fn take_failure(&self) -> Option<Error> {
        if !self.has_halted.swap(false, Ordering::SeqCst) {
            return None;
        }
        // The abort holds the lock until it has raised the flag.
        drop(self.handle.lock());
        self.context.when_idle(|| {
            let _ = self.stream.synchronize();
            let _ = self.set_halt(0).and_then(|()| self.rescue.synchronize());
        });
        self.lines.failure()
    }

    fn close(&self) {
        let how = match self.lines.failure() {
            Some(_) => self.nccl.ncclCommAbort,
            None => self.nccl.ncclCommDestroy,
        };
        if let Some(live) = self.handle.lock().take() {
            self.end(live, how);
        }
        if let Some(ending) = self.ending.lock().take() {
            let _ = ending.recv_timeout(CLOSE_LIMIT);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close();
        let _entered = self.context.enter();
        // SAFETY: each use of the block was waited for, or aborted and drained.
        unsafe { (self.context.api.cuMemFree_v2)(self.scratch) };
    }
}
