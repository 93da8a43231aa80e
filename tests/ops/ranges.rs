//! Values that an op cannot take fail their step, though only the device sees them.

use stepscope::prelude::*;

use crate::common::weights;

type Objective = for<'s> fn(&Var<'s>, &Var<'s>) -> Var<'s>;

/// Nothing reads the loss, so only the gradient can keep a check alive.
#[train_step]
fn train(model: &nn::Linear, opt: &mut Sgd, loss: Objective, data: &Tensor) -> Result<()> {
    let logits = model.forward(&step.ones([2, 3, 4]));
    opt.step(loss(&logits, &step.input(data)).backward())
}

fn a_value_out_of_range_cancels_its_step(device: &Device) -> Result<()> {
    let full = |value: f64| Tensor::full([2, 3, 4], value);
    let one_bad = |value: f64| full(0.25).slice_scatter(Tensor::full([1, 3, 4], value), 0, 1);
    let channels_first = Tensor::arange(8)
        .remainder(3)
        .reshape([2, 4])
        .one_hot(3)
        .t();
    let sampled: Objective = |x, p| x.nll(p.multinomial());
    let cases: [(Objective, Tensor, &str); 13] = [
        (
            |x, y| x.sigmoid().bce(y),
            one_bad(255.0),
            "target outside 0 to 1",
        ),
        (
            |x, y| x.sigmoid().bce(y),
            one_bad(-1.0),
            "target outside 0 to 1",
        ),
        (
            |x, y| x.bce_with_logits(y),
            one_bad(-1.0),
            "target outside 0 to 1",
        ),
        (
            |x, y| (x.sigmoid() * 0.5 + y).bce(1),
            one_bad(1.0),
            "bce_with_logits",
        ),
        (|x, y| x.cross_entropy(y), channels_first, "classes(1)"),
        (
            |x, p| (x * p.bernoulli()).sum(),
            one_bad(1.5),
            "`bernoulli`",
        ),
        (
            |x, p| (x * p.bernoulli()).sum(),
            one_bad(f64::NAN),
            "`bernoulli`",
        ),
        (sampled, one_bad(f64::NAN), "probabilities"),
        (sampled, one_bad(f64::INFINITY), "probabilities"),
        (sampled, one_bad(0.0), "probabilities"),
        (sampled, one_bad(-1.0), "probabilities"),
        (
            |x, y| (x * y.ceil().to_dtype(DType::I64).floor_divide(y.ne(0))).sum(),
            one_bad(0.0),
            "by zero",
        ),
        (
            |x, y| (x + x * x.step().arange(4).remainder(y.ne(0))).sum(),
            one_bad(0.0),
            "by zero",
        ),
    ];
    for (loss, bad, cause) in cases {
        let model = nn::Linear::new(4, 4);
        model.to(device)?;
        let (mut opt, before) = (Sgd::new(&model, 0.1).skip_non_finite(), weights(&model));
        let outcome = train(&model, &mut opt, loss, &bad.to(device)?);
        let error = outcome.and_then(|()| device.synchronize()).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::BadIndex, "{message}");
        assert!(
            message.contains(cause) && message.contains(file!()),
            "{message}"
        );
        assert_eq!(weights(&model), before);
        train(&model, &mut opt, loss, &full(0.25))?;
        assert_ne!(weights(&model), before);
    }
    Ok(())
}

fn honest_values_pass(device: &Device) -> Result<()> {
    let model = nn::Linear::new(4, 4);
    model.to(device)?;
    let mut opt = Sgd::new(&model, 0.1).skip_non_finite();
    let rounded = Tensor::randn([2, 3, 4]).softmax(-1).to_dtype(DType::Bf16);
    let padded = rounded.slice_scatter(Tensor::zeros([2, 1, 4]), 1, 2);
    train(&model, &mut opt, |x, y| x.cross_entropy(y), &padded)?;
    let last: Objective = |x, y| x.cross_entropy_with(y, CrossEntropy::new().classes(-1));
    train(&model, &mut opt, last, &Tensor::ones([2, 3, 4]))?;
    // A NaN is the optimizer's to skip.
    train(
        &model,
        &mut opt,
        |x, y| (x * y).sigmoid().bce(y),
        &Tensor::full([2, 3, 4], f32::NAN),
    )?;
    device.synchronize()?;
    assert_eq!(opt.skipped()?, 1);
    Ok(())
}

on_both_devices!(a_value_out_of_range_cancels_its_step, honest_values_pass);
