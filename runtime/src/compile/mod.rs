//! From recorded work to kernels and the memory that they use.
//!
//! The passes run in a fixed order: `fuse::biases` has attention compute its bias, `layout` keeps
//! images channels last, `repeats` computes each subexpression once, `tile` takes a bias's gradient
//! some rows at a time, `recompute` trades
//! time for memory, `rewrite` folds neighbours into products, attention and norms, `in_place` lets assignments
//! write only what they change, `fuse` makes maps of all that is not yet a kernel, `overlap`
//! starts reductions across ranks early, `schedule` gives each value a buffer and a lifetime, and
//! `place` gives each buffer an offset in the arena. If the program recurs on a GPU, `spread` moves
//! its buffers apart.

mod dims;
mod edits;
mod fuse;
mod in_place;
mod layout;
mod overlap;
mod place;
mod print;
mod program;
mod recompute;
mod repeats;
mod rewrite;
mod schedule;
mod spread;
mod strided;
mod tile;
mod verify;

pub(crate) use fuse::unfused;
pub(crate) use place::{Placement, Surroundings};
pub(crate) use program::{Fate, Program, Slot, Source};
pub(crate) use recompute::Recompute;
pub(crate) use schedule::{Argument, Home, Launch, Schedule, Target};

use crate::settings;

type Pass<'a> = &'a dyn Fn(&mut Program);

pub(crate) fn compile(program: &Program, recompute: Recompute, target: &Target) -> Schedule {
    finish_pass("recording", program);
    let (absorbed, lazy) = fuse::absorb_biases(program).unzip();
    let program = absorbed.as_ref().unwrap_or(program);
    finish_pass("biases", program);
    let (moved, queued) = layout::keep_channels_last(program).unzip();
    let program = moved.as_ref().unwrap_or(program);
    finish_pass("layout", program);
    let mut shared = match recompute.is_frugal {
        true => program.clone(),
        false => repeats::without_repeats(program),
    };
    finish_pass("repeats", &shared);
    tile::bias_gradients(&mut shared);
    finish_pass("tile", &shared);
    let (mut program, mut redo) = recompute.apply(&shared);
    finish_pass("recompute", &program);
    rewrite::fold(&shared, &mut program, &mut redo, recompute.is_frugal);
    finish_pass("rewrite", &program);
    let redo = redo
        .into_iter()
        .map(|position| shared.works[position].clone())
        .chain(queued.into_iter().flatten())
        .chain(lazy.into_iter().flatten())
        .collect();
    let makers = program.makers();
    let passes: [(_, Pass); 3] = [
        ("in_place", &in_place::write_in_place),
        ("fuse", &|program| fuse::fuse(program, recompute.is_frugal)),
        ("overlap", &overlap::hoist),
    ];
    for (name, pass) in passes {
        pass(&mut program);
        finish_pass(name, &program);
    }
    log::trace!("compiled:\n{program}");
    Schedule::new(&program, &makers, redo, target)
}

fn finish_pass(name: &str, program: &Program) {
    if *settings::VERIFY
        && let Err(flaw) = verify::verify(program)
    {
        panic!("after {name}, {flaw}, in:\n{program}");
    }
}
