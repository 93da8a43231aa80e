//! Attention under every kind of mask, against the same in plain ops.

use stepscope::prelude::*;

use crate::common::{alone, assert_close, panic_message, values};

pub fn below(bound: usize) -> usize {
    values(&Tensor::randint(0..bound as i64, [1]))[0] as usize
}

/// Attention by its definition, from scaled scores with minus infinity where a key is hidden.
pub fn weighted<'s>(scores: &Var<'s>, v: &Var<'s>) -> Var<'s> {
    let is_blind = scores.amax(-1, true).eq(f64::NEG_INFINITY);
    let weights = scores.masked_fill(&is_blind, 0.0).softmax(-1);
    weights.masked_fill(&is_blind, 0.0).matmul(v)
}

#[derive(Debug)]
struct Masks {
    causal: bool,
    starts: Option<Tensor>,
    window: Option<usize>,
    cap: Option<f64>,
    padding: Option<Tensor>,
    documents: Option<Tensor>,
    hidden: Option<Tensor>,
    /// The last parameter is one.
    is_biased: bool,
}

impl Masks {
    fn fused<'s>(&self, x: &[Var<'s>]) -> Var<'s> {
        let mut mask = if self.causal {
            Mask::causal()
        } else {
            Mask::none()
        };
        mask = self.starts.as_ref().map_or(mask, Mask::starting_at);
        mask = self.window.map_or(mask, |keys| mask.with_window(keys));
        mask = self.cap.map_or(mask, |cap| mask.with_soft_cap(cap));
        mask = self
            .padding
            .iter()
            .fold(mask, |mask, own| mask.with_padding(own));
        mask = self
            .documents
            .iter()
            .fold(mask, |mask, own| mask.with_documents(own));
        mask = self.hidden.iter().fold(mask, |mask, own| mask.hiding(own));
        mask = if self.is_biased {
            mask.with_bias(&x[3])
        } else {
            mask
        };
        x[0].attention(&x[1], &x[2], mask)
    }

    fn composed<'s>(&self, x: &[Var<'s>]) -> Var<'s> {
        let (step, queries, keys) = (x[0].step(), x[0].size(2), x[1].size(2));
        let [k, v] = [&x[1], &x[2]].map(|own| own.repeat_interleave(x[0].size(1) / own.size(1), 1));
        let mut scores = x[0].matmul(k.t()) / (x[0].size(3) as f64).sqrt();
        if let Some(cap) = self.cap {
            scores = (scores / cap).tanh() * cap;
        }
        if self.is_biased {
            scores += &x[3];
        }
        let last = Tensor::full([x[0].size(0)], keys.saturating_sub(queries)).to_dtype(DType::I64);
        let starts = step.input(self.starts.as_ref().unwrap_or(&last));
        let places = starts.reshape([-1, 1, 1, 1]) + step.arange(queries).unsqueeze(1);
        let age = &places - step.arange(keys);
        let by_key = |mask: &Tensor| step.input(mask).unsqueeze(1).unsqueeze(1);
        let hidden = [
            (self.causal || self.window.is_some() || self.starts.is_some()).then(|| age.lt(0)),
            self.window.map(|keys| age.ge(keys)),
            self.padding.as_ref().map(by_key),
            (self.documents.as_ref().map(by_key)).map(|ids| ids.t().gather(2, &places).ne(&ids)),
            self.hidden.as_ref().map(|mask| step.input(mask)),
        ];
        let hide = |scores: Var<'s>, mask| scores.masked_fill(mask, f64::NEG_INFINITY);
        weighted(&hidden.into_iter().flatten().fold(scores, hide), &v)
    }
}

/// The result and each parameter's gradient, in one line.
#[train_step(call)]
pub fn outcomes(
    params: &[Param],
    reads: bool,
    run: &dyn for<'s> Fn(&[Var<'s>]) -> Var<'s>,
) -> Result<Vec<f64>> {
    let y = run(&Vec::from_iter(
        params.iter().map(|param| step.param(param)),
    ))
    .to_dtype(DType::F64);
    let loss = (y.flatten() * step.arange(y.numel()).to_dtype(DType::F64).cos()).sum();
    if reads {
        loss.item()?;
    }
    let grads = loss.backward();
    let gradients = params.iter().filter_map(|param| grads.of(param));
    let all = Vec::from_iter(
        [y].into_iter()
            .chain(gradients)
            .map(|part| part.flatten().to_dtype(DType::F64)),
    );
    Var::cat(&all, 0).to_vec()
}

