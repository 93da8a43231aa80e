//! What each kind of step has needed lately: training, validation, sampling.

use std::sync::Arc;

use super::Footprint;

const MAX_ROUTINES: usize = 16;

/// What a routine needs is the most over about the later half of its steps, kept in this many spans.
const SPANS: usize = 8;
const MAX_SPAN: usize = 128;

/// The memory that one step used.
#[derive(Clone, Copy, Default)]
pub(super) struct Need {
    pub peak: usize,
    /// The part that was there before and after, such as weights and data.
    pub standing: usize,
}

/// The first step of a routine, and its largest.
pub(crate) struct Swell {
    pub step: usize,
    pub small: Arc<Footprint>,
    pub large: Arc<Footprint>,
}

/// Steps that run the same lines of code beside the same amount of weights.
struct Routine {
    code: u64,
    weights: usize,
    count: usize,
    last_step: usize,
    /// By span, the newest first.
    needs: [Need; SPANS],
    /// How many steps the newest span has, beyond its first.
    in_newest: usize,
    swell: Option<Swell>,
}

/// The most recently run is last.
#[derive(Default)]
pub(super) struct Routines(Vec<Routine>);

impl Routine {
    fn note(&mut self, step: usize, need: Need) {
        self.in_newest += 1;
        if self.in_newest > (self.count / (2 * SPANS)).min(MAX_SPAN) {
            self.needs.rotate_right(1);
            (self.needs[0], self.in_newest) = (need, 0);
        } else if need.peak >= self.needs[0].peak {
            self.needs[0] = need;
        }
        (self.count, self.last_step) = (self.count + 1, step);
    }

    fn compare(&mut self, step: usize, program: &Arc<Footprint>) {
        let swell = self.swell.get_or_insert_with(|| Swell {
            step,
            small: program.clone(),
            large: program.clone(),
        });
        if program.live > swell.large.live {
            (swell.step, swell.large) = (step, program.clone());
        }
    }
}

impl Routines {
    pub fn end_step(
        &mut self,
        step: usize,
        program: Option<&Arc<Footprint>>,
        weights: usize,
        need: Need,
    ) {
        let code = program.map_or(0, |program| program.code);
        let known = self
            .0
            .iter()
            .rposition(|routine| (routine.code, routine.weights) == (code, weights));
        let mut routine = known
            .map(|position| self.0.remove(position))
            .unwrap_or(Routine {
                code,
                weights,
                count: 0,
                last_step: step,
                needs: Default::default(),
                in_newest: 0,
                swell: None,
            });
        routine.note(step, need);
        if let Some(program) = program {
            routine.compare(step, program);
        }
        if self.0.len() == MAX_ROUTINES {
            self.0.remove(0);
        }
        self.0.push(routine);
    }

    pub fn reset_peak(&mut self) {
        self.0.iter_mut().for_each(|routine| routine.swell = None);
    }

    /// Those likely to run again: their model is still there, and the pause is short for them.
    fn current(&self, step: usize, weights: usize) -> impl Iterator<Item = &Routine> {
        self.0.iter().filter(move |routine| {
            2 * weights >= routine.weights
                && step - routine.last_step <= routine.count * routine.count.max(4)
        })
    }

    /// The most that the next steps are likely to need.
    pub fn need(&self, step: usize, weights: usize, allocated: usize) -> usize {
        let recent = self
            .current(step, weights)
            .flat_map(|routine| &routine.needs[..(routine.count / 2).clamp(1, SPANS)]);
        recent
            .map(|need| need.peak - need.standing.saturating_sub(allocated))
            .fold(allocated, usize::max)
    }

    pub fn swells(&self, step: usize, weights: usize) -> impl Iterator<Item = &Swell> {
        self.current(step, weights)
            .filter_map(|routine| routine.swell.as_ref())
    }
}
