//! Attention: our flash kernels on tensor cores, portable ones for what those cannot take, and
//! cuDNN's for long shapes that recur. All save the same statistics, so any backward may follow any
//! forward.

mod library;
mod patterns;
mod problem;
#[cfg(test)]
mod tests;
mod tiling;

use self::{problem::Problem, tiling::Pass};
use super::{commands::Commands, context::Card, cudnn::Cudnn};
use crate::{
    backend::Call,
    error::Result,
    kernel::{Attention, Kernel},
};

/// The scratch bytes of a call, whether or not it recurs.
pub(super) fn workspace(card: &Card, call: &Call) -> usize {
    let ours = match &call.kernel {
        Kernel::AttentionGrad(attention) => delta_bytes(attention, call),
        _ => 0,
    };
    ours.max(library::workspace(card, call))
}

fn delta_bytes(attention: &Attention, call: &Call) -> usize {
    let rows = attention.batch * attention.heads * attention.queries;
    (rows * call.inputs[0].dtype.accumulator().size()).next_multiple_of(256)
}

/// Adds a call's commands, with the context current and no capture begun. `recurring` says that they
/// are about to be captured, so that slow set-up pays.
pub(super) fn plan(
    cudnn: &mut Cudnn,
    plan: &mut Commands,
    call: &Call,
    recurring: bool,
) -> Result<()> {
    if let Kernel::AttentionGrad(attention) = &call.kernel {
        zero_unviewed(plan, attention, call);
    }
    if recurring && library::offer(cudnn, plan, call) {
        return Ok(());
    }
    plan_ours(plan, call)
}

/// The kernels write only the views, so a gradient that holds anything else is cleared first.
fn zero_unviewed(plan: &mut Commands, attention: &Attention, call: &Call) {
    for (source, grad) in call.outputs.iter().enumerate() {
        if problem::viewed_elements(attention, source) < grad.shape.numel() {
            plan.zero(grad.address, grad.shape.numel() * grad.dtype.size());
        }
    }
}

fn plan_ours(plan: &mut Commands, call: &Call) -> Result<()> {
    let (attention, problem, passes): (_, _, &[Pass]) = match &call.kernel {
        Kernel::Attention(attention) => (
            attention,
            Problem::forward(attention, call)?,
            &[Pass::Forward],
        ),
        Kernel::AttentionGrad(attention) => {
            let delta = plan.scratch(delta_bytes(attention, call));
            let problem = Problem::backward(attention, call, delta)?;
            (attention, problem, &[Pass::QueryGrad, Pass::KeyGrad])
        }
        Kernel::AttentionKeep(attention) => {
            let problem = Problem::keep(attention, call)?;
            let (entry, grid) = tiling::keep(&plan.card, attention);
            plan.launch(entry, grid, &[&problem, &call.outputs[0].address]);
            return Ok(());
        }
        other => unreachable!("{} is not attention", other.name()),
    };
    for &pass in passes {
        let (entry, grid) = tiling::choose(&plan.card, attention, call.inputs[0].dtype, pass);
        plan.launch(entry, grid, &[&problem]);
    }
    Ok(())
}
