//! A bounded table of compiled programs.

use std::sync::{Arc, Weak};

use crate::{compile::Program, fit::Compiled, memory::Pool};

const MAX_PLANS: usize = 64;

/// Bounds the table's memory when programs are long.
const MAX_WORKS: usize = 1 << 16;

/// The bound is at least this multiple of the longest program kept. That is a backward pass, and
/// the rest of its step must stay too, or each step would push out what the next one needs.
const STEP_MULTIPLE: usize = 3;

#[derive(Default)]
pub(super) struct Plans {
    /// The most recently used is last. Programs differ in their first few slots as a rule, so
    /// comparing with all costs less than hashing one.
    entries: Vec<(Program, Box<Compiled>)>,
    /// The length of the last program beyond [`MAX_WORKS`]. Such a one is kept only if it recurs.
    last_giant: usize,
    /// The one that the squeezed plans were made in.
    pool: Weak<Pool>,
}

impl Plans {
    /// Which squeezed plan runs depends on those that are known. So a dry run, which has a pool of its
    /// own, starts with none, and so does the real run that it foretells.
    pub fn turn_to(&mut self, pool: &Arc<Pool>) {
        if self.pool.as_ptr() != Arc::as_ptr(pool) {
            self.entries.retain(|(_, own)| own.squeeze.is_none());
            self.pool = Arc::downgrade(pool);
        }
    }

    /// A dry run wants `only_squeezed` ones, and leaves the others to real runs.
    pub fn take(&mut self, program: &Program, only_squeezed: bool) -> Option<Box<Compiled>> {
        let position = self.entries.iter().rposition(|(known, own)| {
            (own.squeeze.is_some() || !only_squeezed) && known == program
        })?;
        Some(self.entries.remove(position).1)
    }

    pub fn put(&mut self, program: Program, compiled: Box<Compiled>) {
        let length = program.works.len();
        if length > MAX_WORKS && std::mem::replace(&mut self.last_giant, length) != length {
            return;
        }
        self.entries.push((program, compiled));
        while self.is_overfull() {
            self.entries.remove(0);
        }
    }

    fn is_overfull(&self) -> bool {
        let lengths = self.entries.iter().map(|(program, _)| program.works.len());
        let longest = lengths.clone().max().unwrap_or(0);
        self.entries.len() > MAX_PLANS
            || lengths.sum::<usize>() > MAX_WORKS.max(STEP_MULTIPLE * longest)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::Location;

    use super::*;
    use crate::{
        compile::{Schedule, Surroundings},
        graph::{Phase, Primitive, Work},
        kernel::Scalar,
    };

    /// Runs programs of these lengths, and says how many of them were known.
    fn hits(plans: &mut Plans, lengths: &[usize]) -> usize {
        let work = Work {
            primitive: Primitive::Scalar(Scalar::Zero),
            inputs: Default::default(),
            outputs: Default::default(),
            phase: Phase::Backward,
            site: Location::caller(),
        };
        let is_known = |length: &&usize| {
            let (slots, works) = (Vec::new(), vec![work.clone(); **length]);
            let program = Program { slots, works };
            let is_known = plans.take(&program, false).is_some();
            let (mut schedule, surroundings) = (Schedule::default(), Surroundings::default());
            let compiled = Compiled {
                placement: schedule.place(&surroundings, 0),
                schedule,
                surroundings,
                binding: Default::default(),
                recipe: None,
                squeeze: None,
                is_spread: false,
            };
            plans.put(program, Box::new(compiled));
            is_known
        };
        lengths.iter().filter(is_known).count()
    }

    #[test]
    fn a_step_longer_than_the_table_is_kept_once_it_recurs_and_until_others_replace_it() {
        let plans = &mut Plans::default();
        let step = [4096, 4097, 4098, MAX_WORKS + 1];
        assert_eq!([(); 3].map(|()| hits(plans, &step)), [0, 3, 4]);
        assert_eq!(hits(plans, &Vec::from_iter(0..MAX_PLANS)), 0);
        assert_eq!(hits(plans, &step), 0);
    }

    #[test]
    fn long_programs_that_never_recur_are_not_kept() {
        let plans = &mut Plans::default();
        assert_eq!(hits(plans, &[MAX_WORKS + 1, MAX_WORKS + 2]), 0);
        assert!(plans.entries.is_empty());
    }
}
