//! Copies from the host that do not wait for the GPU.

use std::sync::Arc;

use super::{api::driver, context::Context, event::Event, pinned::Pinned};
use crate::error::Result;

const SEGMENT: usize = 4 << 20;
const MAX_SEGMENTS: usize = 16;

/// A ring of pinned memory, which grows to its bound only if the GPU lags that far behind. An
/// upload waits only when the whole ring is still queued.
pub(super) struct Uploads {
    context: Arc<Context>,
    /// Each segment, with an event that follows its last copy.
    segments: Vec<(Pinned, Event)>,
    current: usize,
    used: usize,
}

impl Uploads {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        // With one segment, the ring would have to grow the first time that it wraps.
        let mut segments = Vec::with_capacity(MAX_SEGMENTS);
        segments.extend([segment(&context)?, segment(&context)?]);
        Ok(Uploads {
            segments,
            context,
            current: 0,
            used: 0,
        })
    }

    /// # Safety
    /// The context is current, and the terms of [`crate::backend::Backend::upload`] hold.
    pub unsafe fn send(&mut self, mut address: u64, bytes: &[u8]) -> Result<()> {
        let Context { api, stream, .. } = *self.context;
        for part in bytes.chunks(SEGMENT) {
            if self.used + part.len() > SEGMENT {
                self.advance()?;
            }
            // SAFETY: this stretch lies in the segment, and no queued copy reads it.
            unsafe {
                let staged = self.segments[self.current].0.host.add(self.used);
                staged.copy_from_nonoverlapping(part.as_ptr(), part.len());
                driver!(
                    api,
                    cuMemcpyHtoDAsync_v2(address, staged.cast(), part.len(), stream)
                )?;
            }
            self.used += part.len().next_multiple_of(256);
            address += part.len() as u64;
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        self.segments[self.current].1.record()?;
        let mut next = (self.current + 1) % self.segments.len();
        if self.segments.len() < MAX_SEGMENTS
            && !self.segments[next].1.has_passed()
            && let Ok(fresh) = segment(&self.context)
        {
            next = self.current + 1;
            self.segments.insert(next, fresh);
        }
        self.segments[next].1.wait()?;
        (self.current, self.used) = (next, 0);
        Ok(())
    }
}

fn segment(context: &Arc<Context>) -> Result<(Pinned, Event)> {
    Ok((Pinned::new(context, SEGMENT)?, Event::new(context, false)?))
}
