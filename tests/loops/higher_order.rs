//! Losses that hold derivatives, and gradients taken at other weights.

use stepscope::prelude::*;

use crate::fixture::*;

on_both_devices!(
    a_gan_with_a_gradient_penalty,
    maml_on_stock_layers,
    sam_by_substitution,
    sam_by_assignment,
    forces_train_and_validate_in_one_function,
);

#[train_step]
fn a_gan_with_a_gradient_penalty(device: &Device) -> Result<()> {
    let generator = filled(Mlp::new(2, 3), 0, device)?;
    let critic = filled(Mlp::new(3, 1), 10, device)?;
    let mut generator_opt = AdamW::new(&generator, 0.02).betas(0.5, 0.9).clip_norm(0.1);
    let mut critic_opt = Sgd::new(&critic, 0.05);
    let share = pattern([5, 1], 7).abs();
    for (real, noise) in batches(3) {
        let (real, fake) = (step.input(real), generator.forward(&step.input(noise)));
        let between = step.watch(real.lerp(&fake, &share).detach());
        let slopes = critic.forward(&between).sum().grad(&between);
        let penalty = (slopes.norm_dim(1, false) - 1.0).sqr().mean();
        let gap = critic.forward(&fake.stop_grad()).mean() - critic.forward(&real).mean();
        critic_opt.step((gap + 10.0 * penalty).backward())?;
        // This sees the critic's new weights, and the clipping leaves out their gradients.
        generator_opt.step((-critic.forward(&fake).mean()).backward())?;
    }
    assert_as_pytorch("gan", &(generator, critic).state());
    Ok(())
}

fn maml_on_stock_layers(device: &Device) -> Result<()> {
    let layers = (Mlp::new(3, 4), nn::LayerNorm::new(4), nn::Linear::new(4, 2));
    let model = filled(layers, 0, device)?;
    meta_train(&model, &mut Sgd::new(&model, 0.1), &batches(8))?;
    assert_as_pytorch("maml", &model.state());
    Ok(())
}

#[train_step]
fn meta_train(
    model: &(Mlp, nn::LayerNorm, nn::Linear),
    opt: &mut Sgd,
    data: &[Batch],
) -> Result<()> {
    #[train_step]
    for tasks in data.chunks(4) {
        let loss = |(x, y): &Batch| {
            let features = model.1.forward(&model.0.forward(&step.input(x)));
            model.2.forward(&features).mse(y)
        };
        let mut total = step.scalar(0.0);
        for task in tasks.chunks(2) {
            let mut fast = Vec::new();
            for _ in 0..2 {
                fast = step.with_params(&fast, || {
                    let grads = loss(&task[0]).grads(model).into_iter();
                    Vec::from_iter(grads.map(|(param, grad)| (param.share(), &param - 0.1 * grad)))
                });
            }
            total += step.with_params(fast, || loss(&task[1]));
        }
        opt.step((total / 2).backward())?;
    }
    Ok(())
}

#[train_step]
fn sam_by_substitution(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let mut opt = Sgd::new(&model, 0.1).momentum(0.9);
    for (x, y) in &batches(3) {
        let loss = || model.forward(&step.input(x)).mse(y);
        let grads = loss().backward();
        let scale = 0.2 / grads.norm();
        let worst = grads
            .iter()
            .map(|(param, grad)| (param, param + grad.stop_grad() * &scale));
        opt.step(step.with_params(worst, loss).backward())?;
    }
    assert_as_pytorch("sam", &model.state());
    Ok(())
}

#[train_step]
fn sam_by_assignment(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let mut opt = Sgd::new(&model, 0.1).momentum(0.9);
    #[train_step]
    for (x, y) in &batches(3) {
        let grads = model.forward(&step.input(x)).mse(y).backward();
        let norm = grads
            .iter()
            .map(|(_, grad)| grad.sqr().sum())
            .sum::<Var>()
            .sqrt();
        let mut before = Vec::new();
        for (param, grad) in grads.iter() {
            before.push((param, step.param(param)));
            step.assign(param, step.param(param) + grad * 0.2 / &norm);
        }
        let at_worst = model.forward(&step.input(x)).mse(y).backward();
        for (param, value) in before {
            step.assign(param, value);
        }
        opt.step(at_worst)?;
    }
    assert_as_pytorch("sam", &model.state());
    Ok(())
}

#[train_step(if train)]
fn fit_forces(model: &Mlp, opt: &mut Sgd, data: &[Batch], train: bool) -> Result<f32> {
    let mut total = 0.0;
    for (positions, forces) in data {
        let positions = step.watch(positions);
        let loss = (-model.forward(&positions).sum().grad(&positions)).mse(forces);
        if train {
            opt.step(loss.backward())?;
        }
        total += loss;
    }
    Ok(total / data.len() as f32)
}

fn forces_train_and_validate_in_one_function(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 1), 0, device)?;
    let (mut opt, data) = (Sgd::new(&model, 0.1), shaped_batches(3, &[5, 3], &[5, 3]));
    fit_forces(&model, &mut opt, &data, true)?;
    let held_out = fit_forces(&model, &mut opt, &data, false)?;
    let mut state = model.state();
    state.insert("output", Tensor::scalar(held_out));
    assert_as_pytorch("forces", &state);
    Ok(())
}
