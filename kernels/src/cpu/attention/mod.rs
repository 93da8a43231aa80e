//! Attention in tiles, never holding more than one block of weights. The entry points ask what
//! `Cpu::run` does.
//!
//! A tile of scores has a row for each key and a column for each query, so that the softmax runs
//! down the columns, a vector of queries at a time.

mod backward;
mod dropout;
mod forward;
mod masks;
mod tiles;

pub(super) use self::{
    backward::{backward, backward_workspace, bias_gradient},
    dropout::keep,
    forward::{forward, forward_workspace},
    masks::spans,
};
