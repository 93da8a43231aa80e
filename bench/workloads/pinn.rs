//! A network that solves Burgers' equation, trained through its own second derivative.

use std::f32::consts::PI;

use stepscope::prelude::*;

use crate::job::{Job, Setup};

const WIDTH: usize = 64;
const VISCOSITY: f32 = 0.01 / PI;

struct Points {
    /// Where and when the equation must hold.
    x: Tensor,
    t: Tensor,
    /// Places at time zero, and the solution there.
    start: Tensor,
    wanted: Tensor,
}

#[train_step]
fn train(model: &nn::Sequential, opt: &mut AdamW, points: &Points) -> Result<Tensor> {
    let (x, t) = (step.watch(&points.x), step.watch(&points.t));
    let u = model.forward(&Var::cat(&[&x, &t], 1));
    let (u_x, u_t) = (u.sum().grad(&x), u.sum().grad(&t));
    let u_xx = u_x.sum().grad(&x);
    let residual = u_t + u * u_x - VISCOSITY * u_xx;
    let loss = residual.sqr().mean()
        + model
            .forward(&step.input(&points.start))
            .mse(&points.wanted);
    opt.step(loss.backward())?;
    Ok(loss.detach())
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (device, count) = (&setup.device, setup.pick(20_000, 100));
    let mut model = nn::Sequential::new();
    for layer in 0..setup.depth(8) {
        let inputs = if layer == 0 { 2 } else { WIDTH };
        model = model
            .with(nn::Linear::new(inputs, WIDTH))
            .with_fn(|x| x.tanh());
    }
    let model = model.with(nn::Linear::new(WIDTH, 1));
    model.to(device)?;
    let places = |count: usize| Tensor::rand([count, 1]) * 2.0 - 1.0;
    let start = places(200);
    let points = Points {
        x: places(count).to(device)?,
        t: Tensor::rand([count, 1]).to(device)?,
        start: Tensor::cat(&[&start, &start.zeros_like()], 1).to(device)?,
        wanted: (-(&start * PI).sin()).to(device)?,
    };
    let mut opt = AdamW::new(&model, 1e-3).weight_decay(0.0);
    Ok(Job::training(model, move |model, _| {
        train(model, &mut opt, &points)
    }))
}
