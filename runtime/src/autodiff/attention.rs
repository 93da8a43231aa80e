//! Scaled dot-product attention.

use std::sync::Arc;

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{ALL_INPUTS, Rule, output},
};
use crate::{
    dtype::DType,
    error::mistake,
    kernel::{Attention, Bias, Binary, HeadLayout, Kernel, Real, Role, Unary, Window},
    shape::{MAX_RANK, Meta, Shape},
};

/// Where the queries, keys and values are.
pub(crate) enum AttentionInputs<'r> {
    /// Each `[batch, heads, length, head size]`.
    Heads([Expr<'r>; 3]),
    /// `[batch, length, 3 * width]`, side by side as one projection gives them.
    Packed { qkv: Expr<'r>, heads: usize },
    /// `[batch, queries, width]`, and `[batch, keys, 2 * width]` side by side.
    Cross {
        q: Expr<'r>,
        kv: Expr<'r>,
        heads: usize,
    },
}

pub(crate) struct AttentionSettings<'r> {
    /// The default is `1 / sqrt(head size)`.
    pub scale: Option<f64>,
    /// Query `i` sees key `j` only if `j <= i + offset`.
    pub causal: Option<usize>,
    /// And only if `j > i + offset - window`.
    pub window: Option<usize>,
    /// I64s that stand for `offset`, and put the queries among the keys.
    pub starts: Option<Expr<'r>>,
    pub soft_cap: Option<f64>,
    pub padding: Option<Expr<'r>>,
    pub documents: Option<Expr<'r>>,
    /// Floats that are added to the scores.
    pub bias: Option<Expr<'r>>,
    /// Bools that hide scores.
    pub hidden: Option<Expr<'r>>,
    /// The rate, and the random key.
    pub dropout: Option<(f64, u64)>,
}

/// Heads side by side in rows that are `parts` projections wide, of which this is number `part`.
fn side_by_side(
    source: usize,
    shape: &[usize],
    part: usize,
    parts: usize,
    head_size: usize,
) -> HeadLayout {
    HeadLayout {
        source,
        offset: part * shape[2] / parts,
        batch_stride: shape[1] * shape[2],
        head_stride: head_size,
        row_stride: shape[2],
    }
}

fn stacked(source: usize, shape: &[usize]) -> HeadLayout {
    let (row_stride, head_stride) = (shape[3], shape[2] * shape[3]);
    HeadLayout {
        source,
        offset: 0,
        batch_stride: shape[1] * head_stride,
        head_stride,
        row_stride,
    }
}

/// Checked sizes and layouts.
struct Geometry {
    /// Batch, heads, key heads, queries, keys, head size.
    sizes: [usize; 6],
    /// Of the queries, keys, values and output.
    layouts: [HeadLayout; 4],
    out: Shape,
}

impl<'r> AttentionInputs<'r> {
    fn sources(&self) -> Vec<Expr<'r>> {
        match *self {
            AttentionInputs::Heads(qkv) => qkv.to_vec(),
            AttentionInputs::Packed { qkv, .. } => vec![qkv],
            AttentionInputs::Cross { q, kv, .. } => vec![q, kv],
        }
    }

    fn geometry(&self) -> Geometry {
        match *self {
            AttentionInputs::Heads(qkv) => {
                let [q, k, v] = qkv.map(|x| x.shape());
                let ranked = q.len() == 4 && k.len() == 4 && k == v;
                if !ranked || q[0] != k[0] || q[3] != k[3] || k[1] == 0 || q[1] % k[1] != 0 {
                    mistake!(
                        "queries {q:?}, keys {k:?} and values {v:?} do not fit: each is [batch, heads, length, \
                         head size], keys and values match, and their heads divide the queries'"
                    );
                }
                let rows = side_by_side(0, &[q[0], q[2], q[1] * q[3]], 0, 1, q[3]);
                let layouts = [stacked(0, &q), stacked(1, &k), stacked(2, &v), rows];
                Geometry {
                    sizes: [q[0], q[1], k[1], q[2], k[2], q[3]],
                    layouts,
                    out: Shape::new(&[q[0], q[2], q[1], q[3]]),
                }
            }
            AttentionInputs::Packed { qkv, heads } => {
                let x = qkv.shape();
                if x.len() != 3 || heads == 0 || x[2] % (3 * heads) != 0 {
                    mistake!(
                        "shape {x:?} is not [batch, length, 3 * width] with a width that {heads} heads divide"
                    );
                }
                let (out, size) = (x.with(2, x[2] / 3), x[2] / 3 / heads);
                let [q, k, v] = [0, 1, 2].map(|part| side_by_side(0, &x, part, 3, size));
                let layouts = [q, k, v, side_by_side(0, &out, 0, 1, size)];
                Geometry {
                    sizes: [x[0], heads, heads, x[1], x[1], size],
                    layouts,
                    out,
                }
            }
            AttentionInputs::Cross { q, kv, heads } => {
                let (q, kv) = (q.shape(), kv.shape());
                if q.len() != 3
                    || kv.len() != 3
                    || q[0] != kv[0]
                    || 2 * q[2] != kv[2]
                    || heads == 0
                    || q[2] % heads != 0
                {
                    mistake!(
                        "shapes {q:?} and {kv:?} are not [batch, queries, width] and [batch, keys, 2 * width] with \
                         a width that {heads} heads divide"
                    );
                }
                let size = q[2] / heads;
                let [k, v] = [0, 1].map(|part| side_by_side(1, &kv, part, 2, size));
                let rows = side_by_side(0, &q, 0, 1, size);
                Geometry {
                    sizes: [q[0], heads, heads, q[1], kv[1], size],
                    layouts: [rows, k, v, rows],
                    out: q,
                }
            }
        }
    }

    /// The kernel writes each row's heads side by side, as the projection after it wants them. The
    /// transpose that a caller makes for that then undoes the one here, and neither is run.
    pub fn attend(self, settings: AttentionSettings<'r>) -> Expr<'r> {
        match (self.by_row(settings), self) {
            (rows, AttentionInputs::Heads(_)) => rows.transpose(1, 2),
            (rows, _) => rows,
        }
    }

    fn by_row(&self, settings: AttentionSettings<'r>) -> Expr<'r> {
        let Geometry {
            sizes,
            layouts: [q, k, v, out],
            out: shape,
        } = self.geometry();
        let [batch, heads, kv_heads, queries, keys, head_size] = sizes;
        if let Some(size) = sizes.into_iter().find(|size| *size > Attention::MAX_SIZE) {
            mistake!(
                "a size of {size} is past the limit of {}",
                Attention::MAX_SIZE
            );
        }
        let mut inputs = self.sources();
        let (recorder, dtype) = (inputs[0].recorder, Expr::product_dtype(&inputs));
        inputs
            .iter_mut()
            .for_each(|source| *source = source.factor_as(dtype));
        let scores = Shape::new(&[batch, heads, queries, keys]);
        let bias = settings.joint_bias(scores, dtype.accumulator());
        let attention = Attention {
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            head_size,
            scale: Real::new(
                settings
                    .scale
                    .unwrap_or((head_size.max(1) as f64).sqrt().recip()),
            ),
            causal: settings.causal.map(|offset| offset.min(keys)),
            soft_cap: Real::new(settings.soft_cap.unwrap_or(0.0)),
            window: settings.window.filter(|window| *window < keys.max(queries)),
            padded: settings.padding.is_some(),
            documents: settings.documents.is_some(),
            starts: settings.starts.is_some(),
            bias: bias.map(|bias| Bias::stored(bias.meta(), scores).into()),
            tf32: recorder.takes_tf32(dtype),
            dropout: Real::new(settings.dropout.map_or(0.0, |(rate, _)| rate)),
            sources: inputs.len(),
            q,
            k,
            v,
            out,
        };
        if let Some(padding) = settings.padding {
            let expected = Meta::new(&[batch, keys], DType::Bool);
            if padding.meta() != expected {
                mistake!(
                    "the padding mask is {:?}, but these keys need {expected:?}",
                    padding.meta()
                );
            }
            inputs.push(padding);
        }
        inputs.extend(settings.documents.map(|ids| documents(ids, &attention)));
        if let Some(spans) = attention.spans() {
            let (masks, result) = (&inputs[attention.sources..], [spans.count(), 3]);
            let result = Meta::new(&result, DType::I32);
            inputs.push(recorder.launch(Kernel::AttentionSpans(spans), masks, &[result])[0]);
        }
        if let Some(starts) = settings.starts {
            if starts.shape().len() > 1 || ![1, batch].contains(&starts.shape().numel()) {
                mistake!(
                    "`starting_at` takes one position, or one for each of {batch} items, not {:?}",
                    starts.meta()
                );
            }
            inputs.push(starts.expand(Shape::new(&[batch])));
        }
        inputs.extend(
            settings
                .dropout
                .filter(|_| attention.drops())
                .map(|(_, key)| recorder.random_key(key)),
        );
        inputs.extend(bias);
        let results = [
            Meta { shape, dtype },
            Meta::new(&[attention.statistics()], dtype.accumulator()),
        ];
        let rule = Rule {
            needs: const { &[ALL_INPUTS | output(0) | output(1)] },
            apply: gradients,
        };
        inputs[0].record(
            Kernel::Attention(Arc::new(attention)),
            &inputs,
            &results,
            rule,
        )
    }
}

impl<'r> AttentionSettings<'r> {
    /// The bias, with minus infinity where a score is hidden.
    fn joint_bias(&self, scores: Shape, dtype: DType) -> Option<Expr<'r>> {
        for mask in [self.bias, self.hidden].into_iter().flatten() {
            if mask.shape().broadcast(&scores) != Some(scores) {
                mistake!(
                    "the mask is {:?}, which does not broadcast to the scores' {scores:?}",
                    mask.meta()
                );
            }
        }
        let bias = self.bias.map(|bias| bias.cast(dtype));
        let Some(hidden) = self.hidden else {
            return bias;
        };
        let bias = bias.unwrap_or_else(|| hidden.recorder.zeros(Meta::new(&[], dtype)));
        Some(bias.unless(hidden, f64::NEG_INFINITY))
    }
}

/// As i64 `[batch, keys]`.
fn documents<'r>(ids: Expr<'r>, a: &Attention) -> Expr<'r> {
    let shape = Shape::new(&[a.batch, a.keys]);
    let fits = ids.shape().last() == Some(&a.keys) && ids.shape().broadcast(&shape) == Some(shape);
    if !fits || ids.dtype().category() != DType::I64.category() {
        mistake!(
            "the documents' ids are {:?}, but these keys need integers of shape {shape:?}",
            ids.meta()
        );
    }
    if a.queries > a.keys {
        mistake!(
            "with documents the queries are the last positions, but there are {} of them and {} keys",
            a.queries,
            a.keys
        );
    }
    ids.cast(DType::I64).expand(shape)
}

