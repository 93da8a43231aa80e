//! A bounded table of compiled programs.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::{compile::Program, fit::Compiled};

const MAX_PLANS: usize = 64;

/// Bounds the table's memory when programs are long.
const MAX_WORKS: usize = 1 << 16;

pub(super) struct Key {
    hash: u64,
    pub program: Program,
}

impl Key {
    pub fn new(program: Program) -> Self {
        Key {
            hash: FxBuildHasher.hash_one(&program),
            program,
        }
    }
}

/// The most recently used is last.
#[derive(Default)]
pub(super) struct Plans(Vec<(Key, Box<Compiled>)>);

impl Plans {
    pub fn take(&mut self, key: &Key) -> Option<Box<Compiled>> {
        let position = self
            .0
            .iter()
            .rposition(|(known, _)| known.hash == key.hash && known.program == key.program)?;
        Some(self.0.remove(position).1)
    }

    pub fn put(&mut self, key: Key, compiled: Box<Compiled>) {
        if key.program.works.len() > MAX_WORKS {
            return;
        }
        self.0.push((key, compiled));
        while self.0.len() > MAX_PLANS
            || self
                .0
                .iter()
                .map(|(key, _)| key.program.works.len())
                .sum::<usize>()
                > MAX_WORKS
        {
            self.0.remove(0);
        }
    }
}
