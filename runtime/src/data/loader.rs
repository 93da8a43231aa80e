//! The loader, and its iterator over one epoch.

use std::{
    fmt,
    panic::Location,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use super::{
    deal::Dealer,
    maker::{Make, Maker},
    order::Order,
    replay::Watch,
    workers::Workers,
};
use crate::{
    device::DryRun,
    error::{Site, warn},
    explain::{Cause, notice},
};

/// Batches of records, made on another thread while the last one trains.
///
/// The loader deals in record numbers, and your function turns a batch of them into tensors, a
/// `Result` or anything else. So the records may stay on disk. It holds one number for each record
/// and a fixed count of batches, and its order depends only on its own seed and the epoch.
///
/// ```
/// use stepscope::data::{Loader, pad};
///
/// let sentences = vec![vec![4_i64, 7, 9], vec![5], vec![8, 8], vec![3, 6, 2, 2], vec![1]];
/// let lengths: Vec<usize> = sentences.iter().map(Vec::len).collect();
/// let loader = Loader::new(sentences.len(), 2, move |rows| pad(rows.iter().map(|row| &sentences[*row]), 0))
///     .shuffle(7)
///     .bucket_by(|row| lengths[row]);
/// for _epoch in 0..2 {
///     let rows: usize = loader.iter().map(|tokens| tokens.shape()[0]).sum();
///     assert_eq!(rows, 5);
/// }
/// assert_eq!(loader.position(), 6);
/// ```
///
/// What your function draws, as with `Tensor::randn`, depends only on the
/// [device's seed](crate::Device::seed), the loader's settings, the epoch and the batch's place in it.
/// So it is the same with any number of workers and in a resumed run, and it leaves the draws of other
/// code alone. That holds for the thread that calls your function: for more threads, use
/// [`workers`](Loader::workers). A new loader starts at the first epoch, so keep one for the whole run.
pub struct Loader<B> {
    dealer: Dealer,
    make: Make<B>,
    threads: usize,
    ahead: usize,
    position: AtomicUsize,
    /// Whether the next `iter` finishes the epoch that `seek` has entered.
    resuming: AtomicBool,
    /// Of epochs that leave out every record.
    warning: Once,
    site: Site,
}

impl<B: Send + 'static> Loader<B> {
    /// Records `0..records` in order, `batch_size` at a time.
    ///
    /// # Panics
    /// If `batch_size` is zero.
    #[track_caller]
    pub fn new(
        records: usize,
        batch_size: usize,
        make: impl Fn(&[usize]) -> B + Send + Sync + 'static,
    ) -> Self {
        assert!(batch_size > 0, "a batch needs at least one record");
        Loader {
            dealer: Dealer {
                order: Order {
                    records,
                    batch_size,
                    seed: None,
                    lengths: None,
                    drop_last: false,
                },
                shard: None,
            },
            make: Arc::new(make),
            threads: 1,
            ahead: 2,
            position: AtomicUsize::new(0),
            resuming: AtomicBool::new(false),
            warning: Once::new(),
            site: Location::caller(),
        }
    }

    /// Takes the records in a new order each epoch.
    #[must_use]
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.dealer.order.seed = Some(seed);
        self
    }

    /// Puts records of like length together, so that little is padded. `length` is called once for
    /// each record.
    #[must_use]
    pub fn bucket_by(mut self, length: impl FnMut(usize) -> usize) -> Self {
        let order = &mut self.dealer.order;
        order.lengths = Some((0..order.records).map(length).collect());
        self
    }

    /// Leaves out the records that would make a short batch.
    #[must_use]
    pub fn drop_last(mut self) -> Self {
        self.dealer.order.drop_last = true;
        self
    }

    /// Gives only one rank's share of the batches. The shards hold each record once, and have equally
    /// many batches: the records of a last, partial round are split evenly, together with the round
    /// before if they are very few. With [`drop_last`](Loader::drop_last) that round is left out.
    ///
    /// No batch is empty, so with batches of one record, or fewer records than ranks, the last ranks
    /// may have a batch less in [`iter`](Loader::iter).
    ///
    /// # Panics
    /// Unless `rank` is below `ranks`.
    #[must_use]
    #[track_caller]
    pub fn shard(mut self, rank: usize, ranks: usize) -> Self {
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        self.dealer.shard = Some((rank, ranks));
        self
    }

    /// How many batches each thread may make ahead: 2 unless set. With 0 there are no threads.
    #[must_use]
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.ahead = batches;
        self
    }

    /// How many threads make batches: 1 unless set. With 0, each is made when it is asked for.
    #[must_use]
    pub fn workers(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// The number of batches in an epoch.
    pub fn len(&self) -> usize {
        self.dealer.len()
    }

    /// Whether an epoch has no batch.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of the next batch, counting through all epochs. Save it with a checkpoint.
    ///
    /// A [`shard`](Loader::shard) gives 10^15 plus the records that all ranks have passed, so that
    /// any number of ranks can go on from there.
    pub fn position(&self) -> usize {
        self.position.load(Ordering::Relaxed)
    }

    /// Goes on from a saved [`position`](Loader::position), without making the batches before it.
    /// A number below 10^15 counts this loader's own batches. One of several shards cannot tell that
    /// from the position of a loader without shards, and gives a finding if it lies within an epoch.
    pub fn seek(&mut self, position: usize) {
        *self.position.get_mut() = position;
        *self.resuming.get_mut() = true;
    }

    /// A new epoch or, after [`seek`](Loader::seek), the rest of the one that was interrupted.
    pub fn iter(&self) -> Epoch<'_, B> {
        if self.dealer.rounds() == 0 && self.dealer.order.records > 0 {
            (self.warning)
                .call_once(|| warn(format_args!("an epoch has no batch: {}", self.why_empty())));
        }
        if self.resuming.load(Ordering::Relaxed) {
            self.epoch_from(self.position(), false)
        } else {
            self.epoch_from(self.dealer.next_epoch(self.position()), false)
        }
    }

    /// Batches from the present position on, through one epoch after another, for loops that count
    /// steps. It never ends.
    ///
    /// # Panics
    /// If an epoch has no batch.
    #[track_caller]
    pub fn cycle(&self) -> impl Iterator<Item = B> {
        assert!(
            self.dealer.rounds() > 0,
            "`cycle` has no batch to give: {}",
            self.why_empty()
        );
        let mut position = self.position();
        let epochs = std::iter::repeat_with(move || {
            let epoch = self.epoch_from(position, true);
            position = epoch.maker.batches.end;
            epoch
        });
        epochs.flatten()
    }

    fn why_empty(&self) -> String {
        let Order {
            records,
            batch_size,
            ..
        } = self.dealer.order;
        let wanted = match self.dealer.shard {
            _ if records == 0 => return "the loader has no records".into(),
            Some((_, ranks @ 2..)) => format!("a batch of {batch_size} for each of {ranks} ranks"),
            _ => format!("a batch of {batch_size}"),
        };
        format!(
            "`drop_last` leaves out all {records} records, which do not fill {wanted}. Lower the batch size, or keep short batches"
        )
    }

    fn epoch_from(&self, position: usize, runs_on: bool) -> Epoch<'_, B> {
        if self.dealer.is_ambiguous(position) {
            self.notice_ambiguous(position);
        }
        let batches = self.dealer.deal(position, runs_on);
        let maker = Arc::new(Maker::new(self.make.clone(), &self.dealer, batches));
        let start = || {
            Workers::start(&maker, self.threads, self.ahead)
                .inspect_err(|reason| log::warn!("batches are not made ahead: {reason}"))
                .ok()
        };
        let workers = (self.threads > 0 && self.ahead > 0).then(start).flatten();
        Epoch {
            loader: self,
            next: 0,
            has_ended: false,
            watch: (position == 0).then(|| Watch::new(self.site, maker.identity)),
            maker,
            workers,
        }
    }

    fn notice_ambiguous(&self, position: usize) {
        let (site, alive) = (self.site, Arc::downgrade(&self.make));
        let sentence = format!(
            "The shard made at {site} takes the position {position} as a count of its own batches. If a loader \
             without `shard` saved it, records are skipped or repeated: go on from it on one rank with \
             `shard(0, 1)`, and save again after a batch. If a shard among as many ranks saved it, all is well."
        );
        notice(Cause::UnshardedPosition, Some(site), sentence, move || {
            alive.strong_count() > 0
        });
    }

    fn advance(&self, position: usize) {
        // A plan changes nothing.
        if DryRun::current().is_none() {
            self.position.store(position, Ordering::Relaxed);
            self.resuming.store(false, Ordering::Relaxed);
        }
    }
}

