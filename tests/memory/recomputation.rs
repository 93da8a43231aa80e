//! Trading time for memory changes no result.

use stepscope::prelude::*;

use crate::{
    common::{assert_close, weights},
    models::{Style, Trainer, batch, scaled, start_afresh},
};

on_both_devices!(
    twelve_layers_train_in_a_third_of_their_activation_memory,
    a_plain_chain_of_layers_trains_in_less_memory,
    every_limit_gives_the_same_losses_or_an_error,
    checkpoints_save_memory_and_change_nothing,
);

const ROUNDING: f64 = 1e-5;

fn tokens(device: &Device, salt: usize) -> Tensor {
    batch(scaled(device, 8), 16, salt)
}

fn losses(device: &Device, layers: usize, style: Style, steps: usize) -> Result<Vec<f64>> {
    let mut trainer = Trainer::new(device, layers)?;
    device.empty_cache();
    device.reset_peak();
    (0..steps)
        .map(|salt| trainer.loss(&tokens(device, salt), style))
        .collect()
}

/// The bytes of a warm step's activations, and of all else.
fn usual(device: &Device, layers: usize, style: Style) -> Result<(usize, usize)> {
    let plan = device.plan(|| {
        let mut trainer = Trainer::new(device, layers)?;
        trainer.train(&batch(1, 1, 0), style)?;
        trainer.train(&tokens(device, 0), style)
    })?;
    Ok((plan.activations, plan.peak - plan.activations))
}

fn twelve_layers_train_in_a_third_of_their_activation_memory(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let expected = losses(device, 12, Style::Plain, 3)?;
    assert!(expected[2] < expected[0]);
    for style in [Style::Plain, Style::ReadsFirst, Style::ReadsLast] {
        let (activations, rest) = usual(device, 12, style)?;
        let limit = rest + activations / 3;
        device.set_memory_limit(Some(limit));
        let limited = losses(device, 12, style, 3);
        device.set_memory_limit(None);
        assert_close(&limited?, &expected, ROUNDING);
        assert!(device.memory().peak_reserved <= limit);
    }
    Ok(())
}

fn a_plain_chain_of_layers_trains_in_less_memory(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn train(layers: &[nn::Linear], rows: usize, reads_first: bool) -> Result<()> {
        let layer = |x, layer: &nn::Linear| layer.forward(&x).tanh();
        let loss = layers.iter().fold(step.ones([rows, 8]), layer).mean();
        if reads_first {
            loss.item()?;
        }
        Sgd::new(layers, 0.1).step(loss.backward())
    }
    start_afresh(device)?;
    let rows = scaled(device, 2048);
    let trained = |limit, reads_first| {
        device.seed(0);
        let layers = Vec::from_iter((0..20).map(|_| nn::Linear::new(8, 8)));
        layers.to(device)?;
        device.set_memory_limit(limit);
        device.reset_peak();
        let outcome = train(&layers, rows, reads_first);
        device.set_memory_limit(None);
        outcome.map(|()| weights(&layers))
    };
    for reads_first in [false, true] {
        let expected = trained(None, reads_first)?;
        let usual = device.memory().peak_allocated;
        for limit in [usual * 2 / 3, usual / 3] {
            assert_close(&trained(Some(limit), reads_first)?, &expected, ROUNDING);
        }
    }
    Ok(())
}

fn every_limit_gives_the_same_losses_or_an_error(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let expected = losses(device, 3, Style::Plain, 2)?;
    for style in [Style::Plain, Style::ReadsFirst, Style::KeepsLogits] {
        let (activations, rest) = usual(device, 3, style)?;
        let mut fitted = Vec::new();
        for tenths in [1, 3, 5, 6, 7, 9, 11] {
            device.set_memory_limit(Some(rest + activations * tenths / 10));
            match losses(device, 3, style, 2) {
                Ok(losses) => {
                    assert_close(&losses, &expected, ROUNDING);
                    fitted.push(tenths);
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                    assert!(
                        fitted.is_empty(),
                        "{style:?} fits {fitted:?} tenths, but not {tenths}: {error}"
                    );
                }
            }
            device.set_memory_limit(None);
        }
        assert!(
            fitted.contains(&7) && !fitted.contains(&1),
            "{style:?} fits {fitted:?} tenths"
        );
    }
    Ok(())
}

fn checkpoints_save_memory_and_change_nothing(device: &Device) -> Result<()> {
    start_afresh(device)?;
    assert_close(
        &losses(device, 2, Style::Checkpoints, 3)?,
        &losses(device, 2, Style::Plain, 3)?,
        ROUNDING,
    );
    let (plain, checkpointed) = (
        usual(device, 8, Style::Plain)?.0,
        usual(device, 8, Style::Checkpoints)?.0,
    );
    assert!(checkpointed < plain / 3, "{checkpointed} of {plain}");
    Ok(())
}
