//! A bounded table of compiled programs.

use crate::{compile::Program, fit::Compiled};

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
}

impl Plans {
    pub fn take(&mut self, program: &Program) -> Option<Box<Compiled>> {
        let position = self
            .entries
            .iter()
            .rposition(|(known, _)| known == program)?;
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