pub fn param(shape: &[usize], dtype: DType, device: &Device) -> Result<Param> {
    Ok(Param::new(Tensor::randn(shape).to_dtype(dtype).to(device)?))
}

fn random_masks_match_plain_ops(device: &Device) -> Result<()> {
    for number in 0..if device.is_cuda() { 8 } else { 150 } {
        let (batch, kv_heads, size) = (1 + below(2), 1 + below(2), [1, 5, 16][below(3)]);
        let (heads, keys) = (kv_heads * (1 + below(2)), 1 + below([12, 250][number % 2]));
        let queries = [keys, keys, 1, 1 + below(keys + 9)][below(4)];
        let sometimes = || below(3) == 0;
        let spread = |sizes: [usize; 4]| sizes.map(|size| if sometimes() { 1 } else { size });
        let runs = Tensor::rand([batch, keys]).lt(0.05).cumsum(1);
        let masks = Masks {
            causal: below(2) == 0,
            starts: (queries <= keys && below(2) == 0)
                .then(|| Tensor::randint(0..(keys - queries + 1) as i64, [batch])),
            window: sometimes().then(|| 1 + below(keys + 3)),
            cap: sometimes().then_some(0.7),
            padding: sometimes().then(|| match below(3) {
                0 => runs.gt(1),
                1 => runs.lt(2),
                _ => Tensor::rand([batch, keys]).lt(0.4),
            }),
            documents: (queries <= keys && below(2) == 0)
                .then(|| -runs.remainder([2, 1000][below(2)])),
            hidden: sometimes()
                .then(|| Tensor::rand(spread([batch, heads, queries, keys])).lt(0.3)),
            is_biased: sometimes(),
        };
        let shapes = [
            [batch, heads, queries, size],
            [batch, kv_heads, keys, size],
            [batch, kv_heads, keys, size],
            spread([batch, heads, queries, keys]),
        ];
        let params = shapes.iter().map(|shape| param(shape, DType::F64, device));
        let params = params.collect::<Result<Vec<_>>>()?;
        println!("{shapes:?} {masks:?}");
        let expected = outcomes(&params, false, &|x| masks.composed(x))?;
        assert_close(
            &outcomes(&params, sometimes(), &|x| masks.fused(x))?,
            &expected,
            1e-10,
        );
        if number % 4 == 0 {
            let expected = outcomes(&params, false, &|x| {
                masks.composed(x).sqr().sum().grad(&x[0])
            })?;
            let actual = outcomes(&params, false, &|x| masks.fused(x).sqr().sum().grad(&x[0]))?;
            assert_close(&actual, &expected, 1e-9);
        }
    }
    Ok(())
}

fn packed_and_padded_batches_learn_alike(device: &Device) -> Result<()> {
    const LENGTHS: [usize; 4] = [70, 1, 131, 38];
    /// Of tokens `[rows, length]`, of which zero is padding.
    fn loss<'s>(x: &[Var<'s>], tokens: &Tensor, mask: Mask) -> Var<'s> {
        let tokens = x[0].step().input(tokens);
        let heads = |part: usize| {
            let y = tokens.embedding(&x[0]).linear(x[1].select(0, part));
            y.reshape([tokens.size(0), tokens.size(1), 2, 4])
                .transpose(1, 2)
        };
        let rotary = nn::Rotary::new(4);
        let mixed =
            (rotary.forward(&heads(0))).attention(rotary.forward(&heads(1)), heads(2), mask);
        let logits = mixed.transpose(1, 2).flatten_from(2).linear(&x[0]);
        logits.cross_entropy_with(&tokens, CrossEntropy::new().ignore_index(0))
    }
    let params = [
        param(&[20, 8], DType::F32, device)?,
        param(&[3, 8, 8], DType::F32, device)?,
    ];
    let texts = LENGTHS.map(|length| Tensor::randint(1..20, [length]));
    let ids = Tensor::cat(&[0, 1, 2, 3].map(|id| texts[id].full_like(id)), 0);
    let packed = Tensor::cat(&texts, 0).unsqueeze(0);
    let padded = Tensor::stack(&texts.map(|text| text.pad([0, 131 - text.size(0)], 0)), 0);
    for mask in [Mask::none(), Mask::causal(), Mask::causal().with_window(50)] {
        let expected = outcomes(&params, false, &|x| {
            loss(x, &padded, mask.with_keeping(&padded))
        })?;
        let actual = outcomes(&params, false, &|x| {
            loss(x, &packed, mask.with_documents(&ids))
        })?;
        assert_close(&actual, &expected, 2e-4);
    }
    Ok(())
}

