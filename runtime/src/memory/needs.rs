//! What the programs of a dry run have needed, one after another.

use super::{MemoryKind, Peak};

/// The bytes that a first step makes, and later ones find there.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Kept {
    pub all: usize,
    /// The part that is tensors, and not the optimizers'.
    pub running_sums: usize,
}

#[derive(Default)]
pub(crate) struct Needs {
    /// The last is one program's. Each of the rest has the most of each figure while the optimizers'
    /// state had one size.
    stages: Vec<Stage>,
    floor: usize,
    /// The most state that there has been, and how many steps have ended since that last grew.
    state: Kept,
    steps_since: usize,
}

#[derive(Clone, Default)]
struct Stage {
    /// With what its programs have made.
    state: Kept,
    peak: Peak,
    floor: usize,
    /// The limit under which nothing is given up.
    ample: usize,
}

impl Stage {
    fn is_of_steps(&self) -> bool {
        (self.peak.program.as_ref()).is_some_and(|program| program.code != 0)
    }
}

/// The figures of steps that have all their state from the start.
pub(crate) struct Lasting {
    pub peak: Peak,
    pub floor: usize,
}

impl Needs {
    pub fn note_program(&mut self, state: Kept, floor: usize, ample: usize) {
        if let [.., before, last] = &mut self.stages[..]
            && before.state == last.state
            && before.is_of_steps() == last.is_of_steps()
        {
            (before.floor, before.ample) =
                (before.floor.max(last.floor), before.ample.max(last.ample));
            if last.peak.bytes() > before.peak.bytes() {
                std::mem::swap(&mut before.peak, &mut last.peak);
            }
            self.stages.pop();
        }
        self.floor = self.floor.max(floor);
        self.stages.push(Stage {
            state,
            peak: Peak::default(),
            floor,
            ample,
        });
    }

    /// The highest so far.
    pub fn floor(&self) -> usize {
        self.floor
    }

    pub fn note_step_end(&mut self) {
        self.steps_since += 1;
    }

    pub(super) fn note_state(&mut self, bytes: Kept) {
        if bytes > self.state {
            (self.state, self.steps_since) = (bytes, 0);
        }
        if let Some(last) = self.stages.last_mut() {
            last.state = last.state.max(bytes);
        }
    }

    pub(super) fn note_peak(&mut self, peak: &Peak) {
        if let Some(last) = self.stages.last_mut().filter(|_| peak.program.is_some()) {
            last.peak = peak.clone();
        }
    }

    /// A step's earlier programs run beside the state that its update makes, from the second step
    /// on, which is counted here unless it has been planned too. If that state `can_leave`, it is no part of the floor.
    pub fn lasting(&self, page: usize, can_leave: bool) -> Lasting {
        let (mut state, mut ample, mut peak, mut floor) = (Kept::default(), 0, Peak::default(), 0);
        for stage in self.stages.iter().rev() {
            state = stage.state.max(state);
            let late = if stage.is_of_steps() && self.steps_since < 2 {
                state.all - stage.state.all
            } else {
                0
            };
            if late > 0 && stage.peak.bytes() + late > peak.bytes() {
                peak = stage.peak.clone();
                let sums = state
                    .running_sums
                    .saturating_sub(stage.state.running_sums)
                    .min(late);
                peak.by_kind[MemoryKind::Tensors as usize] += sums;
                peak.by_kind[MemoryKind::Optimizer as usize] += late - sums;
            }
            let pages = late.next_multiple_of(page);
            floor = floor.max(stage.floor + if can_leave { 0 } else { pages });
            ample = ample.max(stage.ample.saturating_add(pages));
        }
        let floor = floor.min(ample);
        Lasting { peak, floor }
    }
}
