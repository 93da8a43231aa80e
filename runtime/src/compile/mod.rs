//! From recorded work to kernels and the memory that they use.
//!
//! The passes run in a fixed order: `recompute` trades time for memory, `rewrite` folds neighbours
//! into products, attention and norms, `fuse` joins elementwise chains, `siblings` joins chains that read the
//! same value, `overlap` starts reductions across ranks early, `schedule` gives each value a buffer
//! and a lifetime, and `place` gives each buffer an offset in the arena.

mod fuse;
mod overlap;
mod place;
mod print;
mod program;
mod recompute;
mod rewrite;
mod schedule;
mod siblings;
mod verify;

pub(crate) use fuse::single_map;
pub(crate) use place::{Placement, Surroundings};
pub(crate) use program::{Fate, Program, Slot, Source};
pub(crate) use recompute::Recompute;
pub(crate) use schedule::{Argument, Home, Launch, Schedule, Target};

use crate::settings;

pub(crate) fn compile(program: &Program, recompute: Recompute, target: &Target) -> Schedule {
    finish_pass("recording", program);
    let recorded = program;
    let (mut program, mut redo) = recompute.apply(recorded);
    finish_pass("recompute", &program);
    rewrite::fold(recorded, &mut program, &mut redo);
    finish_pass("rewrite", &program);
    let passes: [(_, fn(&mut Program)); 3] = [
        ("fuse", fuse::fuse),
        ("siblings", siblings::join_siblings),
        ("overlap", overlap::hoist),
    ];
    for (name, pass) in passes {
        pass(&mut program);
        finish_pass(name, &program);
    }
    log::trace!("compiled:\n{program}");
    Schedule::new(&program, redo, target)
}

fn finish_pass(name: &str, program: &Program) {
    if *settings::VERIFY
        && let Err(flaw) = verify::verify(program)
    {
        panic!("after {name}, {flaw}, in:\n{program}");
    }
}
