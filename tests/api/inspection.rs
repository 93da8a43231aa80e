//! Taps, summaries of gradients, and the names in errors.

use stepscope::{Statistics, Summary, TensorBoard, prelude::*};

use crate::common::{assert_close, panic_message};

on_both_devices!(
    taps_have_the_statistics_of_the_finite_values,
    a_summary_has_each_gradient_or_why_there_is_none,
    a_step_that_fails_for_a_nan_can_still_be_looked_at,
    many_taps_do_not_cut_a_step,
    errors_name_the_nearest_parameter,
);

fn numbers(summary: &Summary, name: &str, unit: f64) -> Vec<f64> {
    let Statistics {
        mean,
        std,
        largest,
        non_finite,
        ..
    } = summary.get(name).unwrap().unwrap();
    vec![mean / unit, std / unit, largest / unit, non_finite]
}

fn taps_have_the_statistics_of_the_finite_values(device: &Device) -> Result<()> {
    #[eval_step(call)]
    fn look(x: &Tensor) -> Summary {
        let x = step.input(x).tap("x");
        (&x * 1e-30).tap("x");
        (&x * 1e30).tap("huge");
        x.to_dtype(DType::Bf16)
            .tap("bf16")
            .narrow(0, 0, 0)
            .tap("empty");
        x.gt(0).tap("mask");
        (x * f32::NAN).tap("lost");
        step.taps()
    }
    let values = vec![1.0, f32::NAN, -7.0, f32::INFINITY, 3.0];
    let taps = look(&Tensor::from_vec(values, [5]).to(device)?);
    for (name, unit) in [("x", 1.0), ("x[1]", 1e-30), ("huge", 1e30), ("bf16", 1.0)] {
        assert_close(
            &numbers(&taps, name, unit),
            &[-1.0, (56.0_f64 / 3.0).sqrt(), 7.0, 0.4],
            1e-5,
        );
    }
    assert_close(
        &numbers(&taps, "mask", 1.0),
        &[0.6, 0.24_f64.sqrt(), 1.0, 0.0],
        1e-6,
    );
    assert_eq!(numbers(&taps, "empty", 1.0), [0.0; 4]);
    assert_eq!(numbers(&taps, "lost", 1.0), [0.0, 0.0, 0.0, 1.0]);
    let table = taps.to_string();
    assert_eq!(
        table.lines().nth(1),
        Some("x        -1.000e0     4.320e0     7.000e0      40.00%"),
        "{table}"
    );

    let folder = tempfile::tempdir()?;
    TensorBoard::new(folder.path())?.summary("values", &taps, 3)?;
    let file = std::fs::read(std::fs::read_dir(folder.path())?.next().unwrap()?.path())?;
    assert!(String::from_utf8_lossy(&file).contains("values/huge/non_finite"));
    Ok(())
}

fn a_summary_has_each_gradient_or_why_there_is_none(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn look(model: &[Param; 3], opt: &mut Sgd) -> Result<Summary> {
        let grads = (step.param(&model[0]).tap("unread").sqr() * &model[1])
            .sum()
            .backward();
        let summary = grads.summary(model);
        opt.step(grads).map(|()| summary)
    }
    let model = [(); 3].map(|()| Param::new(Tensor::from_vec(vec![1.0_f32, 2.0], [2])));
    model.to(device)?;
    model[1].set_frozen(true);
    let summary = look(&model, &mut Sgd::new(&model, 1.0))?;
    assert_close(&numbers(&summary, "0", 1.0), &[5.0, 3.0, 8.0, 0.0], 1e-6);
    assert!(
        summary
            .to_string()
            .ends_with("1     frozen\n2     no gradient"),
        "{summary}"
    );
    Ok(())
}

fn a_step_that_fails_for_a_nan_can_still_be_looked_at(device: &Device) -> Result<()> {
    #[train_step]
    fn train(weight: &Param, seen: &mut Option<Summary>) -> Result<()> {
        let grads = step.param(weight).sqrt().sum().backward();
        *seen = Some(grads.summary(weight));
        Sgd::new(weight, 1.0).step(grads)
    }
    let (weight, mut seen) = (
        Param::new(Tensor::from_vec(vec![-1.0_f32, 4.0], [2]).to(device)?),
        None,
    );
    assert!(train(&weight, &mut seen).and(device.synchronize()).is_err());
    assert_eq!(
        numbers(&seen.unwrap(), "param", 1.0),
        [0.25, 0.0, 0.25, 0.5]
    );
    Ok(())
}

fn many_taps_do_not_cut_a_step(device: &Device) -> Result<()> {
    const COUNT: usize = 100_000;
    #[eval_step(call)]
    fn look(start: &Tensor) -> (Summary, bool) {
        let (mut x, before) = (
            step.input(start) + step.arange(COUNT),
            start.device().memory().allocated,
        );
        for _ in 0..400 {
            x = (x + 1).tap("x");
        }
        (step.taps(), start.device().memory().allocated == before)
    }
    let (taps, nothing_ran) = look(&Tensor::scalar(0.0).to(device)?);
    let (count, spread) = (COUNT as f64, (COUNT as f64).powi(2) - 1.0);
    assert_close(
        &numbers(&taps, "x[399]", 1.0),
        &[
            400.0 + (count - 1.0) / 2.0,
            (spread / 12.0).sqrt(),
            count + 399.0,
            0.0,
        ],
        1e-9,
    );
    assert!(nothing_ran);
    Ok(())
}

fn errors_name_the_nearest_parameter(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn train(
        layers: &[nn::Linear],
        opt: &mut Sgd,
        after_1: for<'s> fn(Var<'s>) -> Var<'s>,
    ) -> Result<()> {
        let mut x = step.ones([2, 4]);
        for (number, layer) in layers.iter().enumerate() {
            x = layer.forward(&x);
            x = if number == 1 { after_1(x) } else { x };
        }
        opt.step(x.sum().backward())
    }
    let layers = [(); 4].map(|()| nn::Linear::new(4, 4));
    layers.to(device)?;
    let mut opt = Sgd::new(&layers, 0.1);
    let narrowed = panic_message(|| train(&layers, &mut opt, |x| x.narrow(1, 0, 3)));
    assert!(narrowed.contains("`2.weight`"), "{narrowed}");
    let reshaped = panic_message(|| train(&layers, &mut opt, |x| x.reshape([3])));
    assert!(reshaped.contains("`1.weight`"), "{reshaped}");
    assert!(!panic_message(|| Tensor::ones([2]).reshape([3])).contains("parameter"));

    device.set_detect_nan(true);
    let forward = train(&layers, &mut opt, |x| (-x.abs() - 1).ln());
    let backward = train(&layers, &mut opt, |x| (&x - x.stop_grad()).sqrt());
    device.set_detect_nan(false);
    for message in [forward, backward].map(|outcome| outcome.unwrap_err().to_string()) {
        assert!(message.contains("`1.weight`"), "{message}");
    }
    Ok(())
}
