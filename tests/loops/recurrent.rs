//! Truncated backpropagation through time.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(
    an_lstm_carries_its_state,
    a_bidirectional_gru_carries_its_state,
    cells_in_a_time_loop,
    a_lone_sequence_starts_from_zeros,
    a_state_of_another_batch_size_is_refused,
);

#[train_step]
fn an_lstm_carries_its_state(device: &Device) -> Result<()> {
    let lstm = filled(nn::Lstm::new(3, 2).num_layers(2), 0, device)?;
    let (mut opt, mut state) = (Sgd::new(&lstm, 0.5), lstm.zero_state(2));
    for (x, y) in shaped_batches(3, &[4, 2, 3], &[4, 2, 2]) {
        let (output, next) = lstm.forward_from(&step.input(x), &state);
        opt.step(output.mse(y).backward())?;
        state = next.detach();
    }
    assert_as_pytorch("lstm", &lstm.state());
    Ok(())
}

#[train_step]
fn a_bidirectional_gru_carries_its_state(device: &Device) -> Result<()> {
    let gru = filled(
        nn::Gru::new(3, 2)
            .num_layers(2)
            .bidirectional()
            .batch_first(),
        0,
        device,
    )?;
    let (mut opt, mut hidden) = (Sgd::new(&gru, 0.5), gru.zero_state(4));
    for (x, y) in shaped_batches(3, &[4, 2, 3], &[4, 2, 4]) {
        let (output, next) = gru.forward_from(&step.input(x), &hidden);
        opt.step(output.mse(y).backward())?;
        hidden = next.detach();
    }
    assert_as_pytorch("gru", &gru.state());
    Ok(())
}

#[train_step]
fn cells_in_a_time_loop(device: &Device) -> Result<()> {
    let cells = filled((nn::LstmCell::new(3, 2), nn::GruCell::new(2, 2)), 0, device)?;
    let mut opt = Sgd::new(&cells, 0.5);
    let mut carried = (cells.0.zero_state(5), cells.1.zero_state(5));
    #[train_step]
    for window in batches(5).chunks(3) {
        let (mut lower, mut upper) = (carried.0.input(step), step.input(&carried.1));
        let mut loss = step.scalar(0.0);
        for (x, y) in window {
            lower = cells.0.forward(&step.input(x), &lower);
            upper = cells.1.forward(&lower.hidden, upper);
            loss += upper.mse(y);
        }
        opt.step(loss.backward())?;
        carried = (lower.detach(), upper.detach());
    }
    assert_as_pytorch("cells", &cells.state());
    Ok(())
}

#[eval_step]
fn a_lone_sequence_starts_from_zeros(device: &Device) -> Result<()> {
    let lstm = filled(nn::Lstm::new(3, 2).num_layers(2).dropout(0.5), 0, device)?;
    let x = step.input(pattern([4, 3], 1));
    let (alone, state) = lstm.forward(&x);
    let (batched, _) = lstm.forward_from(&x.unsqueeze(1), &lstm.zero_state(1));
    assert_eq!(
        (alone.shape(), state.cell.shape()),
        (&[4, 2][..], &[2, 2][..])
    );
    assert_close(&alone.to_vec()?, &batched.to_vec()?, 1e-6);
    assert_eq!(
        alone.select(0, -1).to_vec::<f32>()?,
        state.hidden.select(0, -1).to_vec::<f32>()?
    );
    Ok(())
}

#[eval_step]
fn a_state_of_another_batch_size_is_refused(device: &Device) -> Result<()> {
    let gru = filled(nn::Gru::new(3, 2), 0, device)?;
    let x = step.ones([4, 5, 3]);
    let message = panic_message(|| gru.forward_from(&x, gru.zero_state(1)));
    assert!(
        message.contains("[1, 5, 2], not [1, 1, 2]") && message.contains(file!()),
        "{message}"
    );
    Ok(())
}
