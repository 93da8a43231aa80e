//! Convolutions, pools and resizes of seeded random geometries, against PyTorch.

use serde_json::{Value, json};
use stepscope::prelude::*;

use crate::{
    cases::{as_params, weights},
    common::alone,
    inputs::{indices, real},
    pytorch::{encode, judge},
};

type Expression = dyn for<'s> Fn(&[Var<'s>]) -> Var<'s>;

struct Geometry {
    tensors: Vec<Tensor>,
    ours: Box<Expression>,
    /// Of `x` and `w`, in f64.
    pytorch: String,
}

fn below(bound: usize) -> usize {
    indices(bound, &[]).to_vec::<i64>().unwrap()[0] as usize
}

fn one_of<T: Copy>(choices: &[T]) -> T {
    choices[below(choices.len())]
}

/// Small integers, whose products and sums every precision holds exactly.
fn whole(shape: &[usize], dtype: DType) -> Tensor {
    (indices(5, shape) - 2).to_dtype(dtype)
}

fn convolution(dtype: DType) -> Geometry {
    let (dims, transposed) = (1 + below(3), below(3) == 0);
    let each = |choices: &[usize]| Vec::from_iter((0..dims).map(|_| one_of(choices)));
    let (groups, channels) = match below(6) {
        0 => (one_of(&[3, 24, 100]), [1, one_of(&[1, 1, 2])]),
        1 => (one_of(&[2, 3]), [one_of(&[2, 4, 16]), one_of(&[3, 4, 16])]),
        _ => (
            1,
            [one_of(&[1, 3, 8, 20, 72]), one_of(&[1, 5, 16, 68, 128])],
        ),
    };
    let is_plain = below(4) == 0;
    let kernel = each([&[1, 3, 4, 7][..], &[1, 2, 3, 5], &[1, 2, 3]][dims - 1]);
    let stride = if is_plain {
        kernel.clone()
    } else {
        each(&[1, 1, 2, 3])
    };
    let dilation = each(if is_plain { &[1] } else { &[1, 1, 2, 3] });
    let padding = each(if is_plain { &[0] } else { &[0, 1, 1, 2] });
    let spans = kernel
        .iter()
        .zip(&dilation)
        .map(|(taps, step)| (taps - 1) * step + 1);
    let sizes = Vec::from_iter(spans.zip(&padding).map(|(span, padding)| {
        let least = if transposed {
            1 + 2 * padding
        } else {
            span.saturating_sub(2 * padding).max(1)
        };
        least + below([70, 9, 3][dims - 1])
    }));
    let [inputs, outputs] = channels;
    let filters = match transposed {
        true => [groups * inputs, outputs],
        false => [groups * outputs, inputs],
    };
    let shapes = [
        [&[1 + below(3), groups * inputs], &sizes[..]].concat(),
        [&filters, &kernel[..]].concat(),
    ];
    let extra = Vec::from_iter(stride.iter().zip(&dilation).map(|(a, b)| below(*a.max(b))));
    let pytorch = match transposed {
        true => format!(
            "F.conv_transpose{dims}d(x, w, None, {stride:?}, {padding:?}, {extra:?}, {groups}, {dilation:?})"
        ),
        false => {
            format!("F.conv{dims}d(x, w, None, {stride:?}, {padding:?}, {dilation:?}, {groups})")
        }
    };
    let options = Conv::new()
        .stride(stride)
        .padding(padding)
        .dilation(dilation)
        .groups(groups);
    let back = options.output_padding(extra);
    Geometry {
        tensors: shapes.iter().map(|shape| whole(shape, dtype)).collect(),
        ours: Box::new(move |v| match (dims, transposed) {
            (1, false) => v[0].conv1d(&v[1], options),
            (2, false) => v[0].conv2d(&v[1], options),
            (_, false) => v[0].conv3d(&v[1], options),
            (1, true) => v[0].conv_transpose1d(&v[1], back),
            (2, true) => v[0].conv_transpose2d(&v[1], back),
            (_, true) => v[0].conv_transpose3d(&v[1], back),
        }),
        pytorch,
    }
}

