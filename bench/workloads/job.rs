//! What a workload is given, and what it gives to be measured.

use stepscope::{nn::Layer, prelude::*};

pub struct Setup {
    pub device: Device,
    pub tiny: bool,
    pub layers: Option<usize>,
}

impl Setup {
    pub fn pick<T>(&self, full: T, tiny: T) -> T {
        if self.tiny { tiny } else { full }
    }

    pub fn depth(&self, full: usize) -> usize {
        self.layers.unwrap_or(self.pick(full, full.min(2)))
    }

    /// The batches that a language model takes in turn.
    pub fn batches(&self, draw: impl Fn() -> [Tensor; 2]) -> Result<Vec<[Tensor; 2]>> {
        let place = |[x, y]: [Tensor; 2]| Ok([x.to(&self.device)?, y.to(&self.device)?]);
        (0..self.pick(4, 1)).map(|_| place(draw())).collect()
    }
}

pub struct Job {
    pub params: usize,
    /// Takes the step of this number, and gives its loss if it trains.
    pub step: Box<dyn FnMut(usize) -> Result<Option<Tensor>>>,
}

impl Job {
    pub fn training<M: Module + 'static>(
        model: M,
        mut step: impl FnMut(&M, usize) -> Result<Tensor> + 'static,
    ) -> Self {
        Job {
            params: model.num_params(),
            step: Box::new(move |number| step(&model, number).map(Some)),
        }
    }

    /// Trains a model that gives logits, on each batch of inputs and classes in turn.
    pub fn classifying(
        model: impl Layer + 'static,
        mut opt: impl Optimizer + 'static,
        batches: Vec<[Tensor; 2]>,
    ) -> Self {
        Job::training(model, move |model, number| {
            classify(model, &mut opt, &batches[number % batches.len()])
        })
    }
}

#[train_step]
fn classify(model: &impl Layer, opt: &mut impl Optimizer, [x, y]: &[Tensor; 2]) -> Result<Tensor> {
    let loss = model.forward(&step.input(x)).cross_entropy(y);
    opt.step(loss.backward())?;
    Ok(loss.detach())
}

/// A batch of random pictures and their classes, out of a thousand.
pub fn pictures(device: &Device, rows: usize, side: usize) -> Result<[Tensor; 2]> {
    Ok([
        Tensor::randn([rows, 3, side, side]).to(device)?,
        Tensor::randint(0..1000, [rows]).to(device)?,
    ])
}
