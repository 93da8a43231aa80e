//! Threads that make batches ahead of their use.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use super::order::Batches;

pub(super) type Make<B> = Arc<dyn Fn(&[usize]) -> B + Send + Sync>;

/// The threads take batches in turn, so the order never depends on their speed.
pub(super) struct Workers<B> {
    first: usize,
    queues: Vec<mpsc::Receiver<B>>,
    threads: Vec<JoinHandle<()>>,
}

impl<B: Send + 'static> Workers<B> {
    /// Starts on batch `first`. Each thread keeps at most `ahead` batches, which is at least one.
    pub fn start(
        make: &Make<B>,
        batches: &Arc<Batches>,
        first: usize,
        threads: usize,
        ahead: usize,
    ) -> io::Result<Self> {
        let mut workers = Workers {
            first,
            queues: Vec::new(),
            threads: Vec::new(),
        };
        for own_first in (first..batches.len()).take(threads) {
            // One more waits in the blocked `send`.
            let (sender, queue) = mpsc::sync_channel(ahead.min(batches.len()) - 1);
            let (make, batches) = (make.clone(), batches.clone());
            let work = move || {
                let mut own = (own_first..batches.len()).step_by(threads);
                let _stopped = own.try_for_each(|batch| sender.send(make(batches.get(batch))));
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
    pub fn take(&mut self, batch: usize) -> B {
        let turn = (batch - self.first) % self.queues.len();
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
