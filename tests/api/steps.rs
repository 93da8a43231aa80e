//! The handle `step`.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    values_are_made_in_place,
    each_use_sees_the_version_of_its_time,
    substitutes_nest_and_end,
    a_failed_step_assigns_nothing,
    the_handle_can_be_renamed_and_passed_on,
);

#[eval_step]
fn values_are_made_in_place(device: &Device) -> Result<()> {
    let (noise, w) = (
        step.randn([40, 50]),
        Param::new(Tensor::ones([3]).to(device)?),
    );
    let sum =
        step.zeros(w.shape()) + step.ones(&[3]) + step.full(vec![3], 0.5) + step.arange(3) * &w;
    assert_eq!(sum.to_vec::<f32>()?, [1.5, 2.5, 3.5]);
    assert_eq!(
        (step.device(), sum.detach().device()),
        (device.clone(), device.clone())
    );
    assert_close(
        &[noise.mean().item()?.into(), noise.std().item()?.into()],
        &[0.0, 1.0],
        0.08,
    );
    assert_ne!(step.randn([]).item()?, step.randn([]).item()?);
    Ok(())
}

#[train_step]
fn each_use_sees_the_version_of_its_time(device: &Device) -> Result<()> {
    let w = Param::new(Tensor::scalar(1.0).to(device)?);
    let mut seen = vec![step.param(&w) * 1];
    step.assign(&w, step.param(&w) + 1);
    seen.push(step.param(&w) * 1);
    Sgd::new(&w, 1.0).step((-step.param(&w)).backward())?;
    seen.push(step.param(&w) * 1);
    w.set(Tensor::scalar(4.0));
    seen.push(step.param(&w) * 1);
    step.assign(&w, &Tensor::scalar(5.0));
    seen.push(step.param(&w) * 1);
    step.flush()?;
    assert_eq!(
        Var::stack(&seen, 0).to_vec::<f32>()?,
        [1.0, 2.0, 3.0, 4.0, 5.0]
    );
    Ok(())
}

#[train_step(call)]
fn substitutes_nest_and_end(device: &Device) -> Result<()> {
    let model = [
        Param::new(Tensor::scalar(1.0)),
        Param::new(Tensor::scalar(2.0)),
    ];
    model.to(device)?;
    let read = || (step.param(&model[0]) * 10 + &model[1]).item();
    let pairs = vec![
        (model[0].share(), step.scalar(3)),
        (model[1].share(), step.scalar(4)),
    ];
    let inner = || step.with_params([(&model[1], step.scalar(5))], read);
    assert_eq!(
        step.with_params(&pairs, || Ok::<_, Error>([read()?, inner()?, read()?]))?,
        [34.0, 35.0, 34.0]
    );
    panic_message(|| step.with_params(pairs, || panic!("the task failed")));
    assert_eq!(read()?, 12.0);
    Ok(())
}

#[train_step]
fn a_failed_step_assigns_nothing(device: &Device) -> Result<()> {
    let (w, count) = (
        Param::new(Tensor::zeros([2])),
        Buffer::new(Tensor::scalar(0.0)),
    );
    (&w, &count).to(device)?;
    let (mut mean, mut failures) = (Mean::new(), Vec::new());
    for index in [0_i64, 7, 1] {
        step.assign(&count, step.buffer(&count) + 1);
        step.assign(&w, step.param(&w) + 1);
        mean += step.scalar(index);
        mean += step
            .param(&w)
            .index_select(0, Tensor::from_vec(vec![index], [1]));
        failures.push(step.flush().err().map(|error| error.kind()));
    }
    assert_eq!(failures, [None, Some(ErrorKind::BadIndex), None]);
    assert_eq!((weights(&(w, count)), mean.value()?), (vec![2.0; 3], 1.0));
    Ok(())
}

fn noisy<'s>(x: &Var<'s>) -> Var<'s> {
    let step: &Step = x.step();
    if step.is_training() {
        x + step.ones(x.shape())
    } else {
        x.clone()
    }
}

#[train_step(as handle)]
fn the_handle_can_be_renamed_and_passed_on(device: &Device) -> Result<()> {
    for step in 0..2 {
        let x = handle.input(Tensor::scalar(step as f32).to(device)?);
        assert_eq!(
            handle.with_training(step == 1, || noisy(&x)).item()?,
            2.0 * step as f32
        );
    }
    Ok(())
}
