//! What each kind of step has needed lately: training, validation, sampling.

use std::sync::Arc;

use super::Footprint;

const MAX_ROUTINES: usize = 16;

/// How many of a routine's last steps say what it needs.
const RECENT: usize = 8;

/// The memory that one step used.
#[derive(Clone, Copy, Default)]
pub(super) struct Need {
    pub peak: usize,
    /// The part that was there before and after, such as weights and data.
    pub standing: usize,
}

/// The largest step of a routine, and the smallest before it.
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
    /// The newest first.
    needs: [Need; RECENT],
    smallest: Option<Arc<Footprint>>,
    swell: Option<Swell>,
}

/// The most recently run is last.
#[derive(Default)]
pub(super) struct Routines(Vec<Routine>);

impl Routine {
    fn compare(&mut self, step: usize, program: &Arc<Footprint>) {
        let smallest = self.smallest.get_or_insert_with(|| program.clone());
        if program.live < smallest.live {
            *smallest = program.clone();
        } else if self
            .swell
            .as_ref()
            .is_none_or(|swell| program.live > swell.large.live)
        {
            self.swell = Some(Swell {
                step,
                small: smallest.clone(),
                large: program.clone(),
            });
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
                smallest: None,
                swell: None,
            });
        routine.needs.rotate_right(1);
        (routine.needs[0], routine.count, routine.last_step) = (need, routine.count + 1, step);
        if let Some(program) = program {
            routine.compare(step, program);
        }
        if self.0.len() == MAX_ROUTINES {
            self.0.remove(0);
        }
        self.0.push(routine);
    }

    pub fn reset_peak(&mut self) {
        self.0
            .iter_mut()
            .for_each(|routine| (routine.smallest, routine.swell) = (None, None));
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
            .flat_map(|routine| &routine.needs[..(routine.count / 2).clamp(1, RECENT)]);
        recent
            .map(|need| need.peak - need.standing.saturating_sub(allocated))
            .fold(allocated, usize::max)
    }

    pub fn swells(&self, step: usize, weights: usize) -> impl Iterator<Item = &Swell> {
        self.current(step, weights)
            .filter_map(|routine| routine.swell.as_ref())
    }
}
