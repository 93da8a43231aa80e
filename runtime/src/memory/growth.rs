//! Finding the lines whose tensors pile up from step to step.

use rustc_hash::FxHashMap;

use super::Holding;
use crate::{error::Site, sorting::Sorting};

/// A line is growing once this many steps have each left it holding more than ever.
const MIN_RISES: usize = 5;

/// A warning waits for more than a prefetch queue or a short list would show.
const WARNING_RISES: usize = 32;

/// The rarest keeping that is noticed, in steps that make a tensor at that line.
const MAX_FIRST_GAP: usize = 256;

/// Growth that has paused is forgotten after this many steps, or four times its own length.
const MIN_MEMORY: usize = 1000;

/// One entry for each line of the program that has ever held memory.
#[derive(Default)]
pub(crate) struct Lines(FxHashMap<usize, Line>);

struct Line {
    site: Site,
    now: Level,
    /// The most blocks since the last step ended.
    most: usize,
    made_any: bool,
    run: Run,
    warned: bool,
}

#[derive(Clone, Copy, Default)]
struct Level {
    bytes: usize,
    blocks: usize,
}

/// Rises with no lasting fall or plateau among them.
#[derive(Default)]
struct Run {
    rises: usize,
    /// The step of the second rise, and the level that it left. The first may be no part of a trend.
    first: (usize, Level),
    /// Likewise for the last rise.
    last: (usize, Level),
    /// The steps that made a block without a rise: in all, and since the last rise.
    flat: usize,
    flat_lately: usize,
}

/// A line that keeps tensors.
pub(crate) struct Growth {
    pub site: Site,
    pub bytes: usize,
    pub blocks: usize,
    pub bytes_per_step: usize,
}

impl Line {
    fn has_fallen(&self) -> bool {
        2 * self.now.bytes < self.run.first.1.bytes + self.run.last.1.bytes
    }

    fn end_step(&mut self, step: usize, made_any: bool) {
        let (now, run) = (self.now, &mut self.run);
        // `all = cat(all, new)` holds one block, and two for a moment. A batch that is merely
        // longer than the last is made after that one has gone.
        let replaced = std::mem::replace(&mut self.most, now.blocks) > now.blocks;
        let swelled = replaced && run.flat_lately == 0 && now.bytes > run.last.1.bytes;
        if now.blocks > run.last.1.blocks || swelled {
            (run.last, run.flat_lately) = ((step, now), 0);
            run.rises += 1;
            if run.rises <= 2 {
                (run.first, run.flat) = (run.last, 0);
            }
        } else if made_any {
            run.flat += 1;
            run.flat_lately += 1;
        }
        let patience = match run.rises {
            0..=2 => MAX_FIRST_GAP,
            rises => 4 + 4 * (run.flat - run.flat_lately) / (rises - 2),
        };
        if run.flat_lately > patience || self.has_fallen() {
            self.run = Run {
                last: (step, now),
                ..Run::default()
            };
        }
    }

    fn growth(&self, step: usize) -> Option<Growth> {
        let Run {
            rises, first, last, ..
        } = self.run;
        let is_recent = || step - last.0 <= MIN_MEMORY.max(4 * (last.0 - first.0));
        (rises >= MIN_RISES && last.1.bytes > first.1.bytes && is_recent() && !self.has_fallen())
            .then(|| Growth {
                site: self.site,
                bytes: self.now.bytes,
                blocks: self.now.blocks,
                bytes_per_step: (last.1.bytes - first.1.bytes).div_ceil(last.0 - first.0),
            })
    }
}

impl Lines {
    fn line(&mut self, holding: &Holding) -> &mut Line {
        let site = holding.location();
        self.0
            .entry(std::ptr::from_ref(site).addr())
            .or_insert_with(|| Line {
                site,
                now: Level::default(),
                most: 0,
                made_any: false,
                run: Run::default(),
                warned: false,
            })
    }

    pub(super) fn add(&mut self, holding: &Holding) {
        let line = self.line(holding);
        line.now.bytes += holding.bytes;
        line.now.blocks += 1;
        (line.most, line.made_any) = (line.most.max(line.now.blocks), true);
    }

    pub(super) fn remove(&mut self, holding: &Holding) {
        let line = self.line(holding);
        line.now.bytes -= holding.bytes;
        line.now.blocks -= 1;
    }

    /// Gives the bytes of the lines that have made nothing in this step.
    pub(super) fn end_step(&mut self, step: usize) -> usize {
        let mut standing = 0;
        for line in self.0.values_mut() {
            let made_any = std::mem::take(&mut line.made_any);
            line.end_step(step, made_any);
            standing += if made_any { 0 } else { line.now.bytes };
        }
        standing
    }

    /// The fastest first.
    pub(super) fn growing(&self, step: usize) -> Vec<Growth> {
        let mut growing = Vec::from_iter(self.0.values().filter_map(|line| line.growth(step)));
        growing.order_by(|growth| (std::cmp::Reverse(growth.bytes_per_step), growth.site));
        growing
    }

    /// Whether a line has newly earned a warning. That one warning covers all that grow now.
    pub(super) fn take_warning(&mut self, step: usize, least_bytes: usize) -> bool {
        let is_due = self.0.values().any(|line| {
            let Run {
                rises, first, last, ..
            } = line.run;
            !line.warned && rises >= WARNING_RISES && last.1.bytes >= first.1.bytes + least_bytes
        });
        if is_due {
            self.0
                .values_mut()
                .for_each(|line| line.warned |= line.growth(step).is_some());
        }
        is_due
    }
}
