use stepscope::prelude::*;

#[train_step]
pub fn fit(generator: &Param, critic: &nn::Linear, opt: &mut Sgd, x: &Tensor) -> Result<()> {
    let fake = (step.input(x) * generator).stop_grad();
    opt.step(critic.forward(&fake).sum().backward())
}
