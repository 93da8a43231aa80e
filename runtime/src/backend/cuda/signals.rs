//! The little memory through which kernels talk to each other and to the host.

use std::{mem::offset_of, sync::Arc};

use super::{
    api::driver,
    context::{Context, Pinned},
};
use crate::{backend::Fault, error::Result};

/// How many groups of blocks in one launch can each elect their last to finish.
pub(super) const TICKETS: usize = 4096;

/// `Signals` of `prelude.cuh`.
#[repr(C)]
struct OnDevice {
    report: u64,
    faulted: u32,
    tickets: [u32; TICKETS],
}

/// `FaultReport` of `prelude.cuh`.
#[derive(Default)]
#[repr(C)]
struct Report {
    index: i64,
    bound: u64,
    tag: u32,
    raised: u32,
}

pub(super) struct Signals {
    context: Arc<Context>,
    pub address: u64,
    report: Pinned,
}

impl Signals {
    pub fn new(context: &Arc<Context>) -> Result<Signals> {
        let Context { api, stream, .. } = **context;
        let report = Pinned::new(context, size_of::<Report>())?;
        let (report_address, mut address) = (report.device_address()?, 0);
        let _entered = context.enter()?;
        // SAFETY: the pointer is to a local.
        unsafe { driver!(api, cuMemAlloc_v2(&mut address, size_of::<OnDevice>())) }?;
        let context = context.clone();
        let signals = Signals {
            context,
            address,
            report,
        };
        // SAFETY: both blocks are new and large enough, and the copy ends before its source does.
        unsafe {
            signals.report().write(Report::default());
            driver!(
                api,
                cuMemsetD8Async(address, 0, size_of::<OnDevice>(), stream)
            )?;
            let source = (&raw const report_address).cast();
            driver!(
                api,
                cuMemcpyHtoDAsync_v2(address, source, size_of::<u64>(), stream)
            )?;
        }
        signals.context.synchronize()?;
        Ok(signals)
    }

    fn report(&self) -> *mut Report {
        self.report.host.cast()
    }

    /// The address of the u32 that cancels updates unless it is zero.
    pub fn fault_flag(&self) -> u64 {
        self.address + offset_of!(OnDevice, faulted) as u64
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        // SAFETY: the report is live, and the GPU writes this word whole.
        if unsafe { (&raw const (*self.report()).raised).read_volatile() } == 0 {
            return None;
        }
        let Context { api, stream, .. } = *self.context;
        let flag = self.fault_flag();
        // SAFETY: the flag lies in our block.
        let lower = || _ = unsafe { (api.cuMemsetD8Async)(flag, 0, size_of::<u32>(), stream) };
        self.context.when_idle(lower);
        // SAFETY: no kernel is left to write the report.
        let Report {
            index, bound, tag, ..
        } = unsafe {
            let report = self.report().read_volatile();
            self.report().write_volatile(Report::default());
            report
        };
        Some(Fault { index, bound, tag })
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // SAFETY: no kernel is left to use the block.
        let free = || _ = unsafe { (self.context.api.cuMemFree_v2)(self.address) };
        self.context.when_idle(free);
    }
}
