//! The streams of random keys: the process's, and one for each batch that a loader makes.
//!
//! Each random op takes a key when it is recorded, and its values are a pure function of that key
//! and the element's index. The stream is not a device's own, because a step may draw before it
//! meets the parameter that says where it runs, and layers are initialised before they are moved.

use std::{
    cell::RefCell,
    fmt,
    hash::{BuildHasher, RandomState},
    str::FromStr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

/// A position in a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Position {
    pub seed: u64,
    pub counter: u64,
}

impl Position {
    /// The Philox key. SplitMix64's finaliser puts nearby seeds' runs of keys far apart.
    pub fn key(self) -> u64 {
        let mut z = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ z >> 31).wrapping_add(self.counter)
    }

    fn combine(self, other: Position, op: fn(u64, u64) -> u64) -> Position {
        Position {
            seed: op(self.seed, other.seed),
            counter: op(self.counter, other.counter),
        }
    }
}

/// Where a rank's position is from, which decides whether it takes rank 0's when they next meet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Origin {
    #[default]
    Settled,
    System,
    Restored,
}

#[derive(Default)]
struct Stream {
    position: Position,
    origin: Origin,
    rank: usize,
    /// Whether no step has begun since the seed was set, so that the ranks draw alike.
    alike: bool,
    /// By rank, its position less this one when they last met. Empty if there was no difference.
    leads: Vec<Position>,
    /// Where [`Draws::undo_once`] last went back to.
    rewound_to: Option<Position>,
}

type SharedStream = Arc<Mutex<Stream>>;

static PROCESS: LazyLock<SharedStream> = LazyLock::new(|| {
    // The standard library keys this hasher from the system's source of randomness.
    let seed = RandomState::new().hash_one(());
    Arc::new(Mutex::new(Stream {
        position: Position { seed, counter: 0 },
        origin: Origin::System,
        alike: true,
        ..Stream::default()
    }))
});

thread_local! {
    static BATCH: RefCell<Option<SharedStream>> = const { RefCell::new(None) };
}

/// The stream that this thread draws from.
fn current() -> SharedStream {
    // A tensor may be made while its thread's locals are being destroyed.
    let batch = BATCH.try_with(|batch| batch.borrow().clone());
    batch.ok().flatten().unwrap_or_else(|| PROCESS.clone())
}

impl Stream {
    fn of_rank(&self, rank: usize) -> Position {
        let lead = self.leads.get(rank).or(self.leads.first());
        (self.position).combine(lead.copied().unwrap_or_default(), u64::wrapping_add)
    }

    fn measure_leads(&mut self, own: Position, all: impl Iterator<Item = Position> + Clone) {
        self.leads.clear();
        if all.clone().any(|one| one != own) {
            (self.leads).extend(all.map(|one| one.combine(own, u64::wrapping_sub)));
        }
    }
}

static RESTARTS: AtomicU64 = AtomicU64::new(0);

/// How often the program has asked for numbers to repeat, with a seed or a checkpoint.
pub(crate) fn restarts() -> u64 {
    RESTARTS.load(Ordering::Relaxed)
}

pub(crate) fn seed(seed: u64) {
    RESTARTS.fetch_add(1, Ordering::Relaxed);
    let stream = current();
    let mut stream = stream.lock();
    *stream = Stream {
        position: Position { seed, counter: 0 },
        rank: stream.rank,
        alike: true,
        ..Stream::default()
    };
}

/// From here on each rank draws numbers of its own.
pub(crate) fn begin_step() {
    current().lock().alike = false;
}

/// Makes this process that rank. If it has restored a checkpoint, it takes that rank's position.
pub(crate) fn set_rank(rank: usize) {
    let mut stream = PROCESS.lock();
    let all = Vec::from_iter((0..stream.leads.len()).map(|rank| stream.of_rank(rank)));
    let own = stream.of_rank(rank);
    (stream.position, stream.rank) = (own, rank);
    stream.measure_leads(own, all.into_iter());
}

pub(crate) fn leave_ranks() {
    let mut stream = PROCESS.lock();
    stream.rank = 0;
    stream.leads.clear();
}

pub(crate) fn rank() -> usize {
    PROCESS.lock().rank
}

/// This rank's own position.
pub(crate) fn position() -> (Position, Origin) {
    let stream = PROCESS.lock();
    (stream.position, stream.origin)
}

