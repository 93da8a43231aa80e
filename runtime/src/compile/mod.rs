//! From recorded work to kernels and the memory that they use.
//!
//! The passes run in a fixed order: `recompute` trades time for memory, `rewrite` folds neighbours
//! into products and norms, `fuse` joins elementwise chains, `siblings` joins chains that read the
//! same value, `overlap` starts reductions across ranks early, `schedule` gives each value a buffer
//! and a lifetime, and `place` gives each buffer an offset in the arena.

mod fuse;
mod overlap;
mod place;
mod program;
mod recompute;
mod rewrite;
mod schedule;
mod siblings;

pub(crate) use fuse::single_map;
pub(crate) use place::{Placement, Surroundings};
pub(crate) use program::{Fate, Program, Slot, Source};
#[cfg(test)]
pub(crate) use recompute::FORCED;
pub(crate) use recompute::Recompute;
pub(crate) use schedule::{Argument, Home, Launch, Schedule, Target};

pub(crate) fn compile(program: &Program, recompute: Recompute, target: &Target) -> Schedule {
    #[cfg(test)]
    let recompute = FORCED.lock().unwrap_or(recompute);
    let (mut program, redo) = recompute.apply(program);
    rewrite::fold(&mut program);
    fuse::fuse(&mut program);
    siblings::join_siblings(&mut program);
    overlap::hoist(&mut program);
    Schedule::new(&program, redo, target)
}
