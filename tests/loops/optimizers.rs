//! The stock optimizers and a user's own.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(
    each_matches_pytorch,
    each_resumes_from_its_state,
    a_state_that_does_not_fit_changes_nothing,
    one_written_by_hand_matches_pytorch,
    an_optimizer_follows_its_model_to_the_device,
    tied_weights_get_one_update,
    updates_that_are_not_finite_can_be_skipped,
);

const CASES: [&str; 5] = ["sgd", "momentum", "nesterov", "adamw", "adamw_groups"];

fn optimizer(case: &str, model: &Mlp) -> Box<dyn Optimizer> {
    let biases = Group::new().lr_scale(0.5).weight_decay(0);
    match case {
        "sgd" => Box::new(Sgd::new(model, 0.1)),
        "momentum" => Box::new(Sgd::new(model, 0.1).momentum(0.9).weight_decay(0.05)),
        "nesterov" => Box::new(Sgd::new(model, 0.1).nesterov(0.9).clip_norm(0.3)),
        "adamw" => Box::new(AdamW::new(model, 0.05)),
        _ => Box::new(
            AdamW::new(model, 0.05)
                .betas(0.8, 0.9)
                .eps(1e-3)
                .weight_decay(0.2)
                .group(|name, _| name.ends_with("bias"), biases)
                .clip_norm(0.3),
        ),
    }
}

fn each_matches_pytorch(device: &Device) -> Result<()> {
    for case in CASES {
        let model = filled(Mlp::new(3, 2), 0, device)?;
        regress(&model, &mut optimizer(case, &model), &batches(4))?;
        assert_as_pytorch(case, &model.state());
    }
    Ok(())
}

fn each_resumes_from_its_state(device: &Device) -> Result<()> {
    let data = batches(4);
    for (case, stop) in CASES.into_iter().flat_map(|case| [(case, 0), (case, 2)]) {
        let first = filled(Mlp::new(3, 2), 0, device)?;
        let mut opt = optimizer(case, &first);
        regress(&first, &mut opt, &data[..stop])?;
        let saved = (first.state(), opt.state());
        // Training on must not reach into what was saved.
        regress(&first, &mut opt, &data)?;

        let second = filled(Mlp::new(3, 2), 50, device)?;
        let mut opt = optimizer(case, &second);
        opt.set_lr(7.0);
        second.load_state(&saved.0)?;
        opt.load_state(&saved.1)?;
        regress(&second, &mut opt, &data[stop..])?;
        assert_as_pytorch(case, &second.state());
    }
    Ok(())
}

fn a_state_that_does_not_fit_changes_nothing(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let mut opt = AdamW::new(&model, 0.05);
    let mut negative_rate = opt.state();
    negative_rate.insert("lr", Tensor::scalar(-1.0));
    let mut unknown_count = opt.state();
    unknown_count.insert("out.bias.step", Tensor::scalar(f32::NAN));
    let others = [
        Sgd::new(&model, 1.0).state(),
        AdamW::new(&Mlp::new(3, 5), 1.0).state(),
    ];
    for state in others.into_iter().chain([negative_rate, unknown_count]) {
        assert_eq!(
            opt.load_state(state).unwrap_err().kind(),
            ErrorKind::BadData
        );
    }
    regress(&model, &mut opt, &batches(4))?;
    assert_as_pytorch("adamw", &model.state());
    Ok(())
}

struct RmsProp {
    lr: f32,
    mean_squares: Vec<(String, Param, Tensor)>,
}

impl Optimizer for RmsProp {
    fn step(&mut self, grads: Grads<'_>) -> Result<()> {
        for (_, param, mean_square) in &mut self.mean_squares {
            let Some(grad) = grads.of(param) else {
                continue;
            };
            let step = grad.step();
            let next = 0.99 * &*mean_square + 0.01 * grad.sqr();
            step.assign(
                param,
                step.param(param) - self.lr * grad / (next.sqrt() + 1e-8),
            );
            *mean_square = next.detach();
        }
        Ok(())
    }

    fn lr(&self) -> f32 {
        self.lr
    }

    fn set_lr(&mut self, lr: f32) {
        self.lr = lr;
    }

    fn state(&self) -> State {
        self.mean_squares
            .iter()
            .map(|(name, _, value)| (name, value.clone()))
            .collect()
    }

    fn load_state(&mut self, state: &State) -> Result<()> {
        for (name, _, value) in &mut self.mean_squares {
            *value = state[name].clone();
        }
        Ok(())
    }
}

fn one_written_by_hand_matches_pytorch(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let start =
        |(name, param): (String, Param)| (name, param.share(), Tensor::zeros(param.shape()));
    let mean_squares = model.named_params().into_iter().map(start).collect();
    regress(
        &model,
        &mut RmsProp {
            lr: 0.01,
            mean_squares,
        },
        &batches(4),
    )?;
    assert_as_pytorch("rmsprop", &model.state());
    Ok(())
}

fn an_optimizer_follows_its_model_to_the_device(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, &Device::cpu())?;
    let mut opt = AdamW::new(&model, 0.05);
    for (batch, device) in batches(4)
        .chunks(1)
        .zip([device, &Device::cpu(), device, device])
    {
        model.to(device)?;
        regress(&model, &mut opt, batch)?;
        assert_eq!(model.out.weight.device(), *device);
    }
    assert_as_pytorch("adamw", &model.state());
    Ok(())
}

#[train_step]
fn tied_weights_get_one_update(device: &Device) -> Result<()> {
    let w = scalar_param(3.0, device)?;
    let tied = (w.share(), w.share());
    Sgd::new(&tied, 0.25).step((step.param(&tied.0) * &tied.1).backward())?;
    assert_eq!(w.snapshot().item()?, 3.0 - 0.25 * 6.0);
    Ok(())
}

fn updates_that_are_not_finite_can_be_skipped(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let mut data = batches(4);
    data.insert(2, (pattern([5, 3], 0), Tensor::full([5, 2], f32::NAN)));
    let mut opt = AdamW::new(&model, 0.05).skip_non_finite();
    regress(&model, &mut opt, &data)?;
    assert_as_pytorch("adamw", &model.state());
    assert_eq!(values(&opt.state()["out.bias.step"]), [4.0]);
    Ok(())
}
