//! Layers in a row.

use std::fmt;

use super::*;
use crate::step::Var;

/// A module from one value to another, which can be part of a [`Sequential`].
///
/// ```
/// use stepscope::prelude::*;
///
/// #[derive(Module)]
/// struct Residual(nn::Linear);
///
/// impl nn::Layer for Residual {
///     fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
///         x + self.0.forward(x).relu()
///     }
/// }
/// let model = nn::Sequential::new().with(Residual(nn::Linear::new(4, 4)));
/// assert_eq!(model.num_params(), 20);
/// ```
pub trait Layer: Module {
    /// The layer's result for `x`.
    #[track_caller]
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s>;
}

macro_rules! layers {
    ($($layer:ident$(<$dims:ident>)?),*) => { $(
        impl$(<const $dims: usize>)? Layer for $layer$(<$dims>)? {
            fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
                Self::forward(self, x)
            }
        }
    )* };
}
layers!(
    BatchNorm,
    ChannelDropout,
    ConvNd<D>,
    ConvTransposeNd<D>,
    Dropout,
    Embedding,
    Gelu,
    GroupNorm,
    LayerNorm,
    Linear,
    Prelu,
    RmsNorm,
    Rotary,
    Sequential,
    SwiGlu
);

/// Layers that each take the result of the one before. As in PyTorch they are named by position,
/// and functions count too.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Sequential::new()
///     .with(nn::Conv2d::new(1, 8, 3))
///     .with_fn(|x| x.relu())
///     .with_fn(|x| x.adaptive_avg_pool2d(1).flatten_from(1))
///     .with(nn::Linear::new(8, 10));
/// assert_eq!(model.named_params()[2].0, "3.weight");
/// ```
#[derive(Default)]
pub struct Sequential(Vec<Box<dyn Stage>>);

trait Stage: Layer + Send + Sync {
    fn copied(&self, copier: &mut Copier) -> Box<dyn Stage>;
    fn kind(&self) -> &'static str;
}

impl<L: Layer + DeepCopy + Send + Sync + 'static> Stage for L {
    fn copied(&self, copier: &mut Copier) -> Box<dyn Stage> {
        Box::new(self.copy_with(copier))
    }

    fn kind(&self) -> &'static str {
        let path = std::any::type_name::<L>();
        let bare = path.split('<').next().unwrap_or(path);
        &path[bare.rfind(':').map_or(0, |colon| colon + 1)..]
    }
}

#[derive(stepscope_macros::Module)]
struct Function(#[module(skip)] for<'s> fn(&Var<'s>) -> Var<'s>);

impl Layer for Function {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.0(x)
    }
}

impl Sequential {
    /// No layers yet.
    pub fn new() -> Self {
        Sequential::default()
    }

    /// Appends a layer.
    #[must_use]
    pub fn with(mut self, layer: impl Layer + DeepCopy + Send + Sync + 'static) -> Self {
        self.0.push(Box::new(layer));
        self
    }

    /// Appends a function. It can capture nothing, so it cannot hide weights from an optimizer: one
    /// that needs settings is a [`Layer`].
    #[must_use]
    pub fn with_fn(self, function: for<'s> fn(&Var<'s>) -> Var<'s>) -> Self {
        self.with(Function(function))
    }

    /// The layers in order, as for taking the features after some of them.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &dyn Layer> + ExactSizeIterator {
        self.0.iter().map(|stage| &**stage as &dyn Layer)
    }

    /// Applies each layer in turn.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        let mut x = x.clone();
        for stage in &self.0 {
            x = stage.forward(&x);
        }
        x
    }
}

impl Module for Sequential {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}

impl DeepCopy for Sequential {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        Sequential(self.0.iter().map(|stage| stage.copied(copier)).collect())
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kinds = Vec::from_iter(self.0.iter().map(|stage| stage.kind()));
        write!(f, "Sequential({})", kinds.join(", "))
    }
}
