//! Convolutions in cuDNN's terms.

use super::uses_tensor_cores;
use crate::{
    backend::{
        Call,
        cuda::{
            card::Card,
            commands::Commands,
            cudnn::{
                Cudnn, Note, Request,
                graph::{DataType, OpGraph, Operator, Storage, Tensor},
            },
        },
    },
    dtype::DType,
    kernel::{Convolution, Side, Sweep},
    settings::{DETERMINISTIC, WITHOUT_CUDNN},
};

/// A shape that comes this often outside a captured step is likely to go on coming.
const SIGHTINGS: usize = 4;

const MIB: usize = 1 << 20;

/// cuDNN's tensor-core engines leave most of a tile empty for an image with only so many channels.
const FEW_CHANNELS: usize = 8;

fn is_faster_as_ours(card: &Card, spec: &Convolution, dtype: DType) -> bool {
    spec.groups == 1
        && spec.depth <= FEW_CHANNELS
        && match spec.gives {
            Side::Y => uses_tensor_cores(card, spec, dtype),
            Side::W => spec.tf32 && card.is_ampere_or_later(),
            Side::X => false,
        }
}

/// On an H200, cuDNN 9 never returned from such a convolution in three dimensions.
fn is_strided_and_dilated(spec: &Convolution) -> bool {
    spec.sweeps.iter().any(|sweep| sweep.stride > 1)
        && spec.sweeps.iter().any(|sweep| sweep.dilation > 1)
}

fn suits(card: &Card, spec: &Convolution, dtype: DType) -> bool {
    let has_elements = |side| spec.len(side) > 0;
    [Side::X, Side::W, Side::Y].into_iter().all(has_elements)
        && (spec.sweeps.iter()).all(|sweep| sweep.places == sweep.whole_places())
        && !is_faster_as_ours(card, spec, dtype)
        && !is_strided_and_dilated(spec)
        // Which engine it picks, and so a result's last bits, would depend on what came before.
        && !*DETERMINISTIC
        && !*WITHOUT_CUDNN
}

/// The most scratch bytes that cuDNN is allowed. This does not load it.
pub(super) fn workspace(card: &Card, spec: &Convolution, call: &Call) -> usize {
    let dtype = call.inputs[0].dtype;
    if !suits(card, spec, dtype) {
        return 0;
    }
    let [x, w, y] = [Side::X, Side::W, Side::Y].map(|side| spec.len(side) * dtype.size());
    // Tensor cores work channels last, and want room only for partial sums. The other engines
    // want copies with the channels first.
    let most = if uses_tensor_cores(card, spec, dtype) {
        64 * MIB
    } else {
        512 * MIB
    };
    (2 * (x + y) + 8 * w + MIB / 4)
        .min(most)
        .next_multiple_of(256)
}

/// Whether cuDNN takes the call. `recurring` says that it is about to be captured.
pub(in crate::backend::cuda) fn offer(
    cudnn: &mut Cudnn,
    commands: &mut Commands,
    spec: &Convolution,
    call: &Call,
    recurring: bool,
) -> bool {
    let (card, dtype) = (commands.card, call.inputs[0].dtype);
    let request = Request {
        sightings: if recurring { 1 } else { SIGHTINGS },
        workspace: workspace(&card, spec, call),
        graph: &|_| Ok(graph(&card, spec, dtype)),
    };
    suits(&card, spec, dtype) && cudnn.take(commands, call, request)
}

fn graph(card: &Card, spec: &Convolution, dtype: DType) -> OpGraph {
    let unwanted: &[Note] = match uses_tensor_cores(card, spec, dtype) {
        true => &[Note::NarrowsSums, Note::NarrowsInputs],
        false => &[Note::NarrowsSums, Note::NarrowsInputs, Note::TensorCores],
    };
    let mut graph = OpGraph {
        unwanted,
        ..OpGraph::default()
    };
    // It has two spatial dimensions or three.
    let dims = if spec.sweeps[0] == Sweep::NONE { 2 } else { 3 };
    let tensor = |side, storage| {
        let [outer, a, b, c, channels] = spec.sizes(side);
        let strides = [a * b * c, b * c, c, 1].map(|pixels| pixels * channels);
        let order = |[outer, a, b, c]: [usize; 4], channels| {
            let spatial = [a, b, c].into_iter().skip(3 - dims);
            [outer, channels].into_iter().chain(spatial).collect()
        };
        Tensor {
            dims: order([outer, a, b, c], channels),
            strides: order(strides, 1),
            dtype: match dtype {
                DType::Bf16 => DataType::Bf16,
                DType::F32 => DataType::F32,
                DType::F64 => DataType::F64,
                _ => {
                    unreachable!("it takes floats")
                }
            },
            storage,
        }
    };
    let inputs = [0, 1].map(|index| {
        graph.tensor(tensor(
            spec.operands()[index],
            Storage::Input { index, offset: 0 },
        ))
    });
    let output = tensor(
        spec.gives,
        Storage::Output {
            index: 0,
            offset: 0,
        },
    );
    graph.apply(Operator::Convolution(*spec), &inputs, output);
    graph
}
