//! Linear maps, embeddings, dropout and activations.

use std::sync::atomic::Ordering;

use stepscope_macros::Module;

use super::{Copier, DeepCopy, Visitor, forms, init, lora::Socket};
use crate::{
    dtype::Number,
    ops::Ops,
    step::Var,
    tensor::{Param, Tensor},
};

/// `x · weightᵀ + bias` over the last dimension.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn project(layer: &nn::Linear, x: &Tensor) -> Tensor {
///     layer.forward(&step.input(x)).detach()
/// }
/// assert_eq!(project(&nn::Linear::new(3, 5), &Tensor::ones([2, 3])).shape(), [2, 5]);
/// ```
#[derive(Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    pub(super) adapter: Socket,
}

impl super::Module for Linear {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.linear(self);
    }
}

impl DeepCopy for Linear {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        Linear {
            weight: self.weight.copy_with(copier),
            bias: self.bias.copy_with(copier),
            adapter: self.adapter.copy_with(copier),
        }
    }
}

impl Linear {
    /// Weights and biases uniform within `1 / sqrt(inputs)`.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Self {
        let bound = (inputs.max(1) as f64).sqrt().recip();
        Linear::from_params(
            Param::new(init::uniform([outputs, inputs], bound)),
            Some(Param::new(init::uniform([outputs], bound))),
        )
    }

    /// A layer with these parameters, such as an embedding's [shared](Param::share) weight.
    pub fn from_params(weight: Param, bias: Option<Param>) -> Self {
        Linear {
            weight,
            bias,
            adapter: Socket::default(),
        }
    }

    /// The same layer with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Linear { bias: None, ..self }
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let y = match &self.bias {
            Some(bias) => x.affine(&self.weight, bias),
            None => x.linear(&self.weight),
        };
        match self.adapter.get() {
            Some(adapter) => adapter.add_to(y, x),
            None => y,
        }
    }
}

/// A table with one trained row for each index.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn embed(table: &nn::Embedding, tokens: &Tensor) -> Tensor {
///     table.forward(&step.input(tokens)).detach()
/// }
/// assert_eq!(embed(&nn::Embedding::new(256, 8), &Tensor::arange(5)).shape(), [5, 8]);
/// ```
#[derive(Debug, Module)]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Param,
    padding: Option<usize>,
}

impl Embedding {
    /// Standard normal rows.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Self {
        Embedding::from_param(Param::new(init::normal([count, width], 1.0)))
    }

    /// A table with this parameter.
    pub fn from_param(weight: Param) -> Self {
        Embedding {
            weight,
            padding: None,
        }
    }

    /// Zeroes this row, and gives it no gradient.
    #[must_use]
    #[track_caller]
    pub fn padding_idx(self, row: usize) -> Self {
        let rows = self.weight.shape()[0];
        assert!(
            row < rows,
            "padding_idx: row {row} is outside a table of {rows}"
        );
        forms::edit(&self.weight, move |table| {
            table.slice_scatter(table.narrow(0, row, 1).zeros_like(), 0, row)
        });
        Embedding {
            padding: Some(row),
            ..self
        }
    }

    /// Has optimizers that keep moments leave alone each row whose gradient is all zeros: its
    /// weights, its decay and its moments. An update then costs the rows that were looked up, as
    /// PyTorch's `SparseAdam` does. `Sgd` with no momentum needs no such mark, and ignores it.
    ///
    /// The result is the same, but the cost is the whole table's, if its gradient is read, changed,
    /// summed in a `GradSum`, averaged over ranks, or also comes from other ops. `Adafactor`, `Muon`
    /// and `replicate_sharded` refuse a sparse table.
    #[must_use]
    pub fn sparse(self) -> Self {
        self.weight.0.sparse.store(true, Ordering::Relaxed);
        self
    }

    /// From integer `[..]` to `[.., width]`.
    #[track_caller]
    pub fn forward<'s>(&self, indices: &Var<'s>) -> Var<'s> {
        let rows = indices.embedding(&self.weight);
        match self.padding {
            Some(row) => rows.where_(indices.ne(row).unsqueeze(-1), rows.stop_grad()),
            None => rows,
        }
    }
}

/// [`Ops::dropout`] as a layer. The step's mode turns it on and off.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn total(dropout: &nn::Dropout) -> Result<f32> {
///     dropout.forward(&step.ones([100])).sum().item()
/// }
/// assert_eq!(total(&nn::Dropout::new(0.5))?, 100.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Module)]
pub struct Dropout {
    rate: f64,
}

impl Dropout {
    /// Drops this share of the elements.
    pub fn new(rate: impl Number) -> Self {
        Dropout {
            rate: rate.literal().float(),
        }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        x.dropout(self.rate)
    }
}

/// [`Ops::channel_dropout`] as a layer: PyTorch's `Dropout1d`, `Dropout2d` and `Dropout3d` in one.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step]
/// fn spread_within_a_channel(dropout: &nn::ChannelDropout) -> Result<f32> {
///     let planes = dropout.forward(&step.ones([4, 8, 25]));
///     (&planes - planes.mean_dim(2, true)).abs().sum().item()
/// }
/// assert_eq!(spread_within_a_channel(&nn::ChannelDropout::new(0.5))?, 0.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Module)]
pub struct ChannelDropout {
    rate: f64,
}

impl ChannelDropout {
    /// Drops this share of each item's channels.
    pub fn new(rate: impl Number) -> Self {
        ChannelDropout {
            rate: rate.literal().float(),
        }
    }

    /// Keeps the shape `[batch, channels, sizes..]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        x.channel_dropout(self.rate)
    }
}

/// [`Ops::prelu`] with a slope that is learned.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn below_zero(prelu: &nn::Prelu) -> Result<f32> {
///     prelu.forward(&step.scalar(-2.0)).item()
/// }
/// assert_eq!(below_zero(&nn::Prelu::new(1))?, -0.5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Module)]
pub struct Prelu {
    /// `[channels]`, starting at 0.25.
    pub weight: Param,
}

impl Prelu {
    /// With a slope for each channel, or with one for all.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        Prelu {
            weight: Param::new(Tensor::full([channels], 0.25)),
        }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        x.prelu(&self.weight)
    }
}

/// [`Ops::gelu`] or [`Ops::gelu_tanh`] as a layer.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn at_zero(gelu: nn::Gelu) -> Result<f32> {
///     gelu.forward(&step.scalar(0.0)).item()
/// }
/// assert_eq!(at_zero(nn::Gelu::tanh())?, 0.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, Module)]
pub struct Gelu {
    approximate: bool,
}

impl Gelu {
    /// The exact function.
    pub fn new() -> Self {
        Gelu::default()
    }

    /// The tanh approximation.
    pub fn tanh() -> Self {
        Gelu { approximate: true }
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        if self.approximate {
            x.gelu_tanh()
        } else {
            x.gelu()
        }
    }
}
