//! An eval step inside a train step.

use stepscope::prelude::*;

use crate::common::{panic_message, weights};

on_both_devices!(
    an_eval_block_covers_the_outer_values,
    a_tensor_is_in_the_mode_of_the_running_step,
    an_eval_function_can_take_derivatives_and_turn_dropout_on,
);

#[train_step(call)]
fn an_eval_block_covers_the_outer_values(device: &Device) -> Result<()> {
    let model = (
        Param::new(Tensor::scalar(2.0)),
        Param::new(Tensor::scalar(3.0)),
        nn::BatchNorm::new(1),
    );
    model.to(device)?;
    let (before, outer) = (weights(&model.2), step);
    let x = step.ones([64, 1]) * &model.0;
    let target = #[eval_step]
    {
        assert!(!outer.is_training());
        assert!(Sgd::new(&model, 1.0).step(x.sum().backward()).is_err());
        model.2.forward(&x.dropout(0.5)) * &model.1 * &x
    };
    assert!(step.is_training());
    assert_eq!(target.min().item()?, target.max().item()?);
    let grads = (&x * &target).mean().backward();
    assert_eq!(grads.len(), 1);
    assert!((grads.of(&model.0).unwrap().item()? - 12.0).abs() < 1e-3);
    assert_eq!(weights(&model.2), before);
    Ok(())
}

fn an_eval_function_can_take_derivatives_and_turn_dropout_on(device: &Device) -> Result<()> {
    #[eval_step(call)]
    fn slope<'s>(x: &Var<'s>) -> Result<Var<'s>> {
        let dropped = step.with_training(true, || x.expand([256]).dropout(0.5));
        assert_eq!(dropped.min().item()?, 0.0);
        let x = x.watched();
        Ok(x.sqr().sum().grad(&x).stop_grad())
    }
    #[train_step(call)]
    fn train(weight: &Param) -> Result<f32> {
        let x = step.param(weight) * 1.0;
        let slope = slope(&x)?;
        assert!(panic_message(|| slope.sum().grad(&x)).contains("was not computed from"));
        (slope * x).sum().backward().of(weight).unwrap().item()
    }
    assert_eq!(train(&Param::new(Tensor::full([1], 3.0).to(device)?))?, 6.0);
    Ok(())
}

fn a_tensor_is_in_the_mode_of_the_running_step(device: &Device) -> Result<()> {
    #[train_step(if train)]
    fn least(ones: &Tensor, train: bool) -> Result<f32> {
        step.input(ones.dropout(0.5)).min().item()
    }
    let ones = Tensor::ones([256]).to(device)?;
    assert_eq!([least(&ones, true)?, least(&ones, false)?], [0.0, 1.0]);
    assert!(panic_message(|| ones.dropout(0.5)).contains("outside any step"));
    let (x, rate) = (ones, 0.5_f32);
    let advised = &x * Tensor::rand(x.shape()).ge(rate) / (1.0 - rate);
    assert_eq!([advised.min().item()?, advised.max().item()?], [0.0, 2.0]);
    Ok(())
}
