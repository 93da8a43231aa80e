//! Attention's masks, and the ways in which layers pack its inputs.

use super::{
    apply::{Value, op},
    inversion::Inversion,
    pad,
    random::checked_rate,
};
use crate::{
    autodiff::{AttentionInputs, AttentionSettings, Expr},
    dtype::{DType, Literal, Number},
    engine::Recording,
    error::mistake,
    kernel::{Binary, Requirement, Unary},
    step::{Argument, Operand, Var},
};

/// Which keys each query may see, and how attention's weights are scaled and dropped. Masks of
/// different kinds combine; a second of one kind panics.
///
/// ```
/// use stepscope::prelude::*;
///
/// let x = Tensor::randn([2, 4, 5, 8]);
/// let padding = Tensor::from_vec(vec![7_i64, 3, 9, 0, 0, 4, 4, 4, 4, 4], [2, 5]).eq(0);
/// let mixed = x.attention(&x, &x, Mask::causal().with_padding(&padding));
/// assert_eq!(mixed.shape(), [2, 4, 5, 8]);
/// ```
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Mask<'a> {
    causal: bool,
    window: Option<usize>,
    start: Option<Argument<'a>>,
    documents: Option<Argument<'a>>,
    padding: Option<Argument<'a>>,
    /// Whether `padding` marks the keys to keep.
    padding_keeps: bool,
    bias: Option<Argument<'a>>,
    hidden: Option<Argument<'a>>,
    allowed: Option<Argument<'a>>,
    dropout: f64,
    scale: Option<f64>,
    soft_cap: Option<f64>,
}

/// How the queries, keys and values are laid out in the operands.
#[derive(Clone, Copy)]
pub(crate) enum Packing {
    /// Three operands, each `[batch, heads, length, head size]`.
    Heads,
    /// One `[batch, length, 3 * width]` with this many heads.
    Packed(usize),
    /// `[batch, queries, width]` and `[batch, keys, 2 * width]`, with this many heads.
    Cross(usize),
}

impl<'a> Mask<'a> {
    /// Every query sees every key.
    pub fn none() -> Self {
        Mask::default()
    }

    /// No query sees a later key. With more keys than queries, as from a cache, the queries are the
    /// last positions, unless [`Mask::starting_at`] says otherwise.
    pub fn causal() -> Self {
        Mask {
            causal: true,
            ..Mask::none()
        }
    }