/// It follows a convolution, so that it runs channels last, unless that has a single channel.
/// A long one's tables repeat.
fn resampling(dtype: DType, is_long: bool) -> Geometry {
    type Op = Box<dyn for<'s> Fn(&Var<'s>) -> Var<'s>>;
    let both = |bound: usize| [1 + below(bound), 1 + below(bound)];
    let (size, stride, mut sizes) = (both(4), both(3), both(20));
    let [height, mut width] = both(9).map(|size| size + 7);
    if is_long {
        let periods = 300 + below(50);
        (width, sizes[1]) = (periods * (3 + below(3)), periods * (1 + below(8)) - 1);
    }
    let (padding, ceil) = (
        size.map(|size| below(size / 2 + 1)),
        one_of(&["False", "True"]),
    );
    let pool = Pool::new(size).stride(stride).padding(padding);
    let pool = if ceil == "True" {
        pool.ceil_mode()
    } else {
        pool
    };
    let (dilation, window) = (both(2), format!("{size:?}, {stride:?}, {padding:?}"));
    let (mode, name) = one_of(&[
        (Interpolation::Nearest, "'nearest'"),
        (Interpolation::Linear, "'bilinear'"),
        (Interpolation::CubicAligned, "'bicubic', align_corners=True"),
        (
            Interpolation::LinearAntialiased,
            "'bilinear', antialias=True",
        ),
        (Interpolation::CubicAntialiased, "'bicubic', antialias=True"),
    ]);
    let (ours, pytorch): (Op, _) = match below(6) {
        0 | 1 => (
            Box::new(move |y| y.max_pool2d(pool.dilation(dilation))),
            format!("F.max_pool2d(y, {window}, {dilation:?}, {ceil})"),
        ),
        2 => (
            Box::new(move |y| y.avg_pool2d(pool.exclude_padding())),
            format!("F.avg_pool2d(y, {window}, {ceil}, False)"),
        ),
        3 => (
            Box::new(move |y| y.adaptive_avg_pool2d(sizes)),
            format!("F.adaptive_avg_pool2d(y, {sizes:?})"),
        ),
        _ => (
            Box::new(move |y| y.interpolate(sizes.map(|size| size + 1), mode)),
            format!(
                "F.interpolate(y, {:?}, mode={name})",
                sizes.map(|size| size + 1)
            ),
        ),
    };
    let channels = one_of(if is_long { &[1] } else { &[1, 3, 8, 24] });
    Geometry {
        tensors: vec![
            whole(&[2 - usize::from(is_long), 1, height, width], dtype),
            real(&[channels, 1, 1, 1]).sign().to_dtype(dtype),
        ],
        ours: Box::new(move |v| ours(&v[0].conv2d(&v[1], Conv::new()))),
        pytorch: format!("(lambda y: {pytorch})(F.conv2d(x, w))"),
    }
}

/// Each one's result, and then its gradients.
#[train_step(call)]
fn outcomes(all: &[Geometry], params: &[Vec<Param>]) -> Vec<Vec<Tensor>> {
    let mut outcomes = Vec::new();
    for (geometry, params) in all.iter().zip(params) {
        let operands = Vec::from_iter(params.iter().map(|param| step.param(param)));
        let result = (geometry.ours)(&operands);
        let grads = (result.to_dtype(DType::F64) * weights(result.shape(), 0))
            .sum()
            .backward();
        let gradients = params.iter().map(|param| grads.of(param).unwrap().detach());
        outcomes.push([result.detach()].into_iter().chain(gradients).collect());
    }
    outcomes
}

/// On a GPU the first step has our own kernels, and the last cuDNN's if it is installed.
fn records(device: &Device, all: &[Geometry]) -> Result<Vec<Value>> {
    let params = all
        .iter()
        .map(|geometry| as_params(&geometry.tensors, device));
    let params = params.collect::<Result<Vec<_>>>()?;
    let mut runs =
        Vec::from_iter((0..if device.is_cuda() { 5 } else { 1 }).map(|_| outcomes(all, &params)));
    runs.drain(1..runs.len().max(2) - 1);
    let record = |(run, (geometry, outcome)): (usize, (&Geometry, &Vec<Tensor>))| {
        let shapes = Vec::from_iter(geometry.tensors.iter().map(Tensor::shape));
        json!({
            "name": format!("{} of {} {shapes:?} in run {run}", geometry.pytorch, outcome[0].dtype()),
            "expression": format!("(lambda x, w: {})(x.double(), w.double()).to(x.dtype)", geometry.pytorch),
            "operands": ["x", "w"],
            "inputs": Vec::from_iter(geometry.tensors.iter().map(encode)),
            "smooth": true,
            "result": encode(&outcome[0]),
            "weights": encode(&weights(outcome[0].shape(), 0)),
            "gradients": Vec::from_iter(outcome[1..].iter().map(encode)),
        })
    };
    let each = runs.iter().enumerate();
    Ok(each
        .flat_map(|(run, outcomes)| all.iter().zip(outcomes).map(move |pair| (run, pair)))
        .map(record)
        .collect())
}

fn match_pytorch(device: &Device) -> Result<()> {
    let mut all = Vec::new();
    for (dtype, precision) in [
        (DType::F64, Precision::F32),
        (DType::F32, Precision::F32),
        (DType::F32, Precision::Tf32),
        (DType::Bf16, Precision::F32),
    ] {
        device.set_precision(precision);
        let mut geometries = Vec::from_iter((0..24).map(|_| convolution(dtype)));
        // Their gradients are sums of fractions, which a narrower type would round.
        if dtype == DType::F64 {
            geometries.extend((0..45).map(|i| resampling(dtype, i >= 30)));
        }
        all.extend(records(device, &geometries)?);
    }
    device.set_precision(Precision::F32);
    judge("ops", all);
    Ok(())
}

#[test]
#[ignore = "needs PyTorch"]
fn match_pytorch_on_the_cpu() -> Result<()> {
    let _alone = alone();
    match_pytorch(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU and PyTorch"]
fn match_pytorch_on_a_gpu() -> Result<()> {
    let _alone = alone();
    match_pytorch(&Device::cuda(0)?)
}
