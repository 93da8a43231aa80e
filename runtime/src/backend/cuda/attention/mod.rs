//! Attention: our flash kernels on tensor cores, portable ones for what those cannot take, and
//! cuDNN's for long shapes that recur. All save the same statistics, so any backward may follow any
//! forward.

mod by_cudnn;
mod patterns;
mod problem;
#[cfg(test)]
mod tests;
mod tiling;

use self::{problem::Problem, tiling::Pass};
use super::{
    card::Card,
    codegen::BiasCode,
    commands::{Bytes, Commands, Grid, address},
    cudnn::Cudnn,
    entry::{SourceFile, entry},
    kernels::geometry::source,
};
use crate::{
    backend::Call,
    dtype::DType,
    kernel::{Attention, Kernel, Role, Spans},
};

static KEEP: SourceFile = source!("kernels/problem.cuh", "kernels/keep.cu");
static SPANS: SourceFile = source!("kernels/problem.cuh", "kernels/spans.cu");

/// Of those two. They read no element of a head, so one type serves all.
const THREADS: usize = 256;
const ANY_TYPE: DType = DType::F32;

/// The scratch bytes of a call, whether or not it recurs.
pub(super) fn workspace(card: &Card, call: &Call) -> usize {
    let mut counted = Commands::new(*card);
    plan_ours(&mut counted, call);
    counted.scratch_used().max(by_cudnn::workspace(card, call))
}

/// Adds a call's commands, with the context current and no capture begun. `recurring` says that they
/// are about to be captured, so that slow set-up pays.
pub(super) fn plan(cudnn: &mut Cudnn, plan: &mut Commands, call: &Call, recurring: bool) {
    if let Kernel::AttentionGrad(attention) = &call.kernel {
        zero_unviewed(plan, attention, call);
    }
    if !(recurring && by_cudnn::offer(cudnn, plan, call)) {
        plan_ours(plan, call);
    }
}

/// The kernels write only the views, so a gradient that holds anything else is cleared first.
fn zero_unviewed(plan: &mut Commands, attention: &Attention, call: &Call) {
    for (source, grad) in call.outputs.iter().enumerate() {
        if problem::viewed_elements(attention, source) < grad.shape.numel() {
            plan.zero(grad.address, grad.shape.numel() * grad.dtype.size());
        }
    }
}

pub(super) fn plan_ours(plan: &mut Commands, call: &Call) {
    let (out, mut notes) = (call.outputs[0], 0);
    let (attention, passes): (_, &[Pass]) = match &call.kernel {
        Kernel::Attention(attention) => (attention, &[Pass::Forward]),
        Kernel::AttentionGrad(attention) => {
            notes = plan.scratch(
                attention.batch * attention.heads * attention.queries * tiling::NOTE_BYTES,
            );
            (attention, &[Pass::QueryGrad, Pass::KeyGrad])
        }
        Kernel::AttentionBiasGrad(attention, _) => {
            plan.zero(out.address, out.shape.numel() * out.dtype.size());
            (attention, &[Pass::BiasGrad])
        }
        Kernel::AttentionKeep(attention) => return keep(plan, attention, call),
        Kernel::AttentionSpans(spec) => return spans(plan, spec, call),
        other => unreachable!("{} is not attention", other.name()),
    };
    let bias = (attention.bias.as_ref()).map(|bias| {
        bias.prepared
            .for_cuda(|| BiasCode::new(&bias.map, attention.scores()))
    });
    let operands = &call.inputs[attention.bias_operands()];
    let bias_bytes = Bytes(bias.map_or(vec![0; 8], |bias| bias.bytes(operands)));
    let mut problem = Problem::new(attention, call);
    (problem.notes, problem.tickets, problem.signals) = (notes, plan.tickets, plan.signals);
    for &pass in passes {
        let (entry, grid) =
            tiling::choose(plan, attention, call.inputs[0].dtype, pass, &mut problem);
        plan.launch(entry.with_bias(bias), grid, &[&problem, &bias_bytes]);
    }
}

fn keep(plan: &mut Commands, attention: &Attention, call: &Call) {
    let blocks = attention.scores().numel().div_ceil(THREADS);
    let grid = Grid::new(blocks.min(32 * plan.card.multiprocessors), THREADS);
    let problem = Problem::new(attention, call);
    plan.launch(
        entry!(KEEP, attention_keep<ANY_TYPE>),
        grid,
        &[&problem, &call.outputs[0].address],
    );
}

fn spans(plan: &mut Commands, spec: &Spans, call: &Call) {
    let each = if spec.documents {
        spec.keys.div_ceil(THREADS)
    } else {
        1
    };
    let [padding, documents] =
        [Role::Padding, Role::Documents].map(|role| address(call.input(role)));
    plan.launch(
        entry!(SPANS, attention_spans<ANY_TYPE>),
        Grid::new(spec.batch * each, THREADS),
        &[
            &padding,
            &documents,
            &call.outputs[0].address,
            &(spec.keys as u32),
        ],
    );
}
