//! Bugs that elsewhere train a worse model and say nothing.

use std::collections::HashMap;

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(
    gradients_never_go_stale,
    dropout_is_off_in_eval,
    training_is_never_left_in_eval_mode,
    no_fused_op_cuts_the_gradient,
    a_gradient_cut_on_purpose_is_never_taken_for_zero,
    a_loss_never_broadcasts,
    the_optimizer_sees_every_layer,
    an_optimizer_of_another_model_is_an_error,
    spent_history_is_not_crossed_again,
    best_weights_stay_as_they_were,
);

#[train_step]
fn gradients_never_go_stale(device: &Device) -> Result<()> {
    let (a, b) = (scalar_param(0.0, device)?, scalar_param(0.0, device)?);
    let mut opt = Sgd::new(&(&a, &b), 1.0).momentum(0.0);
    for slope in [1.0, 10.0, 100.0] {
        let _unused = (step.param(&b) * 1000.0).backward();
        let used = if slope == 1.0 { &b } else { &a };
        opt.step((step.param(used) * slope).backward())?;
    }
    assert_eq!(weights(&(a, b)), [-110.0, -1.0]);
    Ok(())
}

#[train_step(if train)]
fn kept_share(ones: &Tensor, train: bool) -> Result<f32> {
    nn::Dropout::new(0.5)
        .forward(&step.input(ones))
        .gt(0)
        .to_dtype(DType::F32)
        .mean()
        .item()
}

fn dropout_is_off_in_eval(device: &Device) -> Result<()> {
    let ones = Tensor::ones([1000]).to(device)?;
    assert_close(&[kept_share(&ones, true)?.into()], &[0.5], 0.08);
    assert_eq!(kept_share(&ones, false)?, 1.0);
    Ok(())
}

#[train_step]
fn training_is_never_left_in_eval_mode(device: &Device) -> Result<()> {
    let ones = Tensor::ones([1000]).to(device)?;
    for _ in 0..2 {
        assert_eq!(kept_share(&ones, false)?, 1.0);
        #[eval_step]
        for _ in 0..9 {
            if !step.is_training() {
                break;
            }
        }
        panic_message(|| step.with_training(false, || panic!("the teacher failed")));
        assert_eq!(step.input(&ones).dropout(0.5).min().item()?, 0.0);
    }
    Ok(())
}

#[eval_step(call)]
fn no_fused_op_cuts_the_gradient(device: &Device) -> Result<()> {
    let ops: [for<'s> fn(&Var<'s>) -> Var<'s>; 7] = [
        |x| x.softmax(-1),
        |x| x.log_softmax(-1),
        |x| x.layer_norm(pattern([4], 1), pattern([4], 2), 1e-5),
        |x| x.rms_norm(pattern([4], 1), 1e-5),
        |x| x.gelu(),
        |x| x.attention(x, x, Mask::causal()),
        |x| x.cross_entropy(Tensor::arange(3).reshape([1, 1, 3])),
    ];
    let wide = |seed| pattern([1, 1, 3, 4], seed).to_dtype(DType::F64).to(device);
    let (at, along) = (wide(3)?, wide(4)?);
    for op in ops {
        // The value, and its first two derivatives along one direction.
        let measure = |by: f64| -> Result<Vec<f64>> {
            let x = step.watch(&at + &along * by);
            let value = op(&x).sin().sum();
            let slope = (value.grad(&x) * &along).sum();
            let bend = (slope.grad(&x) * &along).sum();
            Var::stack(&[value, slope, bend], 0).to_vec()
        };
        let (below, here, above) = (measure(-1e-5)?, measure(0.0)?, measure(1e-5)?);
        let differences = [0, 1].map(|order| (above[order] - below[order]) / 2e-5);
        assert_close(&here[1..], &differences, 1e-6);
        assert!(differences.iter().all(|slope| slope.abs() > 1e-4));
    }
    Ok(())
}

#[train_step]
fn a_gradient_cut_on_purpose_is_never_taken_for_zero(device: &Device) -> Result<()> {
    let w = scalar_param(2.0, device)?;
    let (mut opt, x) = (Sgd::new(&w, 1.0), step.watch(Tensor::ones([3])));
    let y = &x * &w;
    let cuts = [
        y.stop_grad(),
        step.input(y.detach()),
        y.argmax(0).to_dtype(DType::F32),
    ];
    let [first, second, third] = cuts.each_ref().map(|cut| cut.sum());
    let loss = first + second + third;
    assert!(panic_message(|| loss.grad(&x)).contains("was not computed from"));
    let error = opt.step(loss.backward()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Usage && error.to_string().contains("detach()"),
        "{error}"
    );
    Ok(())
}

