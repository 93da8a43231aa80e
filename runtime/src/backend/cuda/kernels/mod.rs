//! Our own kernels, and the way to attention's and convolution's. Each `.rs` file launches the CUDA file of its name.

/// `launch!(plan, entry, grid; parameters..)`, where the parameters may be read from the plan.
macro_rules! launch {
    ($plan:expr, $entry:expr, $grid:expr; $($parameter:expr),+) => {
        $plan.launch($entry, $grid, &[$(&{ $parameter }),+])
    };
}

pub(super) mod cancel;
pub(super) mod delay;
mod foreign;
pub(super) mod geometry;
mod grouped;
mod lookup;
mod loss;
mod map;
pub(super) mod matmul;
mod measure;
mod norm;
mod quantize;
mod resample;
mod running_sum;
mod sort;
mod square_sum;
mod unpack;

use super::{attention, card::Card, commands::Commands, convolution};
use crate::{backend::Call, kernel::Kernel};

/// What `plan` takes from the call's workspace.
pub(super) fn workspace(card: &Card, call: &Call) -> usize {
    if let Kernel::Fused(fused) = &call.kernel {
        return map::workspace(card, fused);
    }
    let mut counted = Commands::new(*card);
    plan(&mut counted, call);
    counted.scratch_used()
}

pub(super) fn plan(plan: &mut Commands, call: &Call) {
    match &call.kernel {
        Kernel::Fused(fused) => map::plan(plan, fused, call),
        Kernel::ScatterAdd(lookup) => lookup::scatter_add(plan, lookup, call),
        Kernel::ScatterReduce(how, lookup) => lookup::scatter_reduce(plan, *how, lookup, call),
        Kernel::Sort(sort) => sort::plan(plan, sort, call),
        &Kernel::RunningSum { rows, width } => running_sum::plan(plan, [rows, width], call),
        Kernel::Matmul(product) => matmul::plan(plan, product, call),
        Kernel::Grouped(spec) => grouped::plan(plan, spec, call),
        Kernel::Quantize(spec) => quantize::plan(plan, spec, call),
        Kernel::Convolution(spec) => convolution::plan(plan, spec, call),
        Kernel::Resample(spec) => resample::plan(plan, spec, call),
        Kernel::CrossEntropy(loss) | Kernel::CrossEntropyWithGrad(loss) => {
            loss::cross_entropy(plan, loss, call)
        }
        Kernel::CrossEntropyGrad(loss) => loss::cross_entropy_grad(plan, loss, call),
        Kernel::Norm(norm) => norm::forward(plan, norm, call),
        Kernel::NormGrad { norm, .. } => norm::backward(plan, norm, call),
        Kernel::Collective(_) => unreachable!("the queue runs collectives"),
        Kernel::Measure { pieces } => measure::plan(plan, *pieces, call),
        Kernel::SquareSum => square_sum::plan(plan, call),
        Kernel::Unpack(packed) => unpack::plan(plan, packed, call),
        Kernel::Transfer => {
            let (from, to) = (call.inputs[0], call.outputs[0]);
            // SAFETY: a plan is issued with the context current, on the terms of its calls.
            plan.enqueue(move |own| unsafe {
                own.copy(to.address, from.address, from.bytes(), own.stream)
            })
        }
        Kernel::Check(check) => cancel::check(plan, *check, call),
        Kernel::Cancellation => cancel::cancellation(plan, call),
        Kernel::Foreign(kernel) => foreign::plan(plan, kernel, call),
        Kernel::Attention(_)
        | Kernel::AttentionGrad(_)
        | Kernel::AttentionBiasGrad(..)
        | Kernel::AttentionSpans(_)
        | Kernel::AttentionKeep(_) => attention::plan_ours(plan, call),
    }
}
