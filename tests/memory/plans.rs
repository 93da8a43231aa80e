//! `plan` tells the peak beforehand, and changes nothing.

use stepscope::{data::Loader, prelude::*};

use crate::models::{MIB, STYLES, Style, Trainer, batch, page, scaled, start_afresh};

on_both_devices!(
    a_plan_is_the_measured_peak,
    a_plan_under_a_limit_is_the_measured_peak,
    a_plan_changes_nothing,
    a_plan_leaves_accumulated_gradients_alone,
    a_model_too_large_to_hold_can_be_planned,
    changing_lengths_reserve_little_more_than_they_use,
);

fn assert_planned(
    device: &Device,
    case: &str,
    peaks_before_its_state: bool,
    mut steps: impl FnMut() -> Result<()>,
) -> Result<()> {
    let plan = device.plan(&mut steps)?;
    device.reset_peak();
    steps()?;
    // A plan gives what later steps need.
    if peaks_before_its_state {
        steps()?;
    }
    assert_eq!(plan.peak, device.memory().peak_allocated, "{case}\n{plan}");
    assert_eq!(
        plan.peak,
        plan.weights + plan.optimizer + plan.activations + plan.workspace + plan.tensors
    );
    Ok(())
}

fn a_plan_is_the_measured_peak(device: &Device) -> Result<()> {
    start_afresh(device)?;
    for precision in [Precision::F32, Precision::Bf16] {
        device.set_precision(precision);
        for style in STYLES {
            let mut trainer = Trainer::new(device, 2)?;
            // The first step makes the optimizer's state, and the later ones find it there.
            for lengths in [&[5][..], &[9], &[4, 12, 7]] {
                assert_planned(
                    device,
                    &format!("{precision:?} {style:?} {lengths:?}"),
                    device.is_cuda() && style == Style::ReadsFirst && lengths == [5],
                    || {
                        lengths
                            .iter()
                            .try_for_each(|length| trainer.train(&batch(3, *length, 0), style))
                    },
                )?;
            }
        }
    }
    device.set_precision(Precision::F32);
    assert_planned(device, "a model made inside", false, || {
        Trainer::new(device, 1)?.train(&batch(3, 8, 0), Style::Plain)
    })
}

fn a_plan_under_a_limit_is_the_measured_peak(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let (mut trainer, tokens) = (Trainer::new(device, 4)?, batch(scaled(device, 8), 16, 0));
    trainer.train(&tokens, Style::Plain)?;
    let usual = device.plan(|| trainer.train(&tokens, Style::Plain))?;
    device.set_memory_limit(Some(usual.peak - usual.activations / 3));
    assert_planned(device, "limited", false, || {
        trainer.train(&tokens, Style::Plain)
    })?;
    assert!(device.memory().peak_allocated <= usual.peak - usual.activations / 3);

    device.set_memory_limit(Some(
        usual.peak - usual.activations + usual.activations / 50,
    ));
    let refusal = device
        .plan(|| trainer.train(&tokens, Style::Plain))
        .unwrap_err();
    device.set_memory_limit(None);
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    Ok(())
}

fn a_plan_changes_nothing(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let run = |plans: bool| {
        let mut trainer = Trainer::new(device, 1)?;
        let loader = Loader::new(6, 2, |rows| batch(2, 6, rows[0]))
            .shuffle(1)
            .prefetch(0);
        for _ in 0..2 {
            let before = device.memory();
            if plans {
                device.plan(|| {
                    loader
                        .iter()
                        .try_for_each(|tokens| trainer.train(&tokens, Style::ReadsFirst))?;
                    assert_eq!(trainer.total.value()?, 1.0);
                    Ok(())
                })?;
            }
            assert_eq!(device.memory(), before);
            loader
                .iter()
                .try_for_each(|tokens| trainer.train(&tokens, Style::Plain))?;
        }
        Ok::<_, Error>((trainer.bits()?, trainer.total.value()?))
    };
    assert!(run(true)? == run(false)?);
    Ok(())
}

fn a_plan_leaves_accumulated_gradients_alone(device: &Device) -> Result<()> {
    /// Adds each slope as a gradient, and then takes their mean if asked to.
    #[train_step(call)]
    fn accumulate(w: &Param, sum: &mut GradSum, slopes: &[f32], take: bool) -> Result<f32> {
        for slope in slopes {
            sum.add((step.param(w) * slope).backward(), 1)?;
        }
        let mean = take.then(|| sum.take(step).of(w)).flatten();
        mean.map_or(Ok(0.0), |mean| mean.item())
    }
    start_afresh(device)?;
    let (w, mut sum) = (Param::new(Tensor::scalar(1.0).to(device)?), GradSum::new());
    device.plan(|| accumulate(&w, &mut sum, &[9.0], false).unwrap())?;
    assert!(sum.is_empty());
    accumulate(&w, &mut sum, &[1.0, 3.0], false)?;
    device.plan(|| accumulate(&w, &mut sum, &[9.0], true))?;
    assert!(!sum.is_empty());
    assert_eq!(accumulate(&w, &mut sum, &[], true)?, 2.0);
    Ok(())
}

fn a_model_too_large_to_hold_can_be_planned(device: &Device) -> Result<()> {
    const WIDTH: usize = 400_000;
    const LINE: u32 = line!() + 3;
    #[train_step]
    fn train(model: &nn::Linear, opt: &mut AdamW) -> Result<()> {
        let y = model.forward(&step.randn([8, WIDTH]));
        opt.step(y.sqr().mean().backward())
    }
    start_afresh(device)?;
    let mut escaped = None;
    let plan = device.plan(|| {
        let model = nn::Linear::new(WIDTH, WIDTH).without_bias();
        model.to(device)?;
        let mut opt = AdamW::new(&model, 1e-3);
        train(&model, &mut opt)?;
        escaped = Some(Tensor::ones([2]));
        train(&model, &mut opt)
    })?;
    let matrix = WIDTH * WIDTH * 4;
    assert_eq!(
        (plan.weights, plan.optimizer / MIB),
        (matrix, 2 * matrix / MIB),
        "{plan}"
    );
    let gradient = &plan.largest[0];
    assert_eq!(
        (
            gradient.bytes,
            &gradient.shape[..],
            gradient.location.line()
        ),
        (matrix, &[WIDTH, WIDTH][..], LINE)
    );
    assert!(plan.to_string().contains(&format!("{}:{LINE}", file!())));
    assert_eq!(device.memory().peak_reserved, 0);
    assert_eq!(
        escaped.unwrap().to_vec::<f32>().unwrap_err().kind(),
        ErrorKind::Usage
    );
    Ok(())
}

fn changing_lengths_reserve_little_more_than_they_use(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let mut trainer = Trainer::new(device, 2)?;
    for number in 0..12 {
        let length = 3 + number * 7 % 23;
        trainer.train(&batch(scaled(device, 4), length, number), Style::Plain)?;
    }
    let memory = device.memory();
    assert!(
        memory.peak_reserved <= memory.peak_allocated * 105 / 100 + 2 * page(device),
        "{memory:?}"
    );
    Ok(())
}