/// A view as `[batch, key heads, group, length, head size]`.
fn window(a: &Attention, layout: HeadLayout, heads: usize, length: usize) -> Window {
    let group = heads / a.kv_heads;
    let given = [
        layout.batch_stride,
        group * layout.head_stride,
        layout.head_stride,
        layout.row_stride,
        1,
    ];
    let strides: [isize; MAX_RANK] =
        std::array::from_fn(|i| given.get(i).map_or(0, |stride| *stride as isize));
    Window::with_strides(
        Shape::new(&[a.batch, a.kv_heads, group, length, a.head_size]),
        layout.offset,
        strides,
    )
}

/// A bias with its heads split as [`window`] has them.
fn by_group<'r>(bias: Expr<'r>, a: &Attention) -> Expr<'r> {
    let [batch, heads, queries, keys] = [3, 2, 1, 0].map(|back| bias.shape().size_from_end(back));
    let groups = if heads == 1 { 1 } else { a.kv_heads };
    bias.reshape(Shape::new(&[batch, groups, heads / groups, queries, keys]))
}

/// The same in ops that can be differentiated again, which store the scores.
fn composed<'r>(a: &Arc<Attention>, inputs: &[Expr<'r>], out: Meta) -> Expr<'r> {
    let recorder = inputs[0].recorder;
    let view = |layout: HeadLayout, heads, length| {
        inputs[layout.source].slice(window(a, layout, heads, length))
    };
    let (q, k, v) = (
        view(a.q, a.heads, a.queries),
        view(a.k, a.kv_heads, a.keys),
        view(a.v, a.kv_heads, a.keys),
    );
    let mut scores = q.matmul(k.transpose(3, 4)).widened() * a.scale.get();
    if a.soft_cap.get() > 0.0 {
        scores = (scores / a.soft_cap.get()).unary(Unary::Tanh) * a.soft_cap.get();
    }
    let input = |role| Some(inputs[Kernel::Attention(a.clone()).input(role)?]);
    let masked = input(Role::OfBias(0)).map(|bias| {
        let bias = by_group(bias, a);
        scores = scores + bias;
        bias.equals(bias.number(f64::NEG_INFINITY))
    });
    let places = |offset: usize| {
        let rows = recorder.positions(Shape::new(&[a.queries, 1]));
        let by_item = |starts: Expr<'r>| starts.reshape(Shape::new(&[a.batch, 1, 1, 1, 1]));
        rows + input(Role::Starts).map_or(rows.integer(offset as i64), by_item)
    };
    let distant = a.causal.map(|offset| {
        let age = places(offset) - recorder.positions(Shape::new(&[a.keys]));
        let oldest = age.integer(a.window.map_or(i64::MAX, |window| window as i64 - 1));
        (age.below(age.integer(0))).binary(Binary::Or, oldest.below(age))
    });
    let by_key = |mask: Expr<'r>| mask.reshape(Shape::new(&[a.batch, 1, 1, 1, a.keys]));
    let foreign = input(Role::Documents).map(by_key).map(|ids| {
        let shape = Shape::new(&[a.batch, 1, 1, a.queries, 1]);
        let own = (ids.transpose(3, 4)).gather(3, places(a.keys - a.queries).expand(shape));
        own.binary(Binary::Ne, ids)
    });
    let mut weights = match [distant, input(Role::Padding).map(by_key), foreign, masked]
        .into_iter()
        .flatten()
        .reduce(|a, b| a.binary(Binary::Or, b))
    {
        // A finite fill keeps a row with no visible key, and its derivatives, free of NaN.
        Some(hidden) => scores
            .unless(hidden, f32::MIN.into())
            .softmax(scores.shape().len() - 1, false)
            .unless(hidden, 0.0),
        None => scores.softmax(scores.shape().len() - 1, false),
    };
    if let Some(key) = input(Role::RandomKey) {
        let mask = Meta {
            dtype: DType::Bool,
            ..weights.meta()
        };
        let kept = recorder.launch(Kernel::AttentionKeep(a.clone()), &[key], &[mask])[0];
        weights = kept.select(weights / (1.0 - a.dropout.get()), weights.number(0.0));
    }
    recorder.zeros(out).paste(
        Arc::new(window(a, a.out, a.heads, a.queries)),
        weights.matmul(v),
        false,
    )
}

fn gradients(p: &mut Pullback) {
    let Kernel::Attention(attention) = p.kernel() else {
        unreachable!()
    };
    let out = p.gradient.meta();
    if p.differentiable {
        return p.through(|inputs| composed(&attention, inputs, out));
    }
    let mut inputs = p.inputs();
    inputs.extend([p.output(0), p.output(1), p.gradient]);
    for bias in attention.bias_operands() {
        p.give(bias, |p| {
            let kernel = Kernel::AttentionBiasGrad(attention.clone(), 0..attention.queries);
            let result = Meta::new(&attention.scores(), p.meta(bias).dtype);
            p.gradient.recorder.launch(kernel, &inputs, &[result])[0]
        });
    }
    let results = Vec::from_iter((0..attention.sources).map(|source| p.meta(source)));
    let gradients = p
        .gradient
        .recorder
        .launch(Kernel::AttentionGrad(attention), &inputs, &results);
    for (source, gradient) in gradients.into_iter().enumerate() {
        p.give(source, |_| gradient);
    }
}
