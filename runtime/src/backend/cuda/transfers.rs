//! Running transfers beside the kernels of a program that is not captured.
//!
//! Each direction has a stream. A transfer starts after the work before it, and a later call waits for
//! it only if the two touch the same memory.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{CUevent, CUstream, CUstream_flags};

use super::{api::driver, branches::Touch, commands::Commands, context::Context, event::Event};
use crate::{backend::Call, error::Result, kernel::Kernel};

/// For a transfer: zero if it leaves the card, and one if it comes to it.
pub(super) fn direction(context: &Context, call: &Call) -> Option<usize> {
    (call.kernel == Kernel::Transfer).then(|| context.is_far(call.inputs[0].address).into())
}

/// The transfers of one list of calls that no later call has waited for, by direction and in order.
#[derive(Default)]
struct Unawaited([Vec<(usize, Vec<Touch>)>; 2]);

impl Unawaited {
    /// The numbers of the transfers that a call must wait for, which are then no longer listed.
    fn awaited_by(&mut self, touches: &[Touch], own: Option<usize>) -> Vec<usize> {
        let meets = |(_, theirs): &(usize, Vec<Touch>)| {
            (theirs.iter()).any(|theirs| touches.iter().any(|own| own.conflicts_with(theirs)))
        };
        let others =
            (self.0.iter_mut().enumerate()).filter(|(direction, _)| Some(*direction) != own);
        let last = |(_, listed): (_, &mut Vec<_>)| {
            let last = listed.iter().rposition(meets)?;
            listed.drain(..=last).next_back().map(|(number, _)| number)
        };
        others.filter_map(last).collect()
    }
}

pub(super) struct Transfers {
    context: Arc<Context>,
    streams: [usize; 2],
    start: Event,
    /// By a transfer's number in its list.
    ends: Vec<Event>,
    started: usize,
    unawaited: Unawaited,
}

impl Transfers {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let mut transfers = Transfers {
            context: context.clone(),
            streams: [0; 2],
            start: Event::new(context, false)?,
            ends: Vec::new(),
            started: 0,
            unawaited: Unawaited::default(),
        };
        for stream in &mut transfers.streams {
            let (mut handle, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING);
            // SAFETY: the context is current, and the pointer is to a local.
            unsafe { driver!(context.api, cuStreamCreate(&mut handle, flags as u32)) }?;
            *stream = handle as usize;
        }
        Ok(transfers)
    }

    pub fn begin_list(&mut self) {
        (self.started, self.unawaited) = Default::default();
    }

    fn wait(&self, plan: &mut Commands, number: usize) {
        let end = self.ends[number].handle as usize;
        // SAFETY: the event lasts as long as the queue, which issues this plan at once.
        plan.enqueue(move |own| unsafe {
            driver!(own.api, cuStreamWaitEvent(own.stream, end as CUevent, 0))
        });
    }

    /// Plans the waits that come before a call, and the call itself if it is a transfer.
    pub fn plan(&mut self, plan: &mut Commands, call: &Call, touches: Vec<Touch>) -> Result<()> {
        let direction = direction(&self.context, call);
        for number in self.unawaited.awaited_by(&touches, direction) {
            self.wait(plan, number);
        }
        let Some(direction) = direction else {
            return Ok(());
        };
        if self.started == self.ends.len() {
            self.ends.push(Event::new(&self.context, false)?);
        }
        let [start, end] = [&self.start, &self.ends[self.started]].map(|own| own.handle as usize);
        let (side, from, to) = (self.streams[direction], call.inputs[0], call.outputs[0]);
        plan.enqueue(move |context| {
            let (api, side, start) = (context.api, side as CUstream, start as CUevent);
            // SAFETY: the handles last as long as the queue, and whatever touches these addresses
            // next waits for `end`.
            unsafe {
                driver!(api, cuEventRecord(start, context.stream))?;
                driver!(api, cuStreamWaitEvent(side, start, 0))?;
                context.copy(to.address, from.address, from.bytes(), side)?;
                driver!(api, cuEventRecord(end as CUevent, side))
            }
        });
        self.unawaited.0[direction].push((self.started, touches));
        self.started += 1;
        Ok(())
    }

    /// Has whatever comes after the list wait for all of it.
    pub fn end_list(&self, plan: &mut Commands) {
        let lasts = self.unawaited.0.iter().filter_map(|listed| listed.last());
        lasts.for_each(|(number, _)| self.wait(plan, *number));
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        self.context.when_idle(|| {
            for stream in self.streams.into_iter().filter(|stream| *stream != 0) {
                // SAFETY: nothing else holds the stream.
                unsafe { (self.context.api.cuStreamDestroy_v2)(stream as CUstream) };
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_waits_for_the_last_transfer_that_it_conflicts_with() {
        let touch = |cell: u64, writes| Touch {
            bytes: cell..cell + 1,
            writes,
        };
        let transfer = |number, from, to| (number, vec![touch(from, false), touch(to, true)]);
        let stores = vec![
            transfer(0, 1, 101),
            transfer(1, 2, 102),
            transfer(3, 3, 103),
        ];
        let mut listed = Unawaited([stores, vec![transfer(2, 104, 4)]]);
        assert_eq!(
            listed.awaited_by(&[touch(2, false), touch(9, true)], None),
            [0; 0]
        );
        assert_eq!(
            listed.awaited_by(&[touch(2, true), touch(4, false)], None),
            [1, 2]
        );
        assert_eq!(listed.awaited_by(&[touch(1, true)], None), [0; 0]);
        assert_eq!(listed.awaited_by(&[touch(103, true)], Some(0)), [0; 0]);
        assert_eq!(listed.awaited_by(&[touch(103, false)], Some(1)), [3]);
    }
}