impl<'a, B: Send + 'static> IntoIterator for &'a Loader<B> {
    type Item = B;
    type IntoIter = Epoch<'a, B>;

    fn into_iter(self) -> Epoch<'a, B> {
        self.iter()
    }
}

impl<B> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Loader")
            .field("records", &self.dealer.order.records)
            .field("batch_size", &self.dealer.order.batch_size)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}

/// One epoch's batches, from [`Loader::iter`]. Dropping it stops its threads.
///
/// ```
/// let loader = stepscope::data::Loader::new(5, 2, |rows| rows.to_vec());
/// assert_eq!(loader.iter().collect::<Vec<_>>(), [vec![0, 1], vec![2, 3], vec![4]]);
/// ```
pub struct Epoch<'a, B> {
    loader: &'a Loader<B>,
    next: usize,
    /// Whether the loader's position has reached the epoch's end.
    has_ended: bool,
    watch: Option<Watch>,
    maker: Arc<Maker<B>>,
    workers: Option<Workers<B>>,
}

impl<B: Send + 'static> Iterator for Epoch<'_, B> {
    type Item = B;

    fn next(&mut self) -> Option<B> {
        self.watch.take_if(|watch| watch.conclude());
        let batches = &self.maker.batches;
        let Some(position) = batches.batches.get(self.next).map(|batch| batch.next) else {
            // The last round may have had nothing for this rank.
            if !std::mem::replace(&mut self.has_ended, true) {
                self.loader.advance(batches.end);
            }
            return None;
        };
        // Taken out, so that after a caught panic the rest is made on this thread.
        let mut workers = self.workers.take();
        let ahead = workers.as_mut().map(|workers| workers.take(self.next));
        let ahead = ahead.filter(|made| !made.is_stale());
        let made = ahead.unwrap_or_else(|| self.maker.make(self.next));
        self.workers = workers;
        if let Some(watch) = self.watch.as_mut().filter(|_| made.drew()) {
            watch.note_draw();
        }
        self.next += 1;
        self.has_ended = position == batches.end;
        self.loader.advance(position);
        Some(made.batch)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.maker.batches.len() - self.next;
        (left, Some(left))
    }
}

impl<B: Send + 'static> ExactSizeIterator for Epoch<'_, B> {}

impl<B> fmt::Debug for Epoch<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Epoch")
            .field("next", &self.next)
            .field("len", &self.maker.batches.len())
            .finish_non_exhaustive()
    }
}
