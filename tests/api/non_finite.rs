//! Gradients that are not finite reach no state, whichever way they would go.

use stepscope::prelude::*;

use crate::common::weights;

on_both_devices!(
    a_bad_batch_fails_its_step_and_leaves_no_trace,
    a_skipped_batch_is_counted_and_leaves_no_trace,
    an_optimizer_of_ones_own_is_guarded_too,
    each_batch_of_a_long_step_is_skipped_by_itself,
    a_masked_parameter_can_be_trained_by_hand,
    a_step_does_not_draw_the_same_bad_numbers_for_ever,
    running_statistics_ignore_a_bad_batch_without_an_update,
);

#[derive(Module)]
struct Net {
    linear: nn::Linear,
    norm: nn::BatchNorm,
}

impl Net {
    fn new(device: &Device) -> Result<Net> {
        device.seed(1);
        let net = Net {
            linear: nn::Linear::new(2, 3),
            norm: nn::BatchNorm::new(3),
        };
        net.to(device).map(|()| net)
    }

    fn loss<'s>(&self, x: &Var<'s>) -> Var<'s> {
        (self.norm.forward(&self.linear.forward(x)).tanh() - 0.3)
            .sqr()
            .mean()
    }
}

fn batch(first: f32) -> Tensor {
    Tensor::from_vec(vec![first, 2.0, -1.0, 0.5, 3.0, -2.0], [3, 2])
}

struct Run {
    net: Net,
    opt: AdamW,
    sum: Option<GradSum>,
    losses: Mean,
}

impl Run {
    #[train_step]
    fn step(&mut self, x: &Tensor, ends_window: bool) -> Result<()> {
        let loss = self.net.loss(&step.input(x));
        self.losses += &loss;
        let Some(sum) = &mut self.sum else {
            return self.opt.step(loss.backward());
        };
        sum.add(loss.backward(), 3)?;
        if ends_window {
            self.opt.step(sum.take(step))?;
        }
        Ok(())
    }
}

/// All the state after a run with `bad` batches between good ones, its errors and its skips.
fn train(
    device: &Device,
    skips: bool,
    accumulates: bool,
    bad: &[f32],
) -> Result<(Vec<f64>, usize, u64)> {
    let net = Net::new(device)?;
    let opt = AdamW::new(&net, 0.1);
    let opt = if skips { opt.skip_non_finite() } else { opt };
    let mut run = Run {
        net,
        opt,
        sum: accumulates.then(GradSum::new),
        losses: Mean::new(),
    };
    let mut errors = 0;
    for number in 0..6 {
        for (first, ends_window) in bad
            .iter()
            .map(|bad| (*bad, number % 3 == 0))
            .chain([(number as f32, number % 2 == 1)])
        {
            if let Err(error) = run
                .step(&batch(first), ends_window)
                .and(device.synchronize())
            {
                assert!(
                    error.kind() == ErrorKind::Nan && error.to_string().contains(file!()),
                    "{error}"
                );
                errors += 1;
            }
        }
    }
    let mut state = weights(&run.net);
    for (_, tensor) in run
        .opt
        .state()
        .iter()
        .filter(|(name, _)| name.contains("exp_avg") || name.ends_with("step"))
    {
        state.extend(tensor.to_vec::<f64>()?);
    }
    state.extend([run.losses.sum()?, run.losses.weight()?]);
    Ok((state, errors, run.opt.skipped()?))
}

fn leaves_no_trace(device: &Device, skips: bool) -> Result<()> {
    for accumulates in [false, true] {
        let (expected, ..) = train(device, skips, accumulates, &[])?;
        let (state, errors, skipped) =
            train(device, skips, accumulates, &[f32::NAN, f32::INFINITY])?;
        assert_eq!(state, expected);
        assert_eq!((errors, skipped), if skips { (0, 12) } else { (12, 0) });
    }
    Ok(())
}

fn a_bad_batch_fails_its_step_and_leaves_no_trace(device: &Device) -> Result<()> {
    leaves_no_trace(device, false)
}

fn a_skipped_batch_is_counted_and_leaves_no_trace(device: &Device) -> Result<()> {
    leaves_no_trace(device, true)
}

