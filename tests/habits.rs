//! Habits that would give wrong results in silence, and their honest neighbours.

#[macro_use]
#[path = "common/mod.rs"]
mod common;

use std::{env, process::Command};

use common::{assert_close, values};
use stepscope::{Cause, Weights, data::Loader, prelude::*};

/// The sentences of this cause.
fn found(cause: Cause) -> Vec<String> {
    let findings = Device::cpu().diagnose().into_iter();
    let findings = findings.filter(|finding| finding.cause == cause);
    findings.map(|finding| finding.to_string()).collect()
}

#[track_caller]
fn assert_silent(cause: Cause) {
    assert_eq!(found(cause), [""; 0]);
}

#[track_caller]
fn assert_said(cause: Cause, words: &str) {
    let said = found(cause).concat();
    assert!(said.contains(words) && said.contains(file!()), "{said}");
}

#[train_step]
fn normalise(norm: &nn::BatchNorm) -> Vec<f64> {
    let x = Tensor::from_vec(vec![3.0_f32, 7.0], [2, 1]);
    values(&norm.forward(&step.input(x)).detach())
}

fn frozen(norm: nn::BatchNorm) -> nn::BatchNorm {
    norm.freeze(|_| true);
    norm
}

fn a_frozen_batch_norm_needs_statistics(device: &Device) -> Result<()> {
    let new = || nn::BatchNorm::new(1);
    let (tracked, loaded, set, mut replaced) = (new(), new(), new(), new());
    normalise(&tracked);
    loaded.load_state(tracked.state())?;
    set.running_var.set(Tensor::full([1], 4.0));
    replaced.running_mean = Buffer::new(Tensor::ones([1]));
    for norm in [loaded.deep_copy(), tracked, loaded, set, replaced] {
        let norm = frozen(norm);
        norm.to(device)?;
        normalise(&norm);
        assert_silent(Cause::NoStatistics);
    }
    for norm in [new(), new().deep_copy()].map(frozen) {
        norm.to(device)?;
        assert_close(&normalise(&norm), &[3.0, 7.0], 1e-4);
        assert_said(Cause::NoStatistics, "`without_affine()`");
        norm.running_mean.set(Tensor::ones([1]));
        assert_silent(Cause::NoStatistics);
    }
    let plain = new().without_affine();
    plain.to(device)?;
    assert_close(&normalise(&plain), &[-1.0, 1.0], 1e-4);
    assert_close(&values(&plain.running_mean.snapshot()), &[0.5], 1e-6);
    let state = plain.deep_copy().state();
    assert_eq!(
        Vec::from_iter(state.iter().map(|(name, _)| name.to_string())),
        ["num_batches_tracked", "running_mean", "running_var"]
    );
    assert_silent(Cause::NoStatistics);
    Ok(())
}

on_both_devices!(a_frozen_batch_norm_needs_statistics);

