//! Convolutions: cuDNN's for shapes that recur, and ours for the rest.

mod by_cudnn;
mod ours;

pub(super) use self::{by_cudnn::offer, ours::plan};
use super::{card::Card, commands::Commands};
use crate::{
    backend::Call,
    dtype::DType,
    kernel::{Convolution, Side},
};

fn uses_tensor_cores(card: &Card, spec: &Convolution, dtype: DType) -> bool {
    card.is_ampere_or_later() && (spec.tf32 || dtype == DType::Bf16)
}

/// The scratch bytes of a call, whoever takes it.
pub(super) fn workspace(card: &Card, spec: &Convolution, call: &Call) -> usize {
    let mut counted = Commands::new(*card);
    if spec.gives == Side::W {
        plan(&mut counted, spec, call);
    }
    counted
        .scratch_used()
        .max(by_cudnn::workspace(card, spec, call))
}
