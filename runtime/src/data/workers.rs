//! Threads that make batches ahead of their use.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use super::maker::{Made, Maker};

/// The threads take batches in turn, so the order never depends on their speed.
pub(super) struct Workers<B> {
    queues: Vec<mpsc::Receiver<Made<B>>>,
    threads: Vec<JoinHandle<()>>,
}

impl<B: Send + 'static> Workers<B> {
    /// Each thread keeps at most `ahead` batches, which is at least one.
    pub fn start(maker: &Arc<Maker<B>>, threads: usize, ahead: usize) -> io::Result<Self> {
        let mut workers = Workers {
            queues: Vec::new(),
            threads: Vec::new(),
        };
        let len = maker.batches.len();
        for first in (0..len).take(threads) {
            // One more waits in the blocked `send`.
            let (sender, queue) = mpsc::sync_channel(ahead.min(len) - 1);
            let maker = maker.clone();
            let work = move || {
                let mut own = (first..len).step_by(threads);
                let _stopped = own.try_for_each(|batch| sender.send(maker.make(batch)));
            };
            workers.threads.push(
                thread::Builder::new()
                    .name("stepscope-loader".into())
                    .spawn(work)?,
            );
            workers.queues.push(queue);
        }
        Ok(workers)
    }

    /// Waits for the batch after the last one taken. A panic in making it is raised again here.
    pub fn take(&mut self, batch: usize) -> Made<B> {
        let turn = batch % self.queues.len();
        self.queues[turn].recv().unwrap_or_else(|_| {
            let panic = self
                .threads
                .remove(turn)
                .join()
                .expect_err("only a panic ends a worker early");
            std::panic::resume_unwind(panic)
        })
    }
}

impl<B> Drop for Workers<B> {
    fn drop(&mut self) {
        self.queues.clear();
        for thread in self.threads.drain(..) {
            // Nobody asked for the batch that a thread may have panicked on.
            let _ = thread.join();
        }
    }
}
