//! Batch normalisation.

use stepscope_macros::Module;

use crate::{
    dtype::{DType, Number},
    error::{blame, mistake},
    ops::{self, Ops},
    step::{ToArgument, Var},
    tensor::{Buffer, Param, Tensor},
};

/// Normalises each channel over the batch and any further dimensions, then scales and shifts it:
/// PyTorch's `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d` in one.
///
/// In training mode it uses the batch's statistics, and otherwise the running ones. Only a train
/// step changes those, so held-out data never leaks into them. With both `weight` and `bias` frozen
/// it is as in eval mode in every step, so a frozen backbone stays the function that it was.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step]
/// fn observe(norm: &nn::BatchNorm, x: &Tensor) -> Tensor {
///     norm.forward(&step.input(x)).detach()
/// }
///
/// let norm = nn::BatchNorm::new(3).momentum(0.5);
/// observe(&norm, &Tensor::full([8, 3, 4, 4], 2.0));
/// assert_eq!(norm.running_mean.snapshot().to_vec::<f32>()?, [1.0; 3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Module)]
pub struct BatchNorm {
    /// `[channels]`, starting at one.
    pub weight: Param,
    /// `[channels]`, starting at zero.
    pub bias: Param,
    /// `[channels]`, starting at zero.
    pub running_mean: Buffer,
    /// `[channels]`, starting at one. It follows the unbiased variance.
    pub running_var: Buffer,
    /// An i64: how many batches the running statistics have seen.
    pub num_batches_tracked: Buffer,
    momentum: f64,
    eps: f64,
}

impl BatchNorm {
    /// With a `momentum` of 0.1 and an `eps` of 1e-5.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        BatchNorm {
            weight: Param::new(Tensor::ones([channels])),
            bias: Param::new(Tensor::zeros([channels])),
            running_mean: Buffer::new(Tensor::zeros([channels])),
            running_var: Buffer::new(Tensor::ones([channels])),
            num_batches_tracked: Buffer::new(Tensor::from_vec(vec![0_i64], [])),
            momentum: 0.1,
            eps: 1e-5,
        }
    }

    /// Each batch moves the running statistics this share of the way to its own.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: impl Number) -> Self {
        let momentum = momentum.literal().float();
        assert!(
            (0.0..=1.0).contains(&momentum),
            "momentum is a share from 0 to 1, not {momentum}"
        );
        BatchNorm { momentum, ..self }
    }

    /// Adds this to the variance.
    #[must_use]
    pub fn eps(self, eps: impl Number) -> Self {
        BatchNorm {
            eps: eps.literal().float(),
            ..self
        }
    }

    /// Keeps the shape `[batch, channels, ..]`.
    ///
    /// # Panics
    /// If dimension 1 is not the channels, or in training mode if a channel has only one value.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let step = x.step();
        let training = step.is_training() && !(self.weight.is_frozen() && self.bias.is_frozen());
        let count = self.values_per_channel(x.shape(), training);
        let others = Vec::from_iter((0..x.ndim()).filter(|dim| *dim != 1));
        let mut by_channel = vec![1; x.ndim()];
        by_channel[1] = x.size(1);

        let wide = ops::op2(x, "batch_norm", self.weight.argument(), |x, weight| {
            x.narrowed_for(weight).widened()
        });
        let (centred, variance) = if training {
            let mean = wide.mean_dim(&others, false);
            let centred = wide - mean.reshape(&by_channel);
            let variance = centred.sqr().mean_dim(&others, false);
            if step.trains() {
                self.track(&mean, &(&variance * (count as f64 / (count - 1) as f64)));
            }
            (centred, variance)
        } else {
            let mean = step.buffer(&self.running_mean).reshape(&by_channel);
            (wide - mean, step.buffer(&self.running_var))
        };
        let scale = (variance + self.eps).rsqrt() * &self.weight;
        let y = centred * scale.reshape(&by_channel) + step.param(&self.bias).reshape(&by_channel);
        match x.dtype() {
            DType::Bf16 => y.to_dtype(DType::Bf16),
            _ => y,
        }
    }

    #[track_caller]
    fn values_per_channel(&self, shape: &[usize], training: bool) -> usize {
        blame("batch_norm", || {
            let channels = self.weight.shape();
            if shape.get(1..2) != Some(channels) {
                mistake!(
                    "an input of shape {shape:?} does not fit weights of shape {channels:?}: the channels are dimension 1"
                );
            }
            let count = shape[0] * shape[2..].iter().product::<usize>();
            if training && count < 2 {
                mistake!(
                    "training needs at least two values for each channel, and shape {shape:?} has {count}. Skip a last batch of one"
                );
            }
            count
        })
    }

    #[track_caller]
    fn track(&self, mean: &Var, variance: &Var) {
        let step = mean.step();
        for (running, batch) in [(&self.running_mean, mean), (&self.running_var, variance)] {
            let old = step.buffer(running);
            let new = old.lerp(batch.stop_grad(), self.momentum);
            // A step with no update has no gradient to be refused for.
            step.assign(running, new.where_(new.isfinite(), &old));
        }
        let count = &self.num_batches_tracked;
        step.assign(count, step.buffer(count) + 1);
    }
}
