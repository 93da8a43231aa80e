//! Sharing one kernel's tasks among threads.
//!
//! The calling thread works too, and waits only for helpers that have joined in. It never enters
//! rayon's scheduler: a user's rayon thread that did so could pick up another of the user's jobs
//! while it holds the device's lock. Helpers come from a private pool and stay on watch for a
//! moment after each kernel, because waking one takes longer than many kernels do.
//! Teams that run side by side share their helpers, which join whichever has tasks on offer.

#[cfg(test)]
mod tests;

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    time::{Duration, Instant},
};

use bytemuck::Pod;

/// The least work worth a task of its own, in units of one cheap operation on one element.
pub(super) const GRAIN: usize = 1 << 15;

/// Each thread's fixed scratch memory, for tiles.
pub(super) const SCRATCH_BYTES: usize = 768 << 10;

const WATCH: Duration = Duration::from_micros(300);
const CACHE_LINE: usize = 64;

/// Part `part` of `0..len` cut into `parts` nearly equal ranges.
pub(super) fn share(len: usize, parts: usize, part: usize) -> Range<usize> {
    let edge = |part: usize| len / parts * part + part.min(len % parts);
    edge(part)..edge(part + 1)
}

/// What a task may use of the thread that runs it.
pub(super) struct Worker<'a> {
    /// Unique among the threads on this kernel, and below both their number and that of the tasks.
    pub seat: usize,
    scratch: &'a mut [u8],
}

impl Worker<'_> {
    /// [`SCRATCH_BYTES`] of arbitrary values, starting on a cache line.
    pub fn scratch<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.scratch)
    }
}

type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Board {
    /// Odd while `job` may be joined.
    round: AtomicUsize,
    job: AtomicPtr<Job<'static>>,
    /// Helpers that may be using `job`.
    inside: AtomicUsize,
    seats_taken: AtomicUsize,
    panicked: AtomicBool,
    /// That of the next team with the same helpers.
    next: OnceLock<Arc<Board>>,
}

impl Board {
    /// Joins the open round, unless that is the one last `served`. Says whether there was one.
    fn serve(&self, served: &mut usize) -> bool {
        let round = self.round.load(SeqCst);
        if round.is_multiple_of(2) || round == *served {
            return false;
        }
        self.inside.fetch_add(1, SeqCst);
        if self.round.load(SeqCst) == round {
            // SAFETY: the round was open after we counted ourselves inside, and its owner keeps
            // the job alive until it has closed the round and seen nobody inside.
            let job = unsafe { *self.job.load(SeqCst) };
            let seat = self.seats_taken.fetch_add(1, SeqCst);
            if catch_unwind(AssertUnwindSafe(|| job(seat))).is_err() {
                self.panicked.store(true, SeqCst);
            }
        }
        self.inside.fetch_sub(1, SeqCst);
        *served = round;
        true
    }
}

#[derive(Default)]
struct Boards {
    first: OnceLock<Arc<Board>>,
    /// Helpers that are on watch or at work, or have been called.
    watching: AtomicUsize,
    /// How many the open rounds could use.
    wanted: AtomicUsize,
}

impl Boards {
    fn add(&self) -> Arc<Board> {
        let (board, mut link) = (Arc::<Board>::default(), &self.first);
        loop {
            let linked = link.get_or_init(|| board.clone());
            if Arc::ptr_eq(linked, &board) {
                return board;
            }
            link = &linked.next;
        }
    }

    fn watch(&self) {
        let (mut served, mut since) = (Vec::new(), Instant::now());
        loop {
            let mut has_served = false;
            let boards = std::iter::successors(self.first.get(), |board| board.next.get());
            for (position, board) in boards.enumerate() {
                served.resize(served.len().max(position + 1), 0);
                has_served |= board.serve(&mut served[position]);
            }
            match has_served {
                true => since = Instant::now(),
                false if since.elapsed() < WATCH => pause(),
                false => break,
            }
        }
        self.watching.fetch_sub(1, SeqCst);
    }
}

/// The threads that help one team or several.
pub(super) struct Helpers {
    /// With one caller.
    threads: usize,
    pool: OnceLock<Option<rayon::ThreadPool>>,
    boards: Arc<Boards>,
}

impl Helpers {
    pub fn new(threads: usize) -> Arc<Self> {
        Arc::new(Helpers {
            threads,
            pool: OnceLock::new(),
            boards: Arc::default(),
        })
    }

