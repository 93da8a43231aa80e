//! Training loops as users write them, against closed forms and PyTorch's numbers.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod accumulation;
mod batch_norm;
mod evaluation;
mod fixture;
mod higher_order;
mod long_step;
mod optimizers;
mod peaks;
mod recurrent;
mod reinforce;
mod silent_bugs;
mod teachers;
mod trainers;