    /// As [`Mask::causal`], for a cache of keys that is not full: the first query is at this position,
    /// and later keys cost no time. It is a number, or integers with no dimensions or of shape `[batch]`.
    /// A window and documents count from there.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// let (q, cache) = (Tensor::randn([1, 4, 1, 8]), Tensor::randn([1, 4, 100, 8]));
    /// let mixed = q.attention(&cache, &cache, Mask::starting_at(&41).with_window(10));
    /// let seen = cache.slice(2, 32..42);
    /// assert!((mixed - q.attention(&seen, &seen, Mask::none())).abs().max().item()? < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn starting_at<'s>(position: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            start: Some(position.argument()),
            ..Mask::causal()
        }
    }

    /// Hides the keys where a bool `[batch, keys]` is true, as PyTorch's `key_padding_mask` does. For
    /// a mask of the other sense, use [`Mask::keeping`].
    pub fn padding<'s>(padding: &'a impl Operand<Var<'s>>) -> Self {
        Mask::none().with_padding(padding)
    }

    /// Also hides the keys where a bool `[batch, keys]` is true. A query that sees none gives zeros.
    #[track_caller]
    pub fn with_padding<'s>(self, padding: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            padding: only(
                self.padding,
                padding.argument(),
                "with_padding",
                "`logical_or`",
            ),
            ..self
        }
    }

    /// Keeps only the keys where a `[batch, keys]` of bools or integers is true or nonzero, as the
    /// `attention_mask` of `transformers` does. It costs what [`Mask::padding`] does.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// let x = Tensor::randn([2, 4, 3, 8]);
    /// let attention_mask = Tensor::from_vec(vec![1_i64, 1, 1, 1, 1, 0], [2, 3]);
    /// assert_eq!(x.attention(&x, &x, Mask::keeping(&attention_mask)).shape(), [2, 4, 3, 8]);
    /// ```
    pub fn keeping<'s>(kept: &'a impl Operand<Var<'s>>) -> Self {
        Mask::none().with_keeping(kept)
    }

    /// Also hides the keys that [`Mask::keeping`] would. It is of one kind with a padding mask.
    #[track_caller]
    pub fn with_keeping<'s>(self, kept: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            padding: only(
                self.padding,
                kept.argument(),
                "with_keeping",
                "`logical_and`",
            ),
            padding_keeps: true,
            ..self
        }
    }

    /// Lets each query see only the last `keys` keys, of which its own is one. So the mask is causal
    /// too. The other keys cost no time. With a cache that is not full, begin with [`Mask::starting_at`].
    #[track_caller]
    pub fn with_window(self, keys: usize) -> Self {
        assert!(keys > 0, "a window holds one key at least, the query's own");
        Mask {
            causal: true,
            window: only(self.window, keys, "with_window", "`min`"),
            ..self
        }
    }

    /// Lets each query see only the keys with its own id, for documents that are packed into rows.
    /// The ids are integers of shape `[batch, keys]` or `[keys]`. Other documents cost no time, if
    /// each lies in one piece.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// let x = Tensor::randn([1, 4, 5, 8]);
    /// let ids = Tensor::from_vec(vec![0_i64, 0, 0, 1, 1], [1, 5]);
    /// let packed = x.attention(&x, &x, Mask::causal().with_documents(&ids));
    /// let second = x.slice(2, 3..);
    /// let alone = second.attention(&second, &second, Mask::causal());
    /// assert!((packed.slice(2, 3..) - alone).abs().max().item()? < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn with_documents<'s>(self, ids: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            documents: only(
                self.documents,
                ids.argument(),
                "with_documents",
                "`first * count + second`",
            ),
            ..self
        }
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`, before any bias is added.
    #[track_caller]
    pub fn with_soft_cap(self, cap: impl Number) -> Self {
        let cap = cap.literal().float();
        assert!(
            cap > 0.0 && (cap as f32).is_normal(),
            "a soft cap is above zero and finite, not {cap}"
        );
        Mask {
            soft_cap: Some(cap),
            ..self
        }
    }

    /// Also adds floats that broadcast to `[batch, heads, queries, keys]` to the scores. They have a
    /// gradient. If the step computes them from positions, tables and the like, by elementwise ops,
    /// views and lookups, they are never stored.
    #[track_caller]
    pub fn with_bias<'s>(self, bias: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            bias: only(self.bias, bias.argument(), "with_bias", "`+`"),
            ..self
        }
    }

    /// Also hides a key from a query where these bools are true, as the `attn_mask` of
    /// `nn.MultiheadAttention` does. They broadcast, and are computed, as [a bias](Mask::with_bias) is.
    #[track_caller]
    pub fn hiding<'s>(self, hidden: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            hidden: only(self.hidden, hidden.argument(), "hiding", "`logical_or`"),
            ..self
        }
    }

    /// As [`Mask::hiding`] where these bools are false, which is how the `attn_mask` of
    /// `scaled_dot_product_attention` is meant.
    #[track_caller]
    pub fn allowing<'s>(self, allowed: &'a impl Operand<Var<'s>>) -> Self {
        Mask {
            allowed: only(
                self.allowed,
                allowed.argument(),
                "allowing",
                "`logical_and`",
            ),
            ..self
        }
    }

    /// Also drops this share of the weights, in training.
    pub fn with_dropout(self, rate: impl Number) -> Self {
        Mask {
            dropout: rate.literal().float(),
            ..self
        }
    }

    /// Scales the scores by this, in place of `1 / sqrt(head size)`.
    pub fn with_scale(self, scale: impl Number) -> Self {
        Mask {
            scale: Some(scale.literal().float()),
            ..self
        }
    }

    #[track_caller]
    pub(crate) fn attend<V: Value>(self, on: &V, sources: &[Argument], packing: Packing) -> V {
        let first = self.start.and_then(Argument::number);
        let masks = [
            self.start.filter(|_| first.is_none()),
            self.padding,
            self.documents,
            self.bias,
            self.hidden,
            self.allowed,
        ];
        let arguments = Vec::from_iter(sources.iter().copied().chain(masks.into_iter().flatten()));
        let training = on.in_training(self.dropout);
        let mut inversion = None;
        let mixed = op(on, "attention", &arguments, |recording, x| {
            let length = |source: usize| x[source].shape().size_from_end(1);
            let (inputs, offset) = match packing {
                Packing::Heads => (
                    AttentionInputs::Heads(one_head_size([x[0], x[1], x[2]])),
                    length(1).saturating_sub(length(0)),
                ),
                Packing::Packed(heads) => (AttentionInputs::Packed { qkv: x[0], heads }, 0),
                Packing::Cross(heads) => (
                    AttentionInputs::Cross {
                        q: x[0],
                        kv: x[1],
                        heads,
                    },
                    length(1).saturating_sub(length(0)),
                ),
            };
            if checked_rate(self.dropout) == 1.0 {
                mistake!("attention's dropout rate must be below 1");
            }
            let head_size = |source: usize| x[source].shape().size_from_end(0);
            let uneven = matches!(packing, Packing::Heads) && head_size(0) != head_size(2);
            let own_scale = uneven.then(|| (head_size(0).max(1) as f64).sqrt().recip());
            let mut given = x[sources.len()..].iter().copied();
            let [starts, padding, documents, bias, hidden, allowed] =
                masks.map(|mask| mask.and_then(|_| given.next()));
            let room = length(sources.len().min(2) - 1) as i64 - length(0) as i64;
            let starts = match first {
                Some(Literal::Int(first)) if (0..=room).contains(&first) => {
                    Some(x[0].recorder.number(Literal::Int(first), DType::I64))
                }
                Some(first) => mistake!(
                    "the queries cannot start at {}: the keys leave whole positions from 0 to {room}",
                    first.float()
                ),
                None => starts.map(|starts| checked_starts(recording, starts, room)),
            };
            if let Some(bias) = bias.filter(|bias| !bias.dtype().is_float()) {
                mistake!(
                    "`with_bias` adds floats to the scores, and this is {:?}. For a bool mask, say what true means: \
                     `allowing(&mask)` as in `scaled_dot_product_attention`, or `hiding(&mask)` as in \
                     `nn.MultiheadAttention`",
                    bias.meta()
                );
            }
            let padding = padding.map(|mask| match self.padding_keeps {
                true => not_kept(mask),
                false => {
                    inversion = Inversion::of_padding(mask);
                    mask
                }
            });
            inversion = inversion
                .or(hidden.and_then(|mask| Inversion::of_square(mask, true)))
                .or(allowed.and_then(|mask| Inversion::of_square(mask, false)));
            let hidden = [
                hidden.map(Expr::require_bool),
                allowed.map(|allowed| allowed.unary(Unary::Not)),
            ];
            let mixed = inputs.attend(AttentionSettings {
                scale: self.scale.or(own_scale),
                causal: self.causal.then_some(offset),
                window: self.window,
                starts,
                soft_cap: self.soft_cap,
                padding,
                documents,
                bias,
                hidden: hidden
                    .into_iter()
                    .flatten()
                    .reduce(|a, b| a.binary(Binary::Or, b)),
                dropout: (training && self.dropout > 0.0)
                    .then(|| (self.dropout, recording.random_key())),
            });
            if uneven {
                mixed.narrow(3, 0, head_size(2))
            } else {
                mixed
            }
        });
        if let Some(inversion) = inversion {
            inversion.notice();
        }
        mixed
    }
}

/// Zeros, if any lies outside `0..=room`.
fn checked_starts<'r>(recording: &Recording<'r>, starts: Expr<'r>, room: i64) -> Expr<'r> {
    if starts.dtype().category() != DType::I64.category() || room < 0 {
        mistake!(
            "`starting_at` takes integers, and no more queries than keys. It has {:?}",
            starts.meta()
        );
    }
    let starts = starts.cast(DType::I64);
    let unmet =
        (starts.below(starts.integer(0))).binary(Binary::Or, starts.integer(room).below(starts));
    starts.provided(recording.require(Requirement::Starts, unmet))
}

fn not_kept(kept: Expr) -> Expr {
    if kept.dtype().is_float() {
        mistake!(
            "`keeping` takes bools or integers, and this is {:?}. For ones and zeros, give it `mask.ne(0)`; \
             floats to add to the scores go in `with_bias`",
            kept.meta()
        );
    }
    kept.equals(kept.integer(0))
}

#[track_caller]
fn only<T>(earlier: Option<T>, mask: T, method: &str, join: &str) -> Option<T> {
    assert!(
        earlier.is_none(),
        "`{method}` would replace the mask that it was given before. Join the two with {join}"
    );
    Some(mask)
}

/// The kernels take one head size, and added zeros change no score.
fn one_head_size(qkv: [Expr; 3]) -> [Expr; 3] {
    let [q, k, v] = qkv.map(|x| x.shape());
    if [q, k, v].iter().any(|shape| shape.len() != 4) || q[3] != k[3] || k[..3] != v[..3] {
        return qkv;
    }
    qkv.map(|x| pad::constant(x, &[[0, q[3].max(v[3]) - x.shape()[3]]], Literal::Int(0)))
}

impl std::fmt::Debug for Mask<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Mask")
            .field("causal", &self.causal)
            .field("window", &self.window)
            .field("padded", &self.padding.is_some())
            .finish_non_exhaustive()
    }
}