#[test]
fn a_long_number_on_the_left_of_f64_is_told_once_for_its_line() {
    if env::var_os("MULTIPLY").is_some() {
        let x = Tensor::from_vec(vec![1.0_f64], [1]);
        for number in [1.0_f32 / 3.0, 1.0 / 7.0] {
            assert_eq!(values(&(number * &x)), [f64::from(number)]);
            assert_eq!(values(&(number * Tensor::ones([1]))), [f64::from(number)]);
            assert_eq!(values(&(0.1 * &x)), [0.1]);
        }
        return;
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["a_long_number_on_the_left", "--nocapture"])
        .env("MULTIPLY", "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    assert_eq!(said.matches("full_like").count(), 1, "{said}");
    assert!(said.contains(file!()), "{said}");
}

#[test]
fn integers_take_the_numbers_that_they_can_hold() {
    let _alone = common::alone();
    let x = Tensor::from_vec(vec![200_u8], [1]);
    assert!(common::panic_message(|| &x + 300).contains("does not fit u8"));
    let results = [&x + 55, 255 - &x, &x / 400, &x + 300.0];
    assert_eq!(results.map(|y| values(&y)[0]), [255.0, 55.0, 0.5, 500.0]);
    assert_eq!(values(&(x.to_dtype(DType::I32) + 300)), [500.0]);
    assert_eq!(values(&(x.gt(0) * 300)), [300.0]);
}

#[test]
fn a_mask_of_kept_keys_is_no_padding_mask() {
    #[eval_step]
    fn encode(layer: &nn::MultiheadAttention, mask: &Tensor) {
        layer.forward(&step.ones([2, 3, 4]), Mask::padding(mask));
    }
    let _alone = common::alone();
    let x = Tensor::randn([2, 1, 3, 4]);
    let mask = |rows: [i64; 6]| Tensor::from_vec(rows.to_vec(), [2, 3]);
    let (kept, layer) = (mask([1, 1, 1, 1, 1, 0]), nn::MultiheadAttention::new(4, 2));
    assert_eq!(
        values(&x.attention(&x, &x, Mask::keeping(&kept))),
        values(&x.attention(&x, &x, Mask::padding(&kept.eq(0))))
    );
    for honest in [[0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1], [1, 0, 0, 1, 1, 0]] {
        encode(&layer, &mask(honest).eq(1));
    }
    let future = Tensor::ones([3, 3]).triu(1).gt(0);
    let _ = x.attention(&x, &x, Mask::none().hiding(&future));
    let _ = x.attention(
        &x,
        &x,
        Mask::none().allowing(&Tensor::ones([3, 3]).triu(0).gt(0)),
    );
    assert_silent(Cause::InvertedMask);
    let _ = x.attention(&x, &x, Mask::none().allowing(&future));
    assert_said(Cause::InvertedMask, "only the future");
    encode(&layer, &kept.eq(1));
    assert_said(Cause::InvertedMask, "`Mask::keeping(&mask)`");
    let floats = kept.to_dtype(DType::F32);
    let refusal = common::panic_message(|| x.attention(&x, &x, Mask::keeping(&floats)));
    assert!(refusal.contains("`mask.ne(0)`"), "{refusal}");
}

#[test]
fn a_rule_for_saved_weights_must_pick_something() -> Result<()> {
    #[derive(Module)]
    struct Saved {
        body: nn::Linear,
        out: nn::Linear,
    }
    #[derive(Module)]
    struct Net {
        body: nn::Linear,
        head: nn::Linear,
    }
    let _alone = common::alone();
    let layer = |outputs| nn::Linear::new(2, outputs);
    let net = |outputs| Net {
        body: layer(2),
        head: layer(outputs),
    };
    let saved = Weights::from(
        Saved {
            body: layer(2),
            out: layer(3),
        }
        .state(),
    );
    let renamed = |old| saved.clone().rename(|name| name.replace(old, "head."));
    assert!(renamed("out.")?.load_partial(&net(3))?.missing.is_empty());
    assert_eq!(renamed("fc.")?.load_partial(&net(5))?.missing.len(), 2);
    let _ = saved.clone().transpose(|name| name.starts_with("body."));
    assert_silent(Cause::PicksNothing);

    assert_eq!(renamed("fc.")?.load_partial(&net(3))?.missing.len(), 2);
    assert_said(Cause::PicksNothing, "left out `out.bias`, `out.weight`");
    let _ = saved.transpose(|name| name.starts_with("trunk."));
    assert_said(Cause::PicksNothing, "are `body.weight`, `out.weight`");
    Ok(())
}

#[test]
fn a_loader_that_is_made_for_each_epoch_replays_its_draws() -> Result<()> {
    #[train_step]
    fn train(net: &nn::Linear, opt: &mut Sgd, loader: &Loader<Tensor>) -> Result<()> {
        for x in loader {
            opt.step(net.forward(&step.input(x)).sqr().mean().backward())?;
        }
        Ok(())
    }
    let _alone = common::alone();
    let noisy = |seed| Loader::new(6, 2, |rows| Tensor::randn([rows.len(), 2])).shuffle(seed);
    let plain = || Loader::new(6, 2, |rows| Tensor::ones([rows.len(), 2]));
    let (net, kept) = (nn::Linear::new(2, 1), noisy(0));
    let mut opt = Sgd::new(&net, 0.01);
    type Epoch<'a> = &'a dyn Fn(&mut Sgd, u64) -> Result<()>;
    let honest: [Epoch; 5] = [
        &|opt, _| train(&net, opt, &kept).map(|()| noisy(1).iter().for_each(drop)),
        &|opt, epoch| train(&net, opt, &noisy(epoch)),
        &|opt, _| train(&net, opt, &plain()),
        &|_, _| train(&net, &mut Sgd::new(&net, 0.01), &noisy(0)),
        &|opt, _| {
            Device::cpu().seed(0);
            train(&net, opt, &noisy(0))
        },
    ];
    for epoch in honest {
        (0..6).try_for_each(|number| epoch(&mut opt, number))?;
        assert_silent(Cause::ReplayedEpoch);
    }
    (0..4).try_for_each(|_| train(&net, &mut opt, &noisy(9)))?;
    assert_said(Cause::ReplayedEpoch, "Make it once");
    Ok(())
}

#[test]
fn a_shard_says_when_a_position_may_not_be_a_shards() {
    let _alone = common::alone();
    let whole = || Loader::new(40, 2, |rows| rows.to_vec());
    let resume = |mut loader: Loader<Vec<usize>>, position| {
        loader.seek(position);
        let first = loader.iter().next().unwrap()[0];
        (loader, first)
    };
    let (alone, first) = resume(whole().shard(0, 1), 3);
    let (shard, next) = resume(whole().shard(0, 2), alone.position());
    assert_eq!([first, next], [6, 8]);
    let _honest = [resume(whole(), 3), resume(whole().shard(1, 2), shard.len())];
    assert_silent(Cause::UnshardedPosition);
    let _unsure = resume(whole().shard(0, 2), 3);
    assert_said(Cause::UnshardedPosition, "`shard(0, 1)`");
}
