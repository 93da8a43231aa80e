//! Each case's first three derivatives against finite differences in f64, and its results and
//! gradients in narrower floats against f64.
//!
//! A family's cases share one step, so that a GPU compiles their kernels together.

use stepscope::prelude::*;

use crate::{
    cases::{self, Case, Outcome, as_params, weights},
    common::{are_close, values},
    inputs::Inputs,
};

const ORDERS: usize = 3;
const NUDGE: f64 = 1e-6;

fn smooth_sets(cases: &[Case]) -> impl Iterator<Item = (&Case, &Inputs)> {
    let sets = cases
        .iter()
        .flat_map(|case| case.inputs.iter().map(move |inputs| (case, inputs)));
    sets.filter(|(_, inputs)| inputs.smooth)
}

fn map_floats(tensors: &[Tensor], change: impl Fn(usize, &Tensor) -> Tensor) -> Vec<Tensor> {
    let each = |(i, x): (usize, &Tensor)| {
        if x.dtype().is_float() {
            change(i, x)
        } else {
            x.clone()
        }
    };
    tensors.iter().enumerate().map(each).collect()
}

fn direction(operand: usize, shape: &[usize]) -> Tensor {
    weights(shape, operand + 1)
}

fn along_direction<'s>(grads: &Grads<'s>, params: &[Param]) -> Var<'s> {
    let mut slope = grads.step().scalar(0).to_dtype(DType::F64);
    for (operand, param) in params.iter().enumerate() {
        if let Some(grad) = grads.of(param) {
            assert_eq!((grad.shape(), grad.dtype()), (param.shape(), param.dtype()));
            slope += (grad * direction(operand, param.shape())).sum();
        }
    }
    slope
}

/// A loss, its derivatives along one direction, and last the first of them again by `backward`.
fn derivatives(step: &Step, case: &Case, params: &[Param], orders: usize) -> Tensor {
    let result = case.apply(step, params).to_dtype(DType::F64);
    // The square makes the gradient that enters the op depend on the operands too.
    let mut loss = ((&result + weights(result.shape(), 0)).sqr() * 0.25).sum();
    for param in params {
        loss += step.param(param).to_dtype(DType::F64).sum() * 0.0;
    }
    let mut chain = vec![loss];
    for order in 0..orders {
        chain.push(along_direction(&chain[order].grads(params), params));
    }
    chain.push(along_direction(&chain[0].backward(), params));
    Var::stack(&chain, 0).detach()
}

fn differentiable_sets(cases: &[Case]) -> impl Iterator<Item = (&Case, &Inputs)> {
    smooth_sets(cases).filter(|(_, inputs)| inputs.tensors.iter().any(|x| x.dtype().is_float()))
}

#[train_step(call)]
fn differentiate(
    cases: &[Case],
    nudge: f64,
    orders: usize,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (case, inputs) in differentiable_sets(cases) {
        let nudged = map_floats(&inputs.tensors, |i, x| x + direction(i, x.shape()) * nudge);
        results.push(derivatives(
            step,
            case,
            &as_params(&nudged, device)?,
            orders,
        ));
    }
    Ok(results)
}

fn wrong_derivatives(cases: &[Case], device: &Device) -> Result<Vec<String>> {
    let nearby = |nudge| differentiate(cases, nudge, ORDERS - 1, &Device::cpu());
    let points = [
        nearby(-NUDGE)?,
        differentiate(cases, 0.0, ORDERS, device)?,
        nearby(NUDGE)?,
    ];
    let mut wrong = Vec::new();
    for (set, (case, inputs)) in differentiable_sets(cases).enumerate() {
        let [below, here, above] = points.each_ref().map(|point| values(&point[set]));
        let name = case.describe(inputs);
        let slope = |order: usize| (above[order] - below[order]) / (2.0 * NUDGE);
        let expected = Vec::from_iter((0..ORDERS).chain([0]).map(slope));
        if !are_close(&here[1..], &expected, 2e-5) {
            wrong.push(format!(
                "{name}: derivatives {:?}, not {expected:?}",
                &here[1..]
            ));
        }
    }
    Ok(wrong)
}

/// Every type gets the same numbers, so that all take the same side of any kink.
#[train_step(call)]
fn outcomes(cases: &[Case], dtype: DType, device: &Device) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    for (case, inputs) in smooth_sets(cases) {
        let rounded = map_floats(&inputs.tensors, |_, x| {
            x.to_dtype(DType::Bf16).to_dtype(dtype)
        });
        outcomes.push(case.outcome(step, &as_params(&rounded, device)?));
    }
    Ok(outcomes)
}

/// Rounding errors are relative to the largest terms of a sum, not to what is left of them.
fn is_near(actual: &Tensor, expected: &Tensor, tolerance: f64) -> bool {
    let scale = values(expected)
        .iter()
        .fold(1.0, |most, x| x.abs().max(most));
    let scaled = |x| Vec::from_iter(values(x).iter().map(|x| x / scale));
    actual.shape() == expected.shape() && are_close(&scaled(actual), &scaled(expected), tolerance)
}

fn wrong_roundings(cases: &[Case], device: &Device) -> Result<Vec<String>> {
    let (exact, mut wrong) = (outcomes(cases, DType::F64, &Device::cpu())?, Vec::new());
    for (dtype, precision, tolerance) in [
        (DType::F64, Precision::F32, 1e-11),
        (DType::F32, Precision::F32, 2e-5),
        (DType::Bf16, Precision::F32, 4e-2),
        (DType::F32, Precision::Bf16, 4e-2),
    ] {
        if dtype == DType::F64 && !device.is_cuda() {
            continue;
        }
        device.set_precision(precision);
        let narrow = outcomes(cases, dtype, device);
        device.set_precision(Precision::F32);
        for (((case, inputs), narrow), exact) in smooth_sets(cases).zip(narrow?).zip(&exact) {
            let mut pairs = vec![(Some(&narrow.result), Some(&exact.result))];
            let gradients = narrow.gradients.iter().zip(&exact.gradients);
            pairs.extend(gradients.map(|(narrow, exact)| (narrow.as_ref(), exact.as_ref())));
            let agrees = |pair: &(_, _)| match *pair {
                (Some(narrow), Some(exact)) => is_near(narrow, exact, tolerance),
                (narrow, exact) => narrow.is_none() && exact.is_none(),
            };
            if let Some(part) = pairs.iter().position(|pair| !agrees(pair)) {
                let [narrow, exact] = [pairs[part].0, pairs[part].1].map(|x| x.map(values));
                let name = case.describe(inputs);
                wrong.push(format!(
                    "{name} as {dtype} in {precision:?}, part {part}: {narrow:?}, not {exact:?}"
                ));
            }
        }
    }
    Ok(wrong)
}

macro_rules! families {
    ($($family:ident),*) => {
        $(fn $family(device: &Device) -> Result<()> {
            let cases = cases::$family::cases();
            let wrong = [wrong_derivatives(&cases, device)?, wrong_roundings(&cases, device)?].concat();
            assert!(wrong.is_empty(), "{}", wrong.join("\n"));
            Ok(())
        })*
        on_both_devices!($($family),*);
    };
}
families!(
    elementwise,
    indices,
    layers,
    losses,
    reductions,
    shapes,
    spatial
);
