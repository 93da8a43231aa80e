//! A GPU's habits on the CPU's kernels. Work waits in a queue for as long as the interface lets it,
//! and a capture freezes each call with its addresses, as a CUDA graph does.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{Backend, Call, Capture, Gpu, Peers, Report, Start, cpu::Cpu};
use crate::{
    cluster::Lines,
    error::Result,
    memory::{Driver, HostDriver},
};

/// How many lists of calls all fake devices have launched, and how many they have replayed.
pub(crate) static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
pub(crate) static REPLAYS: AtomicUsize = AtomicUsize::new(0);

enum Command {
    Run(Vec<Call>),
    Upload(u64, Vec<u8>),
    Copy { to: u64, from: u64, bytes: usize },
    StartReport(usize, Start),
    EndStep,
}

struct Stream {
    cpu: Cpu,
    queued: VecDeque<Command>,
}

impl Stream {
    fn run_next(&mut self) {
        // SAFETY: each command was queued on the terms of the method that runs it, and memory is
        // unmapped only after the queue has drained.
        let outcome = unsafe {
            match self.queued.pop_front() {
                Some(Command::Run(calls)) => self.cpu.launch(&calls, None),
                Some(Command::Upload(address, bytes)) => self.cpu.upload(address, &bytes),
                Some(Command::Copy { to, from, bytes }) => self.cpu.copy(to, from, bytes),
                Some(Command::StartReport(number, start)) => self.cpu.start_report(number, start),
                Some(Command::EndStep) | None => Ok(()),
            }
        };
        outcome.unwrap();
    }

    fn drain(&mut self) {
        while !self.queued.is_empty() {
            self.run_next();
        }
    }

    fn steps(&self) -> usize {
        let ends = self.queued.iter().filter(|c| matches!(c, Command::EndStep));
        ends.count()
    }
}

struct Queue(Arc<Mutex<Stream>>);

struct Memory(HostDriver, Arc<Mutex<Stream>>);

pub(crate) fn open() -> Gpu {
    let stream = Arc::new(Mutex::new(Stream {
        cpu: Cpu::with_threads(super::cpu::default_threads()),
        queued: VecDeque::new(),
    }));
    let memory = || Box::new(Memory(HostDriver::new(), stream.clone()));
    Gpu {
        memory: memory(),
        far: Some(memory()),
        backend: Box::new(Queue(stream)),
    }
}

impl Queue {
    fn push(&self, command: Command) -> Result<()> {
        self.0.lock().queued.push_back(command);
        Ok(())
    }
}

impl Backend for Queue {
    fn workspace(&self, call: &Call) -> usize {
        self.0.lock().cpu.workspace(call)
    }

    unsafe fn launch(&mut self, calls: &[Call], _: Option<&mut Vec<Duration>>) -> Result<()> {
        LAUNCHES.fetch_add(1, Ordering::Relaxed);
        self.push(Command::Run(calls.to_vec()))
    }

    fn has_fp8(&self) -> bool {
        true
    }

    fn replays(&self) -> bool {
        true
    }

    unsafe fn capture(&mut self, calls: &[Call]) -> Result<Option<Capture>> {
        Ok(Some(Box::new(calls.to_vec())))
    }

    unsafe fn replay(&mut self, capture: &Capture) -> Result<()> {
        REPLAYS.fetch_add(1, Ordering::Relaxed);
        let calls: &Vec<Call> = capture.downcast_ref().expect("the capture is ours");
        self.push(Command::Run(calls.clone()))
    }

    unsafe fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.push(Command::Upload(address, bytes.to_vec()))
    }

    unsafe fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let mut stream = self.0.lock();
        stream.drain();
        // SAFETY: passed on from the caller.
        unsafe { stream.cpu.download(address, bytes) }
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.push(Command::Copy { to, from, bytes })
    }

    fn connect(&mut self, _: &Arc<Lines>) -> Result<Arc<dyn Peers>> {
        unreachable!("no test makes a rank of a fake device")
    }

    fn end_step(&mut self) -> Result<()> {
        let mut stream = self.0.lock();
        stream.queued.push_back(Command::EndStep);
        while stream.steps() > 2 {
            stream.run_next();
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.0.lock().drain();
        Ok(())
    }

    fn queues(&self) -> bool {
        true
    }

    fn start_report(&mut self, number: usize, start: Start) -> Result<()> {
        self.push(Command::StartReport(number, start))
    }

    fn report(&self, number: usize) -> Report {
        self.0.lock().cpu.report(number)
    }
}

impl Driver for Memory {
    fn page(&self) -> usize {
        self.0.page()
    }

    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        self.0.reserve(bytes)
    }

    unsafe fn map(&mut self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.0.map(address, bytes) }
    }

    unsafe fn unmap(&mut self, address: u64, bytes: usize) {
        self.1.lock().drain();
        // SAFETY: passed on from the caller, and no work is left that could touch the range.
        unsafe { self.0.unmap(address, bytes) }
    }

    unsafe fn release(&mut self, address: u64, bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.0.release(address, bytes) }
    }
}
