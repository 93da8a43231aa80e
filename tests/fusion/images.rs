//! Images stay channels last between convolutions, whatever is done to them there.

use stepscope::prelude::*;

use crate::common::{alone, assert_close, values};

/// Each takes `[batch, channels, height, width]` with channels that four divide, and gives the like.
const MOVES: &[for<'s> fn(&Var<'s>) -> Var<'s>] = &[
    |x| x.tanh() * x.mean_dim([2, 3], true).sigmoid(),
    |x| x + x.step().rand(x.shape()).to_dtype(DType::F64),
    |x| x.dropout(0.3).channel_dropout(0.2),
    |x| x.softmax(1) + x.softmax(3),
    |x| x.flatten_from(2).log_softmax(2).reshape(x.shape()),
    |x| x - x.mean_dim([0, 2], true) * x.amax(1, true),
    |x| x.group_norm(2, 1.5, 0.25, 1e-3).silu(),
    |x| nn::BatchNorm::new(x.size(1)).without_affine().forward(x),
    |x| Var::cat(&[x.slice(1, 3..).cos(), x.slice(1, ..3)], 1),
    |x| {
        Var::cat(
            &[
                &x.step()
                    .ones([x.size(0), 4, x.size(2), x.size(3)])
                    .to_dtype(DType::F64),
                x,
            ],
            1,
        )
    },
    |x| Var::cat(&[x, &x.flip([3])], 2).slice(2, 1..),
    |x| Var::cat(&[x.slice(0, 1..), x.slice(0, ..1) * 2.0], 0),
    |x| x.pad([1, 0, 0, 2], 0.5),
    |x| x.pad_with([1, 1, 0, 1], Padding::Reflect),
    |x| x.transpose(2, 3),
    |x| {
        x.permute([0, 2, 3, 1])
            .layer_norm(2.0, 0.0, 1e-3)
            .permute([0, 3, 1, 2])
            + x
    },
    |x| {
        x.reshape([x.size(0), 2, x.size(1) / 2, x.size(2), x.size(3)])
            .transpose(1, 2)
            .reshape(x.shape())
    },
    |x| x.pixel_shuffle(2).sin().pixel_unshuffle(2),
    |x| {
        x.reshape([x.size(0), x.size(1), x.size(3), x.size(2)])
            .sqr()
    },
    |x| {
        x.flatten()
            .reshape([-1, 2])
            .sum_dim(1, true)
            .expand([x.numel() / 2, 2])
            .reshape(x.shape())
    },
    |x| {
        x.unsqueeze(3)
            .expand([x.size(0), x.size(1), x.size(2), 2, x.size(3)])
            .reshape([x.size(0), x.size(1), 2 * x.size(2), x.size(3)])
    },
    |x| {
        x.max_pool2d(Pool::new(3).stride([1, 2]).padding(1))
            .pad([0, 1], 0.0)
    },
    |x| x.avg_pool2d(Pool::new(2).stride(1).padding(1)),
    |x| x.interpolate([5, 3], Interpolation::Cubic),
    |x| x.index_select(2, Tensor::from_vec(vec![1_i64, 0, 1], [3])),
    |x| {
        x.unfold(2, Conv::new())
            .fold([x.size(2), x.size(3)], 2, Conv::new())
    },
    |x| x.prelu(x.step().rand([x.size(1)]).to_dtype(DType::F64)),
    |x| {
        x.step()
            .checkpoint(|| x.sin().group_norm(4, 1.0, 0.0, 1e-3))
    },
];

/// Each turn of `script` is one of the moves, or past those a convolution.
#[train_step(call)]
fn run(params: &[Param; 2], script: &[usize], reads: bool) -> Result<Vec<Tensor>> {
    let mut x = mixed(&step.param(&params[0]), &params[1], 3);
    for turn in script {
        x = match MOVES.get(*turn) {
            Some(next) => next(&x),
            None => mixed(&x, &params[1], 1 + turn % 2 * 2),
        };
        if reads && turn % 3 == 0 {
            x.sum().item()?;
        }
    }
    let loss = x.sin().sum();
    if reads {
        loss.item()?;
    }
    let grads = loss.backward();
    let gradients = params.iter().map(|param| grads.of(param).unwrap().detach());
    Ok([x.detach()].into_iter().chain(gradients).collect())
}

/// A convolution of the first eight channels.
fn mixed<'s>(x: &Var<'s>, weight: &Param, size: usize) -> Var<'s> {
    let weight = x.step().param(weight).slice(2, ..size).slice(3, ..size);
    x.slice(1, ..8)
        .conv2d(weight, Conv::new().padding(size / 2))
}