#[eval_step(call)]
fn a_loss_never_broadcasts(device: &Device) -> Result<()> {
    let losses: [for<'s> fn(&Var<'s>, &Tensor) -> Var<'s>; 5] = [
        |x, y| x.mse(y),
        |x, y| x.l1(y),
        |x, y| x.huber(y, 1.0),
        |x, y| x.bce_with_logits(y),
        |x, y| x.cross_entropy(y),
    ];
    let column = step.input(Tensor::ones([4, 1]).to(device)?);
    for loss in losses {
        for shape in [&[4][..], &[1, 1], &[4, 2], &[]] {
            let message = panic_message(|| loss(&column, &Tensor::ones(shape)));
            assert!(
                message.contains("[4, 1]") && message.contains(&format!("{shape:?}")),
                "{message}"
            );
        }
    }
    Ok(())
}

/// Layers in the plain containers that PyTorch does not look into.
#[derive(Module)]
struct Nested {
    list: Vec<(nn::Linear, Option<Box<nn::Linear>>)>,
    by_name: HashMap<&'static str, [nn::Linear; 1]>,
}

#[train_step(call)]
fn the_optimizer_sees_every_layer(device: &Device) -> Result<()> {
    let layer = || nn::Linear::new(2, 2);
    let model = Nested {
        list: vec![(layer(), Some(Box::new(layer())))],
        by_name: HashMap::from([("head", [layer()])]),
    };
    model.to(device)?;
    let layers = [
        &model.list[0].0,
        model.list[0].1.as_ref().unwrap(),
        &model.by_name["head"][0],
    ];
    let before = weights(&layers);
    let output = layers
        .iter()
        .fold(step.ones([1, 2]), |x, layer| layer.forward(&x));
    Sgd::new(&model, 1.0).step(output.sum().backward())?;
    assert_eq!(before.len(), 18);
    assert!(
        before
            .iter()
            .zip(weights(&layers))
            .all(|(old, new)| (old - new).abs() > 0.0)
    );
    Ok(())
}

fn an_optimizer_of_another_model_is_an_error(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let error = regress(&model.deep_copy(), &mut Sgd::new(&model, 0.1), &batches(1)).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Usage && error.to_string().contains("another module"),
        "{error}"
    );
    Ok(())
}

#[train_step(call)]
fn spent_history_is_not_crossed_again(device: &Device) -> Result<()> {
    let w = scalar_param(3.0, device)?;
    let shared = step.param(&w).sqr();
    let (grads, first) = ((&shared * 2.0).backward(), line!());
    let (message, second) = (panic_message(|| shared.exp().backward()), line!());
    let names = |line: u32| message.contains(&format!("{}:{line}:", file!()));
    assert!(names(first) && names(second), "{message}");
    assert!(panic_message(|| grads.of(&w).unwrap().sqr().backward()).contains("already spent"));
    // The parameter itself is never spent.
    assert_eq!(step.param(&w).sqr().backward().of(&w).unwrap().item()?, 6.0);
    assert_eq!(grads.of(&w).unwrap().item()?, 12.0);
    Ok(())
}

#[train_step]
fn best_weights_stay_as_they_were(device: &Device) -> Result<()> {
    let w = scalar_param(16.0, device)?;
    let (mut opt, mut kept) = (Sgd::new(&w, 0.25), Vec::new());
    for _ in 0..4 {
        let before = step.param(&w).detach();
        opt.step(step.param(&w).sqr().backward())?;
        kept.push((before, w.snapshot(), w.state(), w.deep_copy()));
    }
    for ((before, snapshot, state, copy), expected) in kept.into_iter().zip([8.0, 4.0, 2.0, 1.0]) {
        w.load_state(&state)?;
        assert_eq!(
            [
                before.item()? / 2.0,
                snapshot.item()?,
                copy.snapshot().item()?
            ],
            [expected; 3]
        );
        assert_eq!(w.snapshot().item()?, expected);
    }
    Ok(())
}
