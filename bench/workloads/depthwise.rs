//! One depthwise convolution, with the gradients of both its weight and its input.

use stepscope::prelude::*;

use crate::job::{Job, Setup};

#[derive(Module)]
struct Depthwise {
    image: Param,
    conv: nn::Conv2d,
}

#[train_step]
fn train(model: &Depthwise, opt: &mut Sgd) -> Result<Tensor> {
    let loss = model.conv.forward(&step.param(&model.image)).sqr().mean();
    opt.step(loss.backward())?;
    Ok(loss.detach())
}

pub fn job(setup: &Setup, channels: usize, kernel: usize) -> Result<Job> {
    let (rows, side) = setup.pick((8, 56), (2, 8));
    let conv = nn::Conv2d::new(channels, channels, kernel);
    let model = Depthwise {
        image: Param::new(Tensor::randn([rows, channels, side, side])),
        conv: conv.groups(channels).padding(kernel / 2).without_bias(),
    };
    model.to(&setup.device)?;
    let mut opt = Sgd::new(&model, 0.1);
    Ok(Job::training(model, move |model, _| train(model, &mut opt)))
}
