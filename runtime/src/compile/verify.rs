//! What every pass may assume of a program, and must leave true.

use super::{Fate, Program, Source};
use crate::{
    graph::{Primitive, ValueRef, Work},
    kernel::{Effect, Instruction, Kernel, Map, Op, Port},
};

type Checked = Result<(), String>;

fn require(holds: bool, flaw: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(flaw()) }
}

/// Gives the first flaw.
pub(super) fn verify(program: &Program) -> Checked {
    let mut known = Vec::from_iter(
        program
            .slots
            .iter()
            .map(|slot| slot.source != Source::Computed),
    );
    let mut has_changed = false;
    for (position, work) in program.works.iter().enumerate() {
        let is_too_late = has_changed && matches!(work.effect(), Effect::Checks | Effect::Decides);
        require(!is_too_late, || {
            format!(
                "work {position} ({}) may cancel a change that has been made",
                work.name()
            )
        })?;
        has_changed |= work.effect() == Effect::Changes;
        let checked = order(program, work, &mut known).and_then(|()| shapes(work));
        checked.map_err(|flaw| format!("work {position} ({}) {flaw}", work.name()))?;
    }
    let mut slots = program.slots.iter().zip(known);
    match slots.position(|(slot, known)| slot.fate >= Fate::Held && !known) {
        Some(slot) => Err(format!(
            "nothing computes %{slot}, which must outlast the program"
        )),
        None => Ok(()),
    }
}

/// Each value is computed once, before it is read, and has one size.
fn order(program: &Program, work: &Work, known: &mut [bool]) -> Checked {
    for ValueRef { value, meta } in work.inputs.iter().chain(&work.outputs) {
        let bytes = program.slots.get(*value as usize).map(|slot| slot.bytes);
        require(bytes == Some(meta.bytes()), || {
            format!("takes %{value} for {meta:?}")
        })?;
    }
    for ValueRef { value, .. } in &work.inputs {
        require(known[*value as usize], || {
            format!("reads %{value} before it is computed")
        })?;
    }
    for ValueRef { value, .. } in &work.outputs {
        let was_known = std::mem::replace(&mut known[*value as usize], true);
        require(!was_known, || format!("computes %{value} again"))?;
    }
    Ok(())
}

fn shapes(work: &Work) -> Checked {
    let kernel = match &work.primitive {
        Primitive::Kernel(kernel) => kernel,
        Primitive::Scalar(_) => return broadcasts(work),
        _ => return Ok(()),
    };
    if let Kernel::Fused(fused) = kernel {
        fused
            .maps
            .iter()
            .try_for_each(|map| stays_inside(map, &work.inputs, &work.outputs))?;
    }
    if let Some(spec) = kernel.attention()
        && let (Some(bias), Some(operands)) = (&spec.bias, work.inputs.get(spec.bias_operands()))
    {
        stays_inside(&bias.map, operands, &[])?;
    }
    let signature = kernel.signature();
    let (inputs, outputs) = (work.inputs.len(), work.outputs.len());
    let inputs_fit = inputs == signature.inputs.len()
        || signature.is_variadic && inputs > signature.inputs.len();
    require(inputs_fit && outputs == signature.outputs.len(), || {
        format!("has {inputs} inputs and {outputs} outputs")
    })?;
    let ports = (signature.inputs.iter().zip(&work.inputs))
        .chain(signature.outputs.iter().zip(&work.outputs));
    for (Port { role, len, .. }, ValueRef { meta, .. }) in ports {
        let fits = len.is_none_or(|len| len == meta.shape.numel());
        require(fits, || format!("has {meta:?} as its {role:?}"))?;
    }
    if let Kernel::Matmul(product) = kernel {
        let sides = product.factors().into_iter().zip(&signature.inputs);
        for (((factor, sizes), port), ValueRef { meta, .. }) in sides.zip(&work.inputs) {
            let fits = factor.reach(sizes) <= meta.shape.numel();
            require(fits, || format!("has {meta:?} as its {:?}", port.role))?;
        }
    }
    signature.in_place().try_for_each(|(input, output)| {
        let (from, to) = (work.inputs[input].meta, work.outputs[output].meta);
        let fits = from.dtype == to.dtype && from.bytes() == to.bytes();
        require(fits, || format!("turns {from:?} into {to:?} in place"))
    })
}