fn an_optimizer_of_ones_own_is_guarded_too(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn descend(net: &Net, x: &Tensor) -> Result<()> {
        for (param, gradient) in net.loss(&step.input(x)).backward().iter() {
            step.assign(param, step.param(param) - gradient * 0.1);
        }
        Ok(())
    }
    let net = Net::new(device)?;
    let before = weights(&net);
    let error = descend(&net, &batch(f32::NAN))
        .and(device.synchronize())
        .unwrap_err();
    assert_eq!((error.kind(), weights(&net)), (ErrorKind::Nan, before));
    Ok(())
}

fn each_batch_of_a_long_step_is_skipped_by_itself(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn train(weight: &Param, opt: &mut Sgd, sum: &mut GradSum, slopes: &[f32]) -> Result<Mean> {
        let mut seen = Mean::new();
        for slope in slopes {
            let (weight, slope) = (step.param(weight), step.scalar(*slope));
            seen += &slope;
            sum.add((weight * slope).backward(), 1)?;
            opt.step(sum.take(step))?;
        }
        Ok(seen)
    }
    let weight = Param::new(Tensor::scalar(0.0).to(device)?);
    let (mut opt, mut sum) = (Sgd::new(&weight, 1.0).skip_non_finite(), GradSum::new());
    let seen = train(
        &weight,
        &mut opt,
        &mut sum,
        &[1.0, f32::NAN, 2.0, 4.0, f32::NAN],
    )?;
    assert_eq!(
        (weights(&weight), seen.sum()?, opt.skipped()?),
        (vec![-7.0], 7.0, 2)
    );
    assert!(sum.is_empty());
    Ok(())
}

fn a_masked_parameter_can_be_trained_by_hand(device: &Device) -> Result<()> {
    #[train_step]
    fn descend(logits: &Param) -> Result<()> {
        let gradient = step
            .param(logits)
            .exp()
            .sum()
            .backward()
            .of(logits)
            .unwrap();
        step.assign(logits, step.param(logits) - gradient);
        Ok(())
    }
    let logits = Param::new(Tensor::from_vec(vec![0.0, f32::NEG_INFINITY], [2]).to(device)?);
    descend(&logits)?;
    assert_eq!(weights(&logits), [-1.0, f64::NEG_INFINITY]);
    Ok(())
}

fn a_step_does_not_draw_the_same_bad_numbers_for_ever(device: &Device) -> Result<()> {
    #[train_step]
    fn train(weight: &Param, opt: &mut Sgd) -> Result<()> {
        opt.step(((step.rand([1]) - 0.1).sqrt() * weight).sum().backward())?;
        step.flush()
    }
    let weight = Param::new(Tensor::zeros([1]).to(device)?);
    let mut opt = Sgd::new(&weight, 1.0);
    let failures = (0..200)
        .filter(|_| train(&weight, &mut opt).is_err())
        .count();
    assert!((1..70).contains(&failures), "{failures}");
    Ok(())
}

fn running_statistics_ignore_a_bad_batch_without_an_update(device: &Device) -> Result<()> {
    #[train_step]
    fn observe(net: &Net, x: &Tensor) {
        let _ = net.loss(&step.input(x));
    }
    let net = Net::new(device)?;
    observe(&net, &batch(f32::NAN));
    assert_eq!(net.norm.running_mean.snapshot().to_vec::<f32>()?, [0.0; 3]);
    assert_eq!(net.norm.running_var.snapshot().to_vec::<f32>()?, [1.0; 3]);
    Ok(())
}

#[test]
fn a_long_run_of_skips_is_warned_of_once() -> Result<()> {
    const NAME: &str = "non_finite::a_long_run_of_skips_is_warned_of_once";
    if std::env::var("SKIPPING").is_ok() {
        let net = Net::new(&Device::cpu())?;
        let opt = AdamW::new(&net, 0.1).skip_non_finite();
        let mut run = Run {
            net,
            opt,
            sum: None,
            losses: Mean::new(),
        };
        let firsts = [
            [f32::NAN; 20],
            [1.0; 20],
            [f32::NAN; 20],
            [f32::NAN; 20],
            [f32::NAN; 20],
        ];
        return (firsts.as_flattened().iter()).try_for_each(|first| run.step(&batch(*first), true));
    }
    let mut child = std::process::Command::new(std::env::current_exe()?);
    let output = child
        .args(["--exact", NAME, "--nocapture"])
        .env("SKIPPING", "1")
        .output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && said.matches("25 steps in a row").count() == 1,
        "{said}"
    );
    Ok(())
}
