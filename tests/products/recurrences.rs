//! Weights that many time steps share.

use stepscope::prelude::*;

use crate::harness::*;

on_both_devices!(
    each_weight_of_a_users_cell_takes_one_product,
    a_long_recurrence_takes_a_few,
    terms_that_are_read_elsewhere_stay
);

/// Over `[time, batch, inputs]`, with weights for the input and the state, a bias and a first state.
fn cell<'s>(way: Way, x: &[Var<'s>]) -> Var<'s> {
    let (mut state, size) = (x[4].clone(), x[4].size(1));
    for time in 0..x[0].size(0) {
        let gates = way.matmul(&x[0].select(0, time), &x[1].t()) + way.affine(&state, &x[2], &x[3]);
        state =
            &state + gates.narrow(1, 0, size).sigmoid() * gates.narrow(1, size, size).tanh() * 0.2;
    }
    state
}

fn each_weight_of_a_users_cell_takes_one_product(device: &Device) -> Result<()> {
    for reads in [false, true] {
        let trial = Trial {
            reads,
            ..Trial::on(device)
        };
        let programs = trial.check(&[&[9, 3, 5], &[14, 5], &[14, 7], &[14], &[3, 7]], cell)?;
        programs.have(&[("= matmul(", 4 * 9 + 2), ("[1, 14] = reduce(", 1)]);
    }
    let programs =
        Trial::in_bf16(device).check(&[&[9, 3, 5], &[14, 5], &[14, 7], &[14], &[3, 7]], cell)?;
    programs.have(&[("[1, 14] = reduce(", 1)]);
    Ok(())
}

/// A step's factors take 96,000 bytes for the state's weight and 80,000 for the input's, of 1 MiB.
fn a_long_recurrence_takes_a_few(device: &Device) -> Result<()> {
    let programs =
        Trial::on(device).check(&[&[16, 4000, 1], &[4, 1], &[4, 2], &[4], &[4000, 2]], cell)?;
    programs.have(&[("[4, 2] = matmul(", 1), ("[4, 2] Exported = matmul(", 1)]);
    Ok(())
}

fn terms_that_are_read_elsewhere_stay(device: &Device) -> Result<()> {
    Trial::on(device).check(&[&[7, 5], &[5, 5], &[5]], |way, x| {
        let (mut state, other) = (x[0].clone(), &x[1] * 0.5);
        for time in 0..8 {
            let weight = if time % 2 == 0 { &x[1] } else { &other };
            let bias = if time == 3 { x[2].tanh() } else { x[2].clone() };
            state = way
                .affine(&state.narrow(0, 0, 7 - time / 2), weight, &bias)
                .tanh()
                + x[1].select(0, 1);
        }
        state
    })?;
    Ok(())
}