/// Registers are set before they are read, and each access leads into an operand of its type.
fn stays_inside(Map { domain, code }: &Map, inputs: &[ValueRef], outputs: &[ValueRef]) -> Checked {
    let is_ordered =
        code.is_sorted_by_key(Instruction::is_store) && code.len() <= Map::MAX_INSTRUCTIONS;
    require(is_ordered, || "is too long, or stores too early".into())?;
    for (position, step) in code.iter().enumerate() {
        require(
            step.args.iter().all(|arg| usize::from(*arg) < position),
            || format!("reads a later register in instruction {position}"),
        )?;
        let (operand, access) = match (step.op, &step.access) {
            (Op::Load(input), Some(access)) => (inputs[input as usize].meta, access),
            (Op::Store(output), Some(access)) => (outputs[output as usize].meta, access),
            _ => continue,
        };
        let indices = step.index().map(|index| match code[usize::from(index)].op {
            Op::Checked { bound, .. } => (0..bound, access.index_stride),
            _ => (0..usize::MAX >> 32, access.index_stride),
        });
        let ranges = (0..domain.rank()).map(|dim| (access.range(dim, domain), access.strides[dim]));
        let (mut least, mut most) = (access.offset, access.offset);
        for (range, stride) in ranges.chain(indices) {
            let ends = [
                range.start as isize * stride,
                (range.end as isize - 1) * stride,
            ];
            (least, most) = (least + ends[0].min(ends[1]), most + ends[0].max(ends[1]));
        }
        let fits = least >= 0 && most < operand.shape.numel() as isize || domain.numel() == 0;
        require(fits && step.dtype == operand.dtype, || {
            format!("reaches {least}..={most} of {operand:?} as {}", step.dtype)
        })?;
    }
    Ok(())
}

fn broadcasts(work: &Work) -> Checked {
    let domain = work.outputs[0].meta.shape;
    work.inputs.iter().try_for_each(|ValueRef { meta, .. }| {
        let fits = meta
            .shape
            .broadcast(&domain)
            .is_some_and(|joint| joint.numel() == domain.numel());
        require(fits, || format!("spreads {meta:?} over {domain:?}"))
    })
}

#[cfg(test)]
mod tests {
    use std::panic::Location;

    use smallvec::smallvec;

    use super::*;
    use crate::{
        compile::Slot,
        dtype::DType,
        graph::Phase,
        kernel::{Matmul, Scalar, Unary},
        shape::Meta,
    };

    fn value(value: u32, shape: &[usize]) -> ValueRef {
        ValueRef {
            value,
            meta: Meta::new(shape, DType::F32),
        }
    }

    /// `tanh(x · x)`.
    fn sample() -> Program {
        let slot = |source, fate| Slot::new(16, source, fate);
        let product = Matmul::dense([1, 2, 2, 2], [false; 2]);
        let work = |primitive, inputs: &[u32], output| Work {
            primitive,
            inputs: inputs.iter().map(|input| value(*input, &[2, 2])).collect(),
            outputs: smallvec![value(output, &[2, 2])],
            phase: Phase::Forward { checkpoint: 0 },
            site: Location::caller(),
        };
        Program {
            slots: vec![
                slot(Source::Copied, Fate::Temporary),
                slot(Source::Computed, Fate::Temporary),
                slot(Source::Computed, Fate::Exported),
            ],
            works: vec![
                work(
                    Primitive::Kernel(Kernel::Matmul(product.into())),
                    &[0, 0],
                    1,
                ),
                work(Primitive::Scalar(Scalar::Unary(Unary::Tanh)), &[1], 2),
            ],
        }
    }

    #[test]
    fn each_flaw_is_named() {
        assert_eq!(verify(&sample()), Ok(()));
        let flaws: [(fn(&mut Program), _); 7] = [
            (|p| p.works.swap(0, 1), "reads %1 before"),
            (|p| p.works[1].outputs[0].value = 1, "computes %1 again"),
            (|p| p.works.truncate(1), "nothing computes %2"),
            (
                |p| p.works[1].inputs[0] = value(1, &[3]),
                "takes %1 for f32 [3]",
            ),
            (|p| p.works[1].inputs[0] = value(1, &[4]), "spreads f32 [4]"),
            (|p| p.works[0].inputs.truncate(1), "has 1 inputs"),
            (
                |p| {
                    if let Primitive::Kernel(Kernel::Matmul(product)) = &mut p.works[0].primitive {
                        std::sync::Arc::make_mut(product).k = 3;
                    }
                },
                "as its Left",
            ),
        ];
        for (spoil, expected) in flaws {
            let mut program = sample();
            spoil(&mut program);
            let flaw = verify(&program).unwrap_err();
            assert!(flaw.contains(expected), "{flaw}");
        }
    }

    #[test]
    fn a_program_prints_a_line_for_each_input_and_work() {
        let text = sample().to_string();
        let lines = Vec::from_iter(
            text.lines()
                .map(|line| line.split(", runtime").next().unwrap()),
        );
        assert_eq!(
            lines,
            [
                "%0: 16 B = Copied",
                "%1: f32 [2, 2] = matmul(%0, %0)  // 48 B, 16 flops",
                "%2: f32 [2, 2] Exported = Unary(Tanh)(%1)  // 32 B",
            ]
        );
    }
}
