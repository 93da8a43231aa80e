//! A small model and its data, the same in every process.

use std::ops::Range;

use stepscope::prelude::*;

use crate::common::weights;

pub const TOKENS: usize = 11;

/// Rows in a whole batch. Any number of ranks up to four divides it.
pub const ROWS: usize = 12;

/// Few of its sizes divide among ranks, and one parameter has a single element.
#[derive(Module)]
pub struct Net {
    pub embedding: nn::Embedding,
    pub hidden: nn::Linear,
    pub deeper: nn::Linear,
    pub out: nn::Linear,
}

fn wave(count: usize, phase: usize) -> Vec<f32> {
    Vec::from_iter((0..count).map(|i| (1.7 * (i * i + 31 * phase) as f64).sin() as f32 * 0.4))
}

/// Sets a module's weights by `seed` alone.
pub fn fill(module: &impl Module, seed: usize) {
    for (position, (_, param)) in module.named_params().iter().enumerate() {
        let values = wave(param.shape().iter().product(), 100 * seed + position);
        param.set(Tensor::from_vec(values, param.shape()));
    }
}

pub struct Batch {
    pub tokens: Tensor,
    pub targets: Tensor,
}

/// Some rows of the whole batch with this number.
pub fn batch(number: usize, rows: Range<usize>) -> Batch {
    let count = rows.len();
    let tokens = rows
        .clone()
        .map(|row| ((7 * row + 3 * number) % TOKENS) as i64);
    Batch {
        tokens: Tensor::from_vec(tokens.collect(), [count]),
        targets: Tensor::from_slice(&wave(rows.end, number)[rows], [count, 1]),
    }
}

/// One rank's equal part of a whole batch.
pub fn own_rows(world: &World) -> Range<usize> {
    let each = ROWS / world.size();
    world.rank() * each..(world.rank() + 1) * each
}

impl Net {
    pub fn new(seed: usize, device: &Device) -> Result<Net> {
        let net = Net {
            embedding: nn::Embedding::new(TOKENS, 7),
            hidden: nn::Linear::new(7, 13),
            deeper: nn::Linear::new(13, 12),
            out: nn::Linear::new(12, 1),
        };
        fill(&net, seed);
        net.to(device).map(|()| net)
    }

    pub fn predict<'s>(&self, tokens: &Var<'s>) -> Var<'s> {
        let hidden = self.hidden.forward(&self.embedding.forward(tokens)).tanh();
        self.out.forward(&self.deeper.forward(&hidden).tanh())
    }

    pub fn loss<'s>(&self, step: &'s Step, batch: &Batch) -> Var<'s> {
        self.predict(&step.input(&batch.tokens)).mse(&batch.targets)
    }

    #[train_step]
    pub fn train(
        &self,
        opt: &mut dyn Optimizer,
        numbers: Range<usize>,
        rows: Range<usize>,
    ) -> Result<()> {
        for number in numbers {
            opt.step(self.loss(step, &batch(number, rows.clone())).backward())?;
        }
        Ok(())
    }
}

pub fn sgd(module: &impl Module) -> Sgd {
    Sgd::new(module, 0.1).momentum(0.9)
}

pub fn adamw(module: &impl Module) -> AdamW {
    let vectors = Group::new().weight_decay(0.0).lr_scale(2.0);
    AdamW::new(module, 0.01)
        .eps(1e-3)
        .weight_decay(0.1)
        .group(|_, param| param.shape().len() < 2, vectors)
        .clip_norm(0.05)
}

/// A model that starts differently on each rank, with a replicated optimizer.
pub fn replicated(world: &World, sharded: bool) -> Result<(Net, Sgd)> {
    let net = Net::new(world.rank(), &world.device())?;
    let mut opt = sgd(&net);
    match sharded {
        true => opt.replicate_sharded(&net, world)?,
        false => opt.replicate(&net, world)?,
    }
    Ok((net, opt))
}

/// What [`replicated`] starts from, on this rank alone.
pub fn reference(world: &World) -> Result<(Net, Sgd)> {
    let net = Net::new(0, &world.device())?;
    let opt = sgd(&net);
    Ok((net, opt))
}

/// The L2 norm of the difference, relative to that of `expected`.
pub fn distance(actual: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let difference = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2));
    (difference.sum::<f64>() / expected.iter().map(|e| e * e).sum::<f64>()).sqrt()
}

/// Checks that this rank's weights are rank 0's, bit for bit.
#[track_caller]
pub fn assert_equal_everywhere(world: &World, module: &impl Module) -> Result<()> {
    world.barrier()?;
    let own = weights(module);
    let first = Param::new(Tensor::from_slice(&own, [own.len()]).to(&world.device())?);
    world.broadcast(&first)?;
    assert_eq!(own, weights(&first));
    Ok(())
}

/// Checks that all ranks have equal weights, near `expected`'s, and gives the distance.
#[track_caller]
pub fn assert_matches(world: &World, module: &impl Module, expected: &impl Module) -> Result<f64> {
    assert_equal_everywhere(world, module)?;
    let distance = distance(&weights(module), &weights(expected));
    assert!(distance < 1e-5, "the weights are {distance:e} apart");
    Ok(distance)
}
