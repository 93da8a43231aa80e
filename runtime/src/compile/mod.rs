//! From recorded work to kernels and the memory that they use.
//!
//! The passes run in a fixed order. The first ones *settle* a program, whatever memory there is:
//! `fuse::biases` has attention compute its bias, `layout` keeps images channels last, `repeats`
//! computes each subexpression once, `tile::biases` takes a bias's gradient some rows at a time,
//! `recompute` drops what is cheap or checkpointed, and `rewrite` folds neighbours into products,
//! attention and norms.
//!
//! Then `in_place` lets assignments write only what they change, `fuse` makes maps of all that is not
//! yet a kernel, `overlap` starts reductions across ranks early, `schedule` gives each value a buffer
//! and a lifetime, and `place` gives each buffer an offset in the arena. If the program recurs on a
//! GPU, `spread` moves its buffers apart.
//!
//! Where memory is short, `tile::loops` comes before fusion and `budget` after it.

mod budget;
mod dims;
mod edits;
mod fuse;
mod in_place;
mod layout;
mod overlap;
mod place;
mod print;
mod program;
mod recipe;
mod recompute;
mod repeats;
mod rewrite;
mod schedule;
mod spread;
mod strided;
mod tile;
mod timing;
mod verify;

use std::sync::Arc;

pub(crate) use budget::{Budget, Scene, Squeezed};
pub(crate) use fuse::unfused;
pub(crate) use place::{Placement, Surroundings};
pub(crate) use program::{Fate, Program, Slot, Source, Whereabouts};
pub(crate) use recipe::Recipe;
pub(crate) use schedule::{Argument, Home, Launch, Schedule, Target};
pub(crate) use timing::Roofline;

use crate::{
    graph::{Phase, Work},
    settings,
};

/// A program whose arithmetic is decided. Only tiling can still change a bit of its results.
#[derive(Clone)]
pub(crate) struct Settled {
    program: Program,
    past: Vec<Work>,
    /// Work to queue again, for saved values that are not kept.
    redo: Vec<Work>,
    /// It buys no speed with memory: repeated work stays so, products get no stacks or padding, and
    /// fusion keeps no value waiting.
    is_frugal: bool,
    /// If a later program could make some of its values again.
    pub recipe: Option<Arc<Recipe>>,
}

impl Settled {
    pub fn new(recorded: &Program, is_frugal: bool) -> Self {
        let (past, own) = (recorded.works).split_at(
            recorded
                .works
                .partition_point(|work| work.phase == Phase::Past),
        );
        let own = (!past.is_empty()).then(|| Program {
            slots: recorded.slots.clone(),
            works: own.to_vec(),
        });
        let program = own.as_ref().unwrap_or(recorded);
        finish_pass("recording", program);
        let (absorbed, lazy) = fuse::absorb_biases(program).unzip();
        let program = absorbed.as_ref().unwrap_or(program);
        finish_pass("biases", program);
        let (moved, queued) = layout::keep_channels_last(program).unzip();
        let program = moved.as_ref().unwrap_or(program);
        finish_pass("layout", program);
        let mut shared = match is_frugal {
            true => program.clone(),
            false => repeats::without_repeats(program),
        };
        finish_pass("repeats", &shared);
        tile::bias_gradients(&mut shared);
        finish_pass("tile", &shared);
        let (mut program, mut redo) = recompute::apply(&shared);
        finish_pass("recompute", &program);
        rewrite::fold(&shared, &mut program, &mut redo, is_frugal);
        finish_pass("rewrite", &program);
        let redo = redo
            .into_iter()
            .map(|position| shared.works[position].clone())
            .chain(queued.into_iter().flatten())
            .chain(lazy.into_iter().flatten())
            .collect();
        Settled {
            recipe: Recipe::of(&program).map(Arc::new),
            program,
            past: past.to_vec(),
            redo,
            is_frugal,
        }
    }

    /// For a plain program, with memory to spare.
    pub fn schedule(self, target: &Target) -> Schedule {
        let (makers, mut program) = (self.program.makers(), self.program);
        into_kernels(&mut program, self.is_frugal);
        log::trace!("compiled:\n{program}");
        Schedule::new(&program, &makers, self.redo, target)
    }
}

fn into_kernels(program: &mut Program, is_frugal: bool) {
    in_place::write_in_place(program);
    finish_pass("in_place", program);
    fuse::fuse(program, is_frugal);
    finish_pass("fuse", program);
    overlap::hoist(program);
    finish_pass("overlap", program);
}

fn finish_pass(name: &str, program: &Program) {
    if *settings::VERIFY
        && let Err(flaw) = verify::verify(program)
    {
        panic!("after {name}, {flaw}, in:\n{program}");
    }
}