/// Notes the positions that the ranks have told each other, so that any one can save them all.
pub(crate) fn note_ranks(all: impl Iterator<Item = Position> + Clone) {
    let mut stream = PROCESS.lock();
    let own = all.clone().nth(stream.rank).unwrap_or(stream.position);
    stream.measure_leads(own, all);
}

pub(crate) fn settle() {
    PROCESS.lock().origin = Origin::Settled;
}

/// What a checkpoint needs besides rank 0's position. As text it is `alike` or `apart`, and then
/// `SEED:COUNTER` for each later rank.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ranks {
    pub alike: bool,
    /// From rank 1 on. One that is not here has rank 0's position.
    pub later: Vec<Position>,
}

pub(crate) fn state() -> (Position, Ranks) {
    let stream = PROCESS.lock();
    let later = Vec::from_iter((1..stream.leads.len()).map(|rank| stream.of_rank(rank)));
    let alike = stream.alike;
    (stream.of_rank(0), Ranks { alike, later })
}

pub(crate) fn restore(first: Position, ranks: &Ranks) {
    RESTARTS.fetch_add(1, Ordering::Relaxed);
    let mut stream = PROCESS.lock();
    let all = std::iter::once(first).chain(ranks.later.iter().copied());
    let own = all.clone().nth(stream.rank).unwrap_or(first);
    (stream.position, stream.origin, stream.alike) = (own, Origin::Restored, ranks.alike);
    stream.measure_leads(own, all);
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.alike { "alike" } else { "apart" })?;
        (self.later.iter()).try_for_each(|one| write!(f, " {}:{}", one.seed, one.counter))
    }
}

impl FromStr for Ranks {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let position = |word: &str| {
            let (seed, counter) = word.split_once(':')?;
            let (seed, counter) = (seed.parse().ok()?, counter.parse().ok()?);
            Some(Position { seed, counter })
        };
        let mut words = text.split(' ');
        let alike = match words.next() {
            Some("alike") => true,
            Some("apart") => false,
            _ => return Err(()),
        };
        let later = words.map(position).collect::<Option<_>>().ok_or(())?;
        Ok(Ranks { alike, later })
    }
}

/// Runs `body` with a stream for this thread alone, which depends only on `words`, and says whether
/// it drew from it. Resumed runs rely on the formula.
pub(crate) fn apart<T>(words: &[u64], body: impl FnOnce() -> T) -> (T, bool) {
    struct Restore(Option<SharedStream>);
    impl Drop for Restore {
        fn drop(&mut self) {
            BATCH.set(self.0.take());
        }
    }
    let mix = |seed, counter: &u64| {
        let counter = *counter;
        Position { seed, counter }.key()
    };
    let start = Position {
        seed: words.iter().fold(0, mix),
        counter: 0,
    };
    let stream = Arc::new(Mutex::new(Stream {
        position: start,
        ..Stream::default()
    }));
    let _restore = Restore(BATCH.replace(Some(stream.clone())));
    let result = body();
    let drew = stream.lock().position != start;
    (result, drew)
}

/// The keys that one step has taken.
#[derive(Default)]
pub(crate) struct Draws {
    /// Their stream, and its positions before the first of them and after the last.
    span: Option<(SharedStream, Position, Position)>,
}

impl Draws {
    pub fn next_key(&mut self) -> u64 {
        let shared = current();
        let mut stream = shared.lock();
        let drawn = stream.position;
        stream.position.counter = drawn.counter.wrapping_add(1);
        let first = self.span.take().map_or(drawn, |(_, first, _)| first);
        self.span = Some((shared.clone(), first, stream.position));
        // The rank goes above any count of draws.
        let rank = if stream.alike { 0 } else { stream.rank as u64 };
        drawn.key().wrapping_add(rank << 48)
    }

    /// For a failure that the keys themselves may have caused, and would again and again.
    pub fn undo_once(&mut self) {
        let is_again = |(stream, first, _): &mut (SharedStream, Position, _)| {
            stream.lock().rewound_to.replace(*first) == Some(*first)
        };
        self.span.take_if(is_again);
        self.undo();
    }

    /// Gives the keys back, unless another step has drawn since and would see its own again.
    pub fn undo(&mut self) {
        if let Some((stream, first, last)) = self.span.take() {
            let position = &mut stream.lock().position;
            if *position == last {
                *position = first;
            }
        }
    }
}