/// `transformers` hides keys with the least finite number, so a query may have only such.
fn a_huge_bias_on_every_key_leaves_their_mean(device: &Device) -> Result<()> {
    let bias = Tensor::full([1], f32::MIN);
    for dtype in [DType::F32, DType::Bf16] {
        let params = [param(&[1, 1, 4, 8], dtype, device)?];
        let x = Tensor::randn([1, 1, 4, 8]).to_dtype(dtype);
        let actual = outcomes(&params, false, &|v| {
            v[0].step()
                .input(&x)
                .attention(&x, &v[0], Mask::none().with_bias(&bias))
        })?;
        let expected = outcomes(&params, false, &|v| {
            v[0].mean_dim(2, true).expand(x.shape())
        })?;
        assert_close(&actual, &expected, 1e-2);
    }
    Ok(())
}

on_both_devices!(
    random_masks_match_plain_ops,
    packed_and_padded_batches_learn_alike,
    a_huge_bias_on_every_key_leaves_their_mean,
);

#[test]
fn mistaken_masks_are_named() {
    let _alone = alone();
    let (x, short) = (Tensor::zeros([2, 1, 5, 4]), Tensor::zeros([2, 1, 3, 4]));
    let with_documents = |keys: &Tensor, ids: Tensor| {
        panic_message(|| x.attention(keys, keys, Mask::none().with_documents(&ids)))
    };
    assert!(with_documents(&x, Tensor::zeros([2, 5])).contains("need integers of shape [2, 5]"));
    assert!(
        with_documents(&x, Tensor::arange(2).unsqueeze(1))
            .contains("need integers of shape [2, 5]")
    );
    assert!(with_documents(&short, Tensor::arange(3)).contains("5 of them and 3 keys"));
    let late = panic_message(|| short.attention(&x, &x, Mask::starting_at(&3)));
    assert!(late.contains("from 0 to 2"), "{late}");
    let starts = Tensor::from_vec(vec![0_i64, 3], [2]);
    let late = short
        .attention(&x, &x, Mask::starting_at(&starts))
        .sum()
        .item();
    assert!(late.unwrap_err().to_string().contains("Is the cache full?"));
    assert!(panic_message(|| Mask::causal().with_window(0)).contains("one key at least"));
    assert!(panic_message(|| Mask::causal().with_soft_cap(0.0)).contains("above zero"));
}

#[train_step(call)]
fn learn(p: &Param, opt: &mut Sgd, layers: usize) -> Result<()> {
    let mut x = step.param(p);
    for _ in 0..layers {
        x = step.checkpoint(|| {
            x.attention(&x, &x, Mask::causal())
                .tanh()
                .matmul(step.eye(8))
        });
    }
    opt.step(x.sum().backward())
}

#[test]
fn a_checkpoint_does_not_repeat_long_attention() -> Result<()> {
    let _alone = alone();
    let kernels = |length| {
        let plan = Device::cpu().plan(|| {
            let p = Param::new(Tensor::zeros([1, 1, length, 8]));
            learn(&p, &mut Sgd::new(&p, 0.1), 3)
        });
        plan.map(|plan| plan.kernels)
    };
    // Nothing needs the last layer's result, so that runs once anyway.
    assert_eq!(kernels(8000)? - kernels(8192)?, 2);
    Ok(())
}
