//! `grad`, `backward` and `Grads`.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    derivatives_of_any_order_are_ordinary_code,
    a_missing_derivative_is_never_zero,
    grads_hold_the_parameters_that_were_reached,
    gradients_that_nothing_reads_are_never_computed,
    an_eval_step_has_no_history_and_no_updates,
    grad_spends_nothing,
);

fn param(value: f32, device: &Device) -> Result<Param> {
    Ok(Param::new(Tensor::scalar(value).to(device)?))
}

fn gap<'s>(a: &Var<'s>, b: &Var) -> Var<'s> {
    a - b
}

#[eval_step(call)]
fn derivatives_of_any_order_are_ordinary_code(device: &Device) -> Result<()> {
    let x = step.watch(Tensor::scalar(2.0).to(device)?);
    let mut y = gap(&(&x * &x * &x), &x);
    for expected in [11.0, 12.0, 6.0, 0.0, 0.0] {
        y = y.grad(&x);
        assert_eq!(y.item()?, expected);
    }
    let between = x.sqr();
    assert_eq!(between.sqr().grad(&between).item()?, 8.0);
    assert_eq!(x.grad(&x).item()?, 1.0);
    Ok(())
}

#[train_step]
fn a_missing_derivative_is_never_zero(device: &Device) -> Result<()> {
    let (tensor, w) = (Tensor::scalar(2.0), param(3.0, device)?);
    let (plain, watched, other) = (
        step.input(&tensor),
        step.watch(&tensor),
        step.watch(&tensor),
    );
    let y = &plain * &watched * &w;
    assert!(panic_message(|| y.grad(&plain)).contains("step.watch"));
    assert!(panic_message(|| y.grad(&other)).contains("not computed from"));
    assert_eq!(y.grad(&step.param(&w)).item()?, 4.0);
    Ok(())
}

#[train_step(call)]
fn grads_hold_the_parameters_that_were_reached(device: &Device) -> Result<()> {
    let [a, b, unused] = [
        param(2.0, device)?,
        param(3.0, device)?,
        param(4.0, device)?,
    ];
    let stopped = step.param(&unused).stop_grad();
    let grads: Grads = (step.param(&a) * &b * stopped).backward();
    assert!(grads.of(&unused).is_none());
    assert_eq!(grads.of(&a.share()).expect("it was reached").item()?, 12.0);
    let mut pairs = Vec::new();
    for (param, grad) in grads.iter() {
        pairs.push((param.snapshot().item()?, grad.item()?));
    }
    assert_eq!(pairs, [(2.0, 12.0), (3.0, 8.0)]);

    // One backward pass serves two optimizers, and each clips only its own gradients.
    Sgd::new(&a, 1.0).clip_norm(1.0).step(grads.clone())?;
    Sgd::new(&b, 1.0).clip_norm(8.5).step(grads.clone())?;
    assert_close(&weights(&[&a, &b]), &[1.0, -5.0], 1e-6);
    assert_eq!(
        Sgd::new(&unused, 1.0)
            .step(grads.clone())
            .unwrap_err()
            .kind(),
        ErrorKind::Usage
    );
    assert_eq!(grads.of(&b).expect("it was reached").item()?, 8.0);
    Ok(())
}

#[train_step]
fn gradients_that_nothing_reads_are_never_computed(device: &Device) -> Result<()> {
    let (small, large) = (
        Param::new(Tensor::ones([1, 512])),
        Param::new(Tensor::ones([512, 512])),
    );
    (&small, &large).to(device)?;
    let (mut opt, mut peaks) = (Sgd::new(&small, 1.0), Vec::new());
    for reads_large in [false, true] {
        device.reset_peak();
        let grads = step.param(&small).matmul(&large).mean().backward();
        let of_large = grads.of(&large).expect("it was reached");
        opt.step(grads)?;
        if reads_large {
            assert_eq!(of_large.max().item()?, 0.0);
        }
        drop(of_large);
        step.flush()?;
        peaks.push(device.memory().peak_allocated);
    }
    assert!(peaks[0] + 512 * 512 * 3 < peaks[1], "{peaks:?}");
    assert_eq!(weights(&small), [-1.0; 512]);
    Ok(())
}

#[eval_step]
fn assign_in_eval(w: &Param) -> Result<()> {
    step.assign(w, 5.0);
    Ok(())
}

#[eval_step]
fn an_eval_step_has_no_history_and_no_updates(device: &Device) -> Result<()> {
    let w = param(3.0, device)?;
    let grads = step.with_training(true, || step.param(&w).sqr()).backward();
    assert!(grads.of(&w).is_none());
    let errors = [
        Sgd::new(&w, 1.0).step(grads.clone()),
        GradSum::new().add(grads, 1),
        assign_in_eval(&w),
    ];
    for error in errors.map(Result::unwrap_err) {
        assert!(
            error.kind() == ErrorKind::Usage && error.to_string().contains("eval step"),
            "{error}"
        );
    }
    assert_eq!(w.snapshot().item()?, 3.0);
    Ok(())
}

#[train_step]
fn grad_spends_nothing(device: &Device) -> Result<()> {
    let (w, x) = (param(3.0, device)?, step.watch(Tensor::scalar(2.0)));
    let y = (&x * &w).sqr();
    assert_eq!([y.grad(&x).item()?, y.grad(&x).item()?], [36.0; 2]);
    assert_eq!(y.backward().of(&w).expect("it was reached").item()?, 24.0);
    assert!(panic_message(|| y.grad(&x)).contains("already spent"));
    Ok(())
}