    /// Has up to so many on watch. If the system refuses threads, the callers do all the work.
    fn call(&self, wanted: usize) {
        let pool = self.pool.get_or_init(|| {
            rayon::ThreadPoolBuilder::new()
                .num_threads(self.threads - 1)
                .thread_name(|index| format!("stepscope-{index}"))
                .build()
                .ok()
        });
        let Some(pool) = pool else { return };
        for _ in self.boards.watching.load(SeqCst)..wanted.min(self.threads - 1) {
            self.boards.watching.fetch_add(1, SeqCst);
            let boards = self.boards.clone();
            pool.spawn(move || boards.watch());
        }
    }
}

/// Waits a moment, and lets any thread that needs this core have it.
fn pause() {
    for _ in 0..16 {
        std::hint::spin_loop();
    }
    std::thread::yield_now();
}

/// Closes the round when dropped, so that the job outlives its helpers even in a panic.
struct OpenRound<'a> {
    team: &'a Team,
    helpers: usize,
}

impl Drop for OpenRound<'_> {
    fn drop(&mut self) {
        let Team { board, helpers, .. } = self.team;
        board.round.fetch_add(1, SeqCst);
        helpers.boards.wanted.fetch_sub(self.helpers, SeqCst);
        while board.inside.load(SeqCst) > 0 {
            pause();
        }
    }
}

pub(super) struct Team {
    threads: usize,
    helpers: Arc<Helpers>,
    board: Arc<Board>,
    /// Zeroed by the system, so pages that no tile reaches cost nothing.
    scratch: Vec<u8>,
}

impl Team {
    pub fn new(threads: usize) -> Self {
        Team::with(Helpers::new(threads))
    }

    pub fn with(helpers: Arc<Helpers>) -> Self {
        Team {
            threads: helpers.threads,
            board: helpers.boards.add(),
            scratch: vec![0; helpers.threads * SCRATCH_BYTES + CACHE_LINE],
            helpers,
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn poison_scratch(&mut self, byte: u8) {
        self.scratch.fill(byte);
    }

    /// Runs `work` on ranges that cover `0..len`, where one item costs `cost` (see [`GRAIN`]).
    /// The cuts depend on the machine, so results must not depend on them.
    pub fn split(
        &mut self,
        len: usize,
        cost: usize,
        work: &(dyn Fn(Range<usize>, &mut Worker) + Sync),
    ) {
        let worthwhile = len.saturating_mul(cost.max(1)) / GRAIN;
        match worthwhile.clamp(1, self.threads * 8).min(len) {
            1 => self.each(1, &|_, worker| work(0..len, worker)),
            tasks => self.each(tasks, &|task, worker| work(share(len, tasks, task), worker)),
        }
    }

    /// Runs `work` for each of `0..tasks`, in any order and on any thread.
    pub fn each(&mut self, tasks: usize, work: &(dyn Fn(usize, &mut Worker) + Sync)) {
        let seats = self.threads.min(tasks);
        let scratch = (self.scratch.as_mut_ptr() as usize).next_multiple_of(CACHE_LINE);
        let worker = |seat: usize| {
            let start = (scratch + seat * SCRATCH_BYTES) as *mut u8;
            // SAFETY: there is scratch for each of `threads` seats, and no seat is taken twice.
            let scratch = unsafe { std::slice::from_raw_parts_mut(start, SCRATCH_BYTES) };
            Worker { seat, scratch }
        };
        if seats <= 1 {
            return (0..tasks).for_each(|task| work(task, &mut worker(0)));
        }
        let next = AtomicUsize::new(0);
        self.offer(seats - 1, &|seat| {
            if seat < seats {
                let mut worker = worker(seat);
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|&task| task < tasks)
                    .for_each(|task| work(task, &mut worker));
            }
        });
    }

    /// Runs `job(0)` here, and `job(1..)` on whichever helpers arrive before that returns.
    fn offer(&mut self, helpers: usize, job: Job) {
        let board = &self.board;
        board.job.store((&raw const job).cast_mut().cast(), SeqCst);
        board.seats_taken.store(1, SeqCst);
        board.round.fetch_add(1, SeqCst);
        let others = self.helpers.boards.wanted.fetch_add(helpers, SeqCst);
        let round = OpenRound {
            team: self,
            helpers,
        };
        self.helpers.call(others + helpers);
        job(0);
        drop(round);
        assert!(!board.panicked.swap(false, SeqCst), "a CPU kernel panicked");
    }
}
