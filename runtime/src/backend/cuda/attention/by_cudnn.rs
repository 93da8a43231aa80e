//! cuDNN's attention, for the calls where it beats ours.

use super::{patterns, problem};
use crate::{
    backend::{
        Call,
        cuda::{
            card::Card,
            commands::Commands,
            cudnn::{Cudnn, Request},
        },
    },
    dtype::DType,
    kernel::{Attention, Kernel},
    settings::{DETERMINISTIC, WITHOUT_CUDNN},
};

/// Shorter sequences are faster in our kernels.
const MIN_LENGTH: usize = 192;

/// With `wgmma`, so is the backward pass of small heads, up to this length.
const MIN_BACKWARD_LENGTH: usize = 4096;

/// What an engine may ask for, on top of what grows with the shape.
const ENGINE_WORKSPACE: usize = 64 << 10;

/// The call's attention, if cuDNN should take it.
fn suited<'a>(card: &Card, call: &'a Call) -> Option<&'a Attention> {
    let (Kernel::Attention(attention) | Kernel::AttentionGrad(attention)) = &call.kernel else {
        return None;
    };
    let square = attention.queries == attention.keys;
    let is_small_backward =
        matches!(call.kernel, Kernel::AttentionGrad(_)) && attention.head_size <= 64;
    let shortest = if card.has_wgmma() && is_small_backward {
        MIN_BACKWARD_LENGTH
    } else {
        MIN_LENGTH
    };
    let suited = card.is_ampere_or_later()
        && call.inputs[0].dtype == DType::Bf16
        && matches!(attention.head_size, 32 | 64 | 128)
        && problem::rows_are_aligned(attention, 8)
        && attention.is_plain()
        && !(attention.spans().is_some() || attention.window.is_some() || attention.drops())
        && !attention.starts
        && attention.causal.is_none_or(|offset| offset == 0 && square)
        && attention.queries.min(attention.keys) >= shortest
        && attention.batch * attention.heads > 0
        // It sums the queries' gradient in no fixed order. Its forward is left out too, so that a
        // step's bits do not depend on whether it is replayed.
        && !*DETERMINISTIC
        && !*WITHOUT_CUDNN;
    suited.then_some(attention)
}

/// The most scratch bytes that cuDNN is allowed for a call. This does not load it.
pub(super) fn workspace(card: &Card, call: &Call) -> usize {
    let Some(attention) = suited(card, call) else {
        return 0;
    };
    if matches!(call.kernel, Kernel::Attention(_)) {
        return ENGINE_WORKSPACE;
    }
    // In f32: the sums of the queries' gradient, a few numbers a query, and each head's own
    // gradients of the keys and values if it shares them.
    let mut floats = attention.queries.next_multiple_of(128) * (attention.head_size + 4);
    if attention.kv_heads != attention.heads {
        floats += 2 * attention.keys.next_multiple_of(128) * attention.head_size;
    }
    attention.batch * attention.heads * floats * size_of::<f32>() + ENGINE_WORKSPACE
}

/// Whether cuDNN takes the call.
pub(super) fn offer(cudnn: &mut Cudnn, plan: &mut Commands, call: &Call) -> bool {
    let Some(attention) = suited(&plan.card, call) else {
        return false;
    };
    let graph = |version| match call.kernel {
        Kernel::Attention(_) => Ok(patterns::forward(attention)),
        _ if version <= 91500 && attention.keys % 128 != 0 => {
            Err("up to 9.15.0, its backward mishandles a partial tile of keys".into())
        }
        _ => Ok(patterns::backward(attention)),
    };
    let request = Request {
        sightings: 1,
        workspace: workspace(&plan.card, call),
        graph: &graph,
    };
    cudnn.take(plan, call, request)
}
