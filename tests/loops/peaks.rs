//! Loops that elsewhere need more memory when they do less.

use stepscope::prelude::*;

use crate::fixture::*;

on_both_devices!(
    the_train_flag_alone_is_enough,
    derivatives_in_eval_end_with_the_step,
    skipping_backward_never_raises_the_peak,
    a_step_that_cannot_fit_is_an_error_and_training_goes_on,
);

const ROWS: usize = 256;
const WIDTH: usize = 16;
const ACTIVATION: usize = ROWS * WIDTH * 4;

struct Trainer {
    layers: [nn::Linear; 6],
    opt: AdamW,
    x: Tensor,
    losses: f32,
    smoothed: Tensor,
    mean: Mean,
}

impl Trainer {
    fn new(device: &Device) -> Result<Self> {
        let layers = [(); 6].map(|()| nn::Linear::new(WIDTH, WIDTH));
        layers.to(device)?;
        let mut trainer = Trainer {
            opt: AdamW::new(&layers, 1e-3),
            layers,
            x: pattern([ROWS, WIDTH], 0),
            losses: 0.0,
            smoothed: Tensor::scalar(0.0),
            mean: Mean::new(),
        };
        // The optimizer's moments and the statistics now exist.
        trainer.epoch(2, true)?;
        Ok(trainer)
    }

    fn loss<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let output = self
            .layers
            .iter()
            .fold(x.clone(), |x, layer| layer.forward(&x).tanh());
        output.mse(0.5)
    }

    #[train_step(if train)]
    fn epoch(&mut self, batches: usize, train: bool) -> Result<()> {
        for _ in 0..batches {
            let loss = self.loss(&step.input(&self.x));
            if train {
                self.opt.step(loss.backward())?;
            }
            self.smoothed = (0.9 * &self.smoothed + 0.1 * &loss).detach();
            self.mean += &loss;
            self.losses += loss;
        }
        Ok(())
    }

    #[train_step(if train)]
    fn through_slopes(&mut self, batches: usize, train: bool) -> Result<()> {
        for _ in 0..batches {
            let x = step.watch(&self.x);
            let loss = self.loss(&x).grad(&x).mse(0.0);
            if train {
                self.opt.step(loss.backward())?;
            }
            self.losses += loss;
        }
        Ok(())
    }

    #[train_step]
    fn update_if_positive(&mut self, signs: &[f32]) -> Result<()> {
        for sign in signs {
            let loss = self.loss(&step.input(&self.x)) * sign;
            if loss.item()? > 0.0 {
                self.opt.step(loss.backward())?;
            }
        }
        Ok(())
    }
}

/// The peak of `work`, after checking that it leaves nothing behind.
#[track_caller]
fn peak(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    device.synchronize()?;
    device.reset_peak();
    let before = device.memory().allocated;
    work()?;
    device.synchronize()?;
    assert_eq!(device.memory().allocated, before);
    Ok(device.memory().peak_allocated - before)
}

fn the_train_flag_alone_is_enough(device: &Device) -> Result<()> {
    let mut trainer = Trainer::new(device)?;
    let training = peak(device, || trainer.epoch(6, true))?;
    let short = peak(device, || trainer.epoch(6, false))?;
    let long = peak(device, || trainer.epoch(18, false))?;
    assert_eq!(long, short);
    assert!(
        ACTIVATION <= short && short + 2 * ACTIVATION <= training,
        "{short} against {training}"
    );
    Ok(())
}

fn derivatives_in_eval_end_with_the_step(device: &Device) -> Result<()> {
    let mut trainer = Trainer::new(device)?;
    let training = peak(device, || trainer.through_slopes(6, true))?;
    let short = peak(device, || trainer.through_slopes(6, false))?;
    let long = peak(device, || trainer.through_slopes(18, false))?;
    assert_eq!(long, short);
    assert!(
        ACTIVATION <= short && short <= training,
        "{short} against {training}"
    );
    Ok(())
}

fn skipping_backward_never_raises_the_peak(device: &Device) -> Result<()> {
    let mut trainer = Trainer::new(device)?;
    let always = peak(device, || trainer.update_if_positive(&[1.0; 6]))?;
    let reserved = device.memory().peak_reserved;
    for signs in [[-1.0; 6], [1.0, -1.0, 1.0, -1.0, -1.0, 1.0]] {
        let skipping = peak(device, || trainer.update_if_positive(&signs))?;
        assert!(
            ACTIVATION <= skipping && skipping <= always,
            "{skipping} against {always}"
        );
        assert!(device.memory().peak_reserved <= reserved);
    }
    Ok(())
}

fn a_step_that_cannot_fit_is_an_error_and_training_goes_on(device: &Device) -> Result<()> {
    let mut trainer = Trainer::new(device)?;
    let before = crate::common::weights(&trainer.layers);
    let small = std::mem::replace(&mut trainer.x, Tensor::zeros([1 << 21, WIDTH]));
    device.empty_cache();
    let floor = device.plan(|| trainer.update_if_positive(&[1.0]))?.floor;
    device.set_memory_limit(Some(floor - (4 << 20)));
    let outcome = trainer.update_if_positive(&[1.0]);
    let unchanged = crate::common::weights(&trainer.layers) == before;
    trainer.x = small;
    let retried = trainer.update_if_positive(&[1.0]);
    device.set_memory_limit(None);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(unchanged && crate::common::weights(&trainer.layers) != before);
    retried
}
