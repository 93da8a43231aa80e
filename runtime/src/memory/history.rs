//! A device's memory over its steps, in space that does not grow with their number.

use super::{
    ByKind, MemoryKind, Outlay, Peak,
    growth::{Growth, Lines},
    routines::{Need, Routines, Swell},
};

const MAX_SAMPLES: usize = 512;

/// The most of each figure over a run of steps.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    /// Live at a step's end.
    pub held: usize,
    pub peak: usize,
    pub reserved: usize,
}

impl Sample {
    fn merge(self, other: Sample) -> Sample {
        Sample {
            held: self.held.max(other.held),
            peak: self.peak.max(other.peak),
            reserved: self.reserved.max(other.reserved),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Timeline {
    pub samples: Vec<Sample>,
    /// How often neighbours have been merged to make room.
    halvings: u32,
}

impl Timeline {
    pub fn steps_per_sample(&self) -> usize {
        1 << self.halvings
    }

    fn push(&mut self, earlier_steps: usize, sample: Sample) {
        let samples = &mut self.samples;
        samples.reserve_exact(MAX_SAMPLES - samples.len());
        if earlier_steps >> self.halvings == MAX_SAMPLES {
            (0..MAX_SAMPLES / 2)
                .for_each(|i| samples[i] = samples[2 * i].merge(samples[2 * i + 1]));
            samples.truncate(MAX_SAMPLES / 2);
            self.halvings += 1;
        }
        match samples.get_mut(earlier_steps >> self.halvings) {
            Some(last) => *last = last.merge(sample),
            None => samples.push(sample),
        }
    }
}

#[derive(Default)]
pub(crate) struct History {
    /// How many have ended. Steps are numbered from one.
    pub steps: usize,
    pub timeline: Timeline,
    /// The step that needed the most, and its peak.
    pub largest: Option<(usize, Peak)>,
    /// What a GPU held outside the allocator once its loop was warm.
    pub outside: Option<usize>,
    /// Of the step under way, and of the last one that had to make room.
    pub outlay: Outlay,
    pub last_outlay: Option<(usize, Outlay)>,
    pub(super) lines: Lines,
    routines: Routines,
    /// Since the last step ended: the most live bytes, and the peak of the step's own programs.
    most: usize,
    pub(super) current: Peak,
}

impl History {
    pub(super) fn note(&mut self, peak: &Peak) {
        self.most = self.most.max(peak.bytes());
        if peak
            .program
            .as_ref()
            .is_some_and(|program| program.code != 0)
            && peak.bytes() > self.current.bytes()
        {
            self.current = peak.clone();
        }
    }

    pub(super) fn reset_peak(&mut self) {
        (self.largest, self.most, self.current) = Default::default();
        self.routines.reset_peak();
    }

    /// Says whether to warn of growth, which takes `least_bytes` of it.
    pub(super) fn end_step(
        &mut self,
        by_kind: ByKind,
        reserved: usize,
        least_bytes: usize,
    ) -> bool {
        let held = by_kind.iter().sum();
        let peak = std::mem::take(&mut self.most).max(held);
        self.timeline.push(
            self.steps,
            Sample {
                held,
                peak,
                reserved,
            },
        );
        self.steps += 1;
        let outlay = std::mem::take(&mut self.outlay);
        if !outlay.choices.is_empty() {
            self.last_outlay = Some((self.steps, outlay));
        }
        let need = Need {
            peak,
            standing: self.lines.end_step(self.steps),
        };
        let current = std::mem::take(&mut self.current);
        self.routines.end_step(
            self.steps,
            current.program.as_ref(),
            by_kind[MemoryKind::Weights as usize],
            need,
        );
        if current.bytes() > self.largest.as_ref().map_or(0, |(_, peak)| peak.bytes()) {
            self.largest = Some((self.steps, current));
        }
        self.lines.take_warning(self.steps, least_bytes)
    }

    pub fn growing(&self) -> Vec<Growth> {
        self.lines.growing(self.steps)
    }

    /// The most that the next steps are likely to need, with what is live now.
    pub fn need(&self, now: ByKind) -> usize {
        self.routines.need(
            self.steps,
            now[MemoryKind::Weights as usize],
            now.iter().sum(),
        )
    }

    pub fn swells(&self, now: ByKind) -> impl Iterator<Item = &Swell> {
        self.routines
            .swells(self.steps, now[MemoryKind::Weights as usize])
    }
}
