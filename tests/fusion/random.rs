//! Random programs of views, gathers, reductions, dropout and writes, against the naive evaluator.

use stepscope::prelude::*;

use crate::{
    common::{are_close, values},
    naive::Array,
    programs::{DROPOUT, Dice, Op, Program, tensor},
};

on_both_devices!(random_programs_match_the_naive_evaluator);

/// The factors that a program's dropouts draw, each taken by itself.
#[train_step(call)]
fn masks(device: &Device, program: &Program) -> Result<Vec<Array>> {
    let mut masks = Vec::new();
    for (op, shape) in program.ops.iter().zip(&program.shapes) {
        if let Op::Dropout(_) = op {
            let elements = step
                .input(Tensor::ones(shape).to(device)?)
                .dropout(DROPOUT)
                .to_vec()?;
            let shape = shape.clone();
            masks.push(Array { shape, elements });
        }
    }
    Ok(masks)
}

fn evaluate(ops: &[Op], masks: &[Array]) -> Vec<Array> {
    let (mut values, mut masks) = (Vec::new(), masks.iter());
    for op in ops {
        values.push(op.naive(&values, &mut |_| masks.next().unwrap().clone()));
    }
    values
}

/// What is asked of a program.
struct Wanted {
    /// The values that leave the step.
    kept: Vec<usize>,
    /// A value for the buffer, which holds the first input.
    assigned: Option<usize>,
    /// If there is a loss: the last value's weights in it.
    weights: Option<Array>,
}

/// Gives the kept values, and the gradient of each input after the first.
#[train_step(call)]
fn run(
    program: &Program,
    wanted: &Wanted,
    buffer: &Buffer,
    params: &[Param],
) -> Result<(Vec<Tensor>, Vec<Option<Tensor>>)> {
    let (mut values, mut inputs) = (vec![step.buffer(buffer)], params.iter());
    for op in &program.ops[1..] {
        values.push(match op {
            Op::Input(_) => step.param(inputs.next().unwrap()),
            op => op.record(&values),
        });
    }
    if let Some(value) = wanted.assigned {
        step.assign(buffer, &values[value]);
    }
    let mut gradients = Vec::new();
    if let Some(weights) = &wanted.weights {
        let anchor = step.param(&params[params.len() - 1]);
        let grads =
            ((&values[values.len() - 1] * tensor(weights, DType::F64)).sum() + anchor).backward();
        gradients.extend(
            params
                .iter()
                .map(|param| grads.of(param).map(|gradient| gradient.detach())),
        );
    }
    Ok((
        wanted
            .kept
            .iter()
            .map(|value| values[*value].detach())
            .collect(),
        gradients,
    ))
}

fn check(device: &Device, seed: u64) -> Result<()> {
    let (dtype, tolerance) =
        [(DType::F64, 1e-10), (DType::F32, 1e-4), (DType::Bf16, 0.06)][seed as usize % 3];
    let (program, mut dice) = (Program::new(seed, dtype), Dice(!seed));
    let last = program.ops.len() - 1;
    let alike =
        Vec::from_iter((0..=last).filter(|value| program.shapes[*value] == program.shapes[0]));
    let wanted = Wanted {
        kept: Vec::from_iter(
            (0..=last)
                .filter(|value| *value == last && !seed.is_multiple_of(5) || dice.below(8) == 0),
        ),
        assigned: (dice.below(2) == 0).then(|| dice.pick(&alike)),
        weights: (dtype == DType::F64).then(|| dice.array(&program.shapes[last], 64)),
    };
    let mut inputs = program.ops.iter().filter_map(|op| match op {
        Op::Input(array) => Some(tensor(array, dtype).to(device)),
        _ => None,
    });
    let buffer = Buffer::new(inputs.next().unwrap()?);
    let anchor = Tensor::scalar(0.0).to(device);
    let params = inputs
        .chain([anchor])
        .map(|input| input.map(Param::new))
        .collect::<Result<Vec<_>>>()?;
    device.seed(seed);
    let masks = masks(device, &program)?;
    device.seed(seed);
    let (kept, gradients) = run(&program, &wanted, &buffer, &params)?;

    let expected = evaluate(&program.ops, &masks);
    // Rounding errors are as large as the largest value on the way.
    let scale = expected
        .iter()
        .flat_map(|array| &array.elements)
        .fold(1.0, |most, x| x.abs().max(most));
    assert!(scale < f64::INFINITY, "program {seed} would pass any value");
    let stored = buffer.snapshot();
    for (tensor, value) in kept
        .iter()
        .zip(&wanted.kept)
        .chain([(&stored, &wanted.assigned.unwrap_or(0))])
    {
        let is_right = tensor.shape() == expected[*value].shape
            && are_close(
                &values(tensor),
                &expected[*value].elements,
                tolerance * scale,
            );
        assert!(is_right, "value {value} of program {seed} is wrong");
    }
    let Some(weights) = &wanted.weights else {
        return Ok(());
    };
    // The slope in one random direction, against finite differences.
    const NUDGE: f64 = 1e-9;
    let (mut nudged, mut slope) = ([program.ops.clone(), program.ops.clone()], 0.0);
    let places = (1..=last).filter(|value| matches!(program.ops[*value], Op::Input(_)));
    for (value, gradient) in places.zip(gradients) {
        let direction = dice.array(&program.shapes[value], 64);
        let gradient = gradient.iter().flat_map(values);
        slope += gradient
            .zip(&direction.elements)
            .map(|(a, b)| a * b)
            .sum::<f64>();
        for (ops, sign) in nudged.iter_mut().zip([1.0, -1.0]) {
            ops[value] =
                Op::Input(expected[value].zip(&direction, |x, way| x + sign * NUDGE * way));
        }
    }
    let [above, below] = nudged.map(|ops| evaluate(&ops, &masks).remove(last));
    let change = above.zip(&below, |a, b| a - b).zip(weights, |a, b| a * b);
    let difference = change.elements.iter().sum::<f64>() / (2.0 * NUDGE);
    let allowed = 1e-5 * scale * (weights.elements.len() as f64).sqrt();
    assert!(
        are_close(&[slope], &[difference], allowed),
        "program {seed} has the slope {slope}, not {difference}"
    );
    Ok(())
}

fn random_programs_match_the_naive_evaluator(device: &Device) -> Result<()> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().unwrap());
    // A GPU spends most of its time compiling.
    let count =
        number("STEPSCOPE_TEST_PROGRAMS").unwrap_or(if device.is_cuda() { 64 } else { 480 });
    let first = number("STEPSCOPE_TEST_SEED").unwrap_or(0);
    (first..first + count).try_for_each(|seed| check(device, seed))
}
