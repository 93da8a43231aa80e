//! Sharing a pool among programs that run side by side.
//!
//! One program at a time is placed, around those that are running. If it does not fit beside them
//! it waits until they have ended, and no other starts meanwhile. So it fails, or recomputes, only
//! where it would have done so alone.

use std::mem;

use parking_lot::{RwLock, RwLockReadGuard, RwLockUpgradableReadGuard, RwLockWriteGuard};

/// A program's standing with the others. It must outlive the program's lease.
pub(crate) struct Turn<'a> {
    lock: &'a RwLock<()>,
    stage: Stage<'a>,
}

enum Stage<'a> {
    Outside,
    Placing(RwLockUpgradableReadGuard<'a, ()>),
    Alone(RwLockWriteGuard<'a, ()>),
    Running(#[expect(dead_code)] RwLockReadGuard<'a, ()>),
}

impl<'a> Turn<'a> {
    pub(super) fn new(lock: &'a RwLock<()>) -> Self {
        let stage = Stage::Outside;
        Turn { lock, stage }
    }

    /// From here until [`Turn::start_running`], no more of the arena becomes occupied.
    pub fn start_placing(&mut self) {
        if let Stage::Outside = self.stage {
            self.stage = Stage::Placing(self.lock.upgradable_read());
        }
    }

    /// Waits until no program is running. Says whether any could have been.
    pub fn be_alone(&mut self) -> bool {
        let was_alone = matches!(self.stage, Stage::Alone(_));
        self.start_placing();
        self.stage = match mem::replace(&mut self.stage, Stage::Outside) {
            Stage::Placing(guard) => Stage::Alone(RwLockUpgradableReadGuard::upgrade(guard)),
            Stage::Alone(guard) => Stage::Alone(guard),
            Stage::Outside | Stage::Running(_) => unreachable!("a running program has its memory"),
        };
        !was_alone
    }

    /// Lets the next program be placed.
    pub fn start_running(&mut self) {
        self.stage = Stage::Running(match mem::replace(&mut self.stage, Stage::Outside) {
            Stage::Placing(guard) => RwLockUpgradableReadGuard::downgrade(guard),
            Stage::Alone(guard) => RwLockWriteGuard::downgrade(guard),
            Stage::Outside | Stage::Running(_) => unreachable!("a program is placed once"),
        });
    }
}
