//! Products of rows in groups, one group after another. The entry point asks what `Cpu::run` does.

use super::{matmul, span::Span, team::Team};
use crate::{
    kernel::{Arg, Call, Grouped, Kernel, Matmul, Role, Side},
    shape::Shape,
};

pub(super) unsafe fn run(team: &mut Team, spec: &Grouped, call: &Call) {
    let Grouped {
        gives,
        depth,
        width,
        ..
    } = *spec;
    // SAFETY: nothing writes the inputs.
    let ends = unsafe { Span::<i64>::of(&call[Role::Indices], spec.groups).all() };
    let mut start = 0;
    for (group, end) in ends.iter().enumerate() {
        let rows = (*end as usize).clamp(start, spec.rows) - start;
        let part = |side, whole: &Arg| {
            let (first, shape) = match side {
                Side::X => (start * depth, [rows, depth]),
                Side::W => (group * width * depth, [width, depth]),
                Side::Y => (start * width, [rows, width]),
            };
            Arg {
                address: whole.address + (first * whole.dtype.size()) as u64,
                shape: Shape::new(&shape),
                ..*whole
            }
        };
        let [first, second] = [0, 1].map(|input| part(gives.others()[input], &call.inputs[input]));
        let (inputs, product) = match gives {
            Side::X => (
                [second, first],
                Matmul::dense([1, rows, depth, width], [false, false]),
            ),
            Side::W => (
                [second, first],
                Matmul::dense([1, width, depth, rows], [true, false]),
            ),
            Side::Y => (
                [first, second],
                Matmul::dense([1, rows, width, depth], [false, true]),
            ),
        };
        let own = Call {
            kernel: Kernel::Matmul(product.into()),
            inputs: inputs.into(),
            outputs: vec![part(gives, &call.outputs[0])],
            ..*call
        };
        // SAFETY: the group's parts lie in the operands, and the workspace suits any product.
        unsafe { matmul::run(team, &product, &own) };
        start += rows;
    }
    if gives != Side::W && start < spec.rows {
        let (out, len) = (
            call.outputs[0],
            spec.len(gives) * call.outputs[0].dtype.size(),
        );
        let first = len / spec.rows * start;
        // SAFETY: the output is this call's.
        unsafe { Span::<u8>::of(&out, len).write(first, len - first) }.fill(0);
    }
}
