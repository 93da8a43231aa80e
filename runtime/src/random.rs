//! The process's one stream of random keys.
//!
//! Each random op takes a key when it is recorded, and its values are a pure function of that key
//! and the element's index. The stream is not a device's own, because a step may draw before it
//! meets the parameter that says where it runs, and layers are initialised before they are moved.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

/// A position in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub seed: u64,
    pub counter: u64,
}

static STREAM: Mutex<Position> = Mutex::new(Position {
    seed: 0,
    counter: 0,
});

/// Added to each key, above any count of draws. It is no part of a position, so one rank's
/// checkpoint restores the streams of all.
static RANK_OFFSET: AtomicU64 = AtomicU64::new(0);

/// Makes this process's keys differ from those of the other ranks.
pub(crate) fn set_rank(rank: usize) {
    RANK_OFFSET.store((rank as u64) << 48, Ordering::Relaxed);
}

impl Position {
    /// The Philox key. SplitMix64's finaliser puts nearby seeds' runs of keys far apart.
    pub fn key(self) -> u64 {
        let mut z = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ z >> 31).wrapping_add(self.counter)
    }
}

pub(crate) fn seed(seed: u64) {
    *STREAM.lock() = Position { seed, counter: 0 };
}

pub(crate) fn position() -> Position {
    *STREAM.lock()
}

pub(crate) fn seek(position: Position) {
    *STREAM.lock() = position;
}

/// The keys that one step has taken.
#[derive(Default)]
pub(crate) struct Draws {
    /// The stream before the first of them, and after the last.
    span: Option<(Position, Position)>,
}

impl Draws {
    pub fn next_key(&mut self) -> u64 {
        let mut stream = STREAM.lock();
        let drawn = *stream;
        stream.counter += 1;
        self.span = Some((self.span.map_or(drawn, |(first, _)| first), *stream));
        drawn
            .key()
            .wrapping_add(RANK_OFFSET.load(Ordering::Relaxed))
    }

    /// Gives the keys back, unless another step has drawn since and would see its own again.
    pub fn undo(&mut self) {
        let mut stream = STREAM.lock();
        if let Some((first, _)) = self.span.take().filter(|(_, last)| *last == *stream) {
            *stream = first;
        }
    }
}
