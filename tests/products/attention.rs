//! Heads that are views of projections.

use stepscope::prelude::*;

use crate::harness::*;

on_both_devices!(
    transposed_heads_cost_no_copy,
    chunks_of_one_projection_cost_no_copy,
    a_source_that_is_partly_read_still_gets_its_gradient
);

const SIZE: usize = 32;
const NO_COPY: &[(&str, usize)] = &[
    ("= slice(", 0),
    ("= paste(", 0),
    ("= attention(", 1),
    ("= attention_grad(", 1),
];

fn by_head<'s>(x: Var<'s>) -> Var<'s> {
    x.reshape([x.size(0), x.size(1), x.size(2) / SIZE, SIZE])
        .transpose(1, 2)
}

fn project<'s>(way: Way, heads: [Var<'s>; 3], weight: &Var<'s>) -> Var<'s> {
    way.linear(
        &way.attention(heads).transpose(1, 2).flatten_from(2),
        weight,
    )
}

fn trials(device: &Device) -> [Trial<'_>; 3] {
    let read = Trial {
        reads: true,
        ..Trial::on(device)
    };
    [Trial::on(device), Trial::in_bf16(device), read]
}

fn transposed_heads_cost_no_copy(device: &Device) -> Result<()> {
    for trial in trials(device) {
        let shapes: [&[usize]; 5] = [
            &[2, 7, 5],
            &[4 * SIZE, 5],
            &[2 * SIZE, 5],
            &[2 * SIZE, 5],
            &[3, 4 * SIZE],
        ];
        let programs = trial.check(&shapes, |way, x| {
            project(
                way,
                [1, 2, 3].map(|i| by_head(way.linear(&x[0], &x[i]))),
                &x[4],
            )
        })?;
        programs.have(NO_COPY);
    }
    Ok(())
}

fn chunks_of_one_projection_cost_no_copy(device: &Device) -> Result<()> {
    let models: [(Model, usize); 2] = [
        (
            |way, x| {
                let packed = way.linear(&x[0], &x[1]);
                let parts = packed.split_sizes([4 * SIZE, SIZE, SIZE], 2);
                project(way, [0, 1, 2].map(|i| by_head(parts[i].clone())), &x[2])
            },
            4,
        ),
        (
            |way, x| {
                let packed = way.linear(&x[0], &x[1]).reshape([3, 5, 3, 2, SIZE]);
                let parts = packed.permute([2, 0, 3, 1, 4]);
                project(way, [0, 1, 2].map(|i| parts.select(0, i)), &x[2])
            },
            2,
        ),
    ];
    for trial in trials(device) {
        for (model, heads) in models {
            let programs = trial.check(&[&[3, 5, 7], &[6 * SIZE, 7], &[3, heads * SIZE]], model)?;
            programs.have(NO_COPY);
        }
    }
    Ok(())
}

fn a_source_that_is_partly_read_still_gets_its_gradient(device: &Device) -> Result<()> {
    for trial in trials(device) {
        trial.check(
            &[&[2, 5, 7], &[6 * SIZE + 3, 7], &[3, 2 * SIZE]],
            |way, x| {
                let packed = way.linear(&x[0], &x[1]);
                let [q, k, v] = [0, 2 * SIZE, 4 * SIZE + 3]
                    .map(|start| by_head(packed.narrow(2, start, 2 * SIZE)));
                project(way, [q.tanh(), k, v], &x[2]) + packed.narrow(2, 5, 3)
            },
        )?;
    }
    Ok(())
}
