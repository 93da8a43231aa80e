//! The little memory through which kernels talk to each other and to the host.

use std::{mem::offset_of, sync::Arc};

use super::{api::driver, branches::LANES, context::Context, pinned::Pinned};
use crate::{
    backend::{Cancelled, REPORTS, Report},
    error::Result,
    kernel::Requirement,
};

/// How many groups of blocks in one launch can each elect their last to finish.
pub(super) const TICKETS: usize = 4096;

/// `Signals` of `prelude.cuh`.
#[repr(C)]
struct OnDevice {
    report: u64,
    cancelled: u32,
    halted: u32,
}

/// `Report` of `prelude.cuh`.
#[repr(C)]
struct OnHost {
    index: i64,
    bound: u64,
    tag: u32,
    on_other_rank: u32,
    cancelled: u32,
    unmet: u32,
}

/// Device memory that starts as zeros.
pub(super) struct Zeroed {
    context: Arc<Context>,
    pub address: u64,
}

impl Zeroed {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Zeroed> {
        let Context { api, stream, .. } = **context;
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { driver!(api, cuMemAlloc_v2(&mut address, bytes)) }?;
        let context = context.clone();
        let zeroed = Zeroed { context, address };
        // SAFETY: the block is new and large enough.
        unsafe { driver!(api, cuMemsetD8Async(address, 0, bytes, stream)) }?;
        Ok(zeroed)
    }

    /// Kernels that run side by side cannot share these, so each lane has its own.
    pub fn tickets(context: &Arc<Context>) -> Result<Zeroed> {
        Zeroed::new(context, LANES * TICKETS * size_of::<u32>())
    }

    pub fn tickets_of(&self, lane: usize) -> u64 {
        self.address + (lane * TICKETS * size_of::<u32>()) as u64
    }
}

impl Drop for Zeroed {
    fn drop(&mut self) {
        // SAFETY: no kernel is left to use the block.
        let free = || _ = unsafe { (self.context.api.cuMemFree_v2)(self.address) };
        self.context.when_idle(free);
    }
}

pub(super) struct Signals {
    on_device: Zeroed,
    reports: Pinned,
    /// Where kernels find the reports.
    first_report: u64,
}

impl Signals {
    /// Starts with report 0 in use.
    pub fn new(context: &Arc<Context>) -> Result<Signals> {
        let Context { api, stream, .. } = **context;
        let reports = Pinned::new(context, REPORTS * size_of::<OnHost>())?;
        let signals = Signals {
            on_device: Zeroed::new(context, size_of::<OnDevice>())?,
            first_report: reports.device_address()?,
            reports,
        };
        let _entered = context.enter()?;
        // SAFETY: both blocks are new and large enough, and the copy ends before its source does.
        unsafe {
            signals
                .reports
                .host
                .cast::<OnHost>()
                .write_bytes(0, REPORTS);
            let source = (&raw const signals.first_report).cast();
            driver!(
                api,
                cuMemcpyHtoDAsync_v2(signals.address(), source, size_of::<u64>(), stream)
            )?;
        }
        context.synchronize()?;
        Ok(signals)
    }

    pub fn address(&self) -> u64 {
        self.on_device.address
    }

    /// The address of the u32 that cancels every change unless it is zero.
    pub fn halt_flag(&self) -> u64 {
        self.address() + offset_of!(OnDevice, halted) as u64
    }

    pub fn report_address(&self, number: usize) -> u64 {
        assert!(number < REPORTS);
        self.first_report + (number * size_of::<OnHost>()) as u64
    }

    pub fn report(&self, number: usize) -> Report {
        assert!(number < REPORTS);
        // SAFETY: the report is live, and any bits are valid in it.
        let report = unsafe {
            self.reports
                .host
                .cast::<OnHost>()
                .add(number)
                .read_volatile()
        };
        match Cancelled::ALL[report.cancelled as usize] {
            // The other fields may be an earlier program's.
            Cancelled::No => Report::default(),
            cancelled => Report {
                cancelled,
                on_other_rank: report.on_other_rank != 0,
                tag: report.tag,
                index: report.index,
                bound: report.bound,
                unmet: (Requirement::ALL.into_iter()).find(|unmet| *unmet as u32 == report.unmet),
            },
        }
    }
}
