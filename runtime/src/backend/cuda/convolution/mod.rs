//! Convolutions: cuDNN's for shapes that recur, and ours for the rest.

mod library;
mod ours;

pub(super) use self::{library::offer, ours::plan};
use super::{commands::Commands, context::Card};
use crate::{
    backend::Call,
    kernel::{Convolution, Side},
};

/// The scratch bytes of a call, whoever takes it.
pub(super) fn workspace(card: &Card, spec: &Convolution, call: &Call) -> usize {
    let mut counted = Commands::new(*card);
    if spec.gives == Side::W {
        plan(&mut counted, spec, call);
    }
    counted.scratch_used().max(library::workspace(spec, call))
}