/// Looking for NaNs runs op by op, so every value is stored with its channels first.
fn random_image_programs_match_op_by_op(device: &Device) -> Result<()> {
    for seed in 0..if device.is_cuda() { 12 } else { 150 } {
        device.seed(seed);
        let draws = Tensor::randint(0..MOVES.len() as i64 + 6, [5]).to_vec::<i64>()?;
        let script = Vec::from_iter(draws.into_iter().map(|turn| turn as usize));
        let param = |shape: [usize; 4]| {
            Ok::<_, Error>(Param::new(
                (Tensor::randn(shape) * 0.3)
                    .to_dtype(DType::F64)
                    .to(device)?,
            ))
        };
        let params = [param([2, 8, 3, 4])?, param([8, 8, 3, 3])?];
        let [expected, whole, cut] =
            [(true, false), (false, false), (false, true)].map(|(is_op_by_op, reads)| {
                device.set_detect_nan(is_op_by_op);
                device.seed(seed);
                run(&params, &script, reads)
            });
        for (expected, actual) in expected?.iter().cycle().zip(whole?.iter().chain(&cut?)) {
            println!("seed {seed}: {script:?}");
            assert_close(&values(actual), &values(expected), 1e-7);
        }
    }
    Ok(())
}

on_both_devices!(random_image_programs_match_op_by_op);

#[train_step(call)]
fn learn(model: &nn::Sequential, opt: &mut Sgd, images: &Tensor, reads: bool) -> Result<()> {
    let loss = model.forward(&step.input(images)).mean();
    if reads {
        loss.item()?;
    }
    opt.step(loss.backward())
}

/// What a further layer adds to a bf16 step: kernels, and bytes for each element of its result.
fn cost_of_a_layer(
    norm: fn(nn::Sequential) -> nn::Sequential,
    reads: bool,
) -> Result<(usize, f64)> {
    let (_alone, device, shape) = (alone(), Device::cpu(), [64, 64, 56, 56]);
    device.set_precision(Precision::Bf16);
    let plan = |layers, steps| {
        device.plan(|| {
            let layer = |model: nn::Sequential, _| {
                norm(model.with(nn::Conv2d::new(64, 64, 3).padding(1).without_bias()))
            };
            let model = (0..layers).fold(nn::Sequential::new(), layer);
            let mut opt = Sgd::new(&model, 0.1);
            (0..steps).try_for_each(|_| learn(&model, &mut opt, &Tensor::zeros(shape), reads))
        })
    };
    let (short, long) = (plan(3, 2)?, plan(4, 2)?);
    // The first step also makes the weights.
    let first = plan(4, 1)?.kernels - plan(3, 1)?.kernels;
    let elements = shape.iter().product::<usize>() as f64;
    Ok((
        long.kernels - short.kernels - first,
        (long.peak - short.peak) as f64 / elements,
    ))
}

#[test]
fn a_norm_and_its_activation_keep_only_their_bf16_input() -> Result<()> {
    let batch: fn(nn::Sequential) -> _ =
        |model| model.with(nn::BatchNorm::new(64)).with_fn(|x| x.relu());
    let group: fn(nn::Sequential) -> _ =
        |model| model.with(nn::GroupNorm::new(16, 64)).with_fn(|x| x.silu());
    let clamped: fn(nn::Sequential) -> _ = |model| {
        model
            .with(nn::BatchNorm::new(64))
            .with_fn(|x| x.clamp(0.0, 6.0))
    };
    for (norm, most_kernels) in [(batch, 8), (clamped, 8), (group, 14)] {
        for reads in [false, true] {
            let (kernels, bytes) = cost_of_a_layer(norm, reads)?;
            assert!(
                kernels <= most_kernels + usize::from(reads) && bytes < 2.2,
                "{kernels} {bytes} {reads}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_nearly_flat_bf16_channel_keeps_its_variance() {
    let level = |i: usize| if i % 1000 == 7 { 100.5 } else { 100.0_f32 };
    let x = Tensor::from_vec(Vec::from_iter((0..12_000).map(level)), [1, 1, 12_000]);
    let y = x.to_dtype(DType::Bf16).group_norm(1, 1.0, 0.0, 0.0);
    // One in a thousand stands the root of 999 deviations above the mean.
    assert_close(&values(&y.max()), &[999_f64.sqrt()], 1e-2);
}

#[test]
fn long_signals_take_memory_for_their_values_alone() -> Result<()> {
    let _alone = alone();
    let peak = |op: fn(Tensor) -> Tensor| {
        let plan = Device::cpu().plan(|| op(Tensor::zeros([1, 2, 1 << 20])).sum().item().map(drop));
        plan.map(|plan| plan.peak >> 20)
    };
    assert!(peak(|x| x.max_pool1d(4))? <= 12);
    assert!(peak(|x| x.avg_pool1d(4))? <= 12);
    assert!(peak(|x| x.interpolate([1 << 21], Interpolation::Linear))? <= 25);
    let filter_bank = |x: Tensor| {
        x.conv1d(
            Tensor::zeros([128, 1, 256]),
            Conv::new().stride(128).groups(2),
        )
    };
    assert!(peak(filter_bank)? <= 32);
    Ok(())
}
