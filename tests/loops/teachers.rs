//! A second model that the optimizer does not train.

use stepscope::prelude::*;

use crate::{common::*, fixture::*};

on_both_devices!(
    a_moving_average_teacher,
    a_frozen_teacher_has_no_dropout,
    frozen_layers_still_pass_gradients_on
);

#[derive(Module)]
struct Normed(nn::BatchNorm, Mlp);

impl Normed {
    fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.1.forward(&self.0.forward(x))
    }
}

#[train_step]
fn a_moving_average_teacher(device: &Device) -> Result<()> {
    let student = filled(Normed(nn::BatchNorm::new(3), Mlp::new(3, 2)), 0, device)?;
    let (teacher, mut opt) = (student.deep_copy(), Sgd::new(&student, 0.1));
    for (x, y) in batches(4) {
        let x = step.input(x);
        let target = step
            .with_training(false, || teacher.forward(&x))
            .stop_grad();
        let guess = student.forward(&x);
        opt.step((guess.mse(y) + guess.mse(target)).backward())?;
        teacher.lerp_from(&student, 0.25);
    }
    assert_as_pytorch("mean_teacher", &(student, teacher).state());
    Ok(())
}

#[train_step]
fn a_frozen_teacher_has_no_dropout(device: &Device) -> Result<()> {
    let student = filled(Mlp::new(3, 2), 0, device)?;
    let teacher = filled(Mlp::new(3, 2), 10, device)?;
    let (before, mut opt) = (weights(&teacher), AdamW::new(&student, 0.05));
    for (x, _) in batches(3) {
        let x = step.input(x);
        let advice = step.with_training(false, || teacher.forward(&x.dropout(0.5)));
        let loss = (student.forward(&x) / 2.0).cross_entropy((advice / 2.0).softmax(-1));
        opt.step(loss.backward())?;
    }
    assert_as_pytorch("distillation", &student.state());
    assert_eq!(weights(&teacher), before);
    Ok(())
}

#[train_step]
fn frozen_layers_still_pass_gradients_on(device: &Device) -> Result<()> {
    let model = [scalar_param(2.0, device)?, scalar_param(3.0, device)?];
    let mut opt = Sgd::new(&model, 0.5);
    for frozen in [true, false] {
        model[1].set_frozen(frozen);
        opt.step((step.param(&model[0]) * &model[1]).backward())?;
    }
    assert_eq!(weights(&model), [2.0 - 1.5 - 1.5, 3.0 - 0.25]);
    Ok(())
}
