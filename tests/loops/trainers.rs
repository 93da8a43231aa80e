//! Loops inside users' own abstractions.

use stepscope::prelude::*;

use crate::fixture::*;

on_both_devices!(
    a_generic_trainer_with_mut_methods,
    a_trait_method_and_a_loss_closure,
    a_model_trains_on_another_thread
);

trait Model: Module {
    fn loss<'s>(&self, step: &'s Step, batch: &Batch) -> Var<'s>;

    #[train_step]
    fn train_on(&self, opt: &mut impl Optimizer, batch: &Batch) -> Result<f32> {
        let loss = self.loss(step, batch);
        opt.step(loss.backward())?;
        loss.item()
    }
}

impl Model for Mlp {
    fn loss<'s>(&self, step: &'s Step, (x, y): &Batch) -> Var<'s> {
        self.forward(&step.input(x)).mse(y)
    }
}

struct Trainer<M, O> {
    model: M,
    opt: O,
    step: usize,
    total: f64,
    history: Vec<f32>,
}

impl<M: Model, O: Optimizer> Trainer<M, O> {
    fn update(&mut self, loss: &Var) -> Result<()> {
        self.step += 1;
        self.opt.step(loss.backward())
    }

    #[train_step]
    fn fit<I: IntoIterator<Item = Batch>>(&mut self, data: I) -> Result<&[f32]> {
        for batch in data {
            let loss = self.model.loss(step, &batch);
            self.update(&loss)?;
            self.history.push(loss.item()?);
            self.total += loss;
        }
        Ok(&self.history)
    }
}

fn a_generic_trainer_with_mut_methods(device: &Device) -> Result<()> {
    let model = filled(Mlp::new(3, 2), 0, device)?;
    let opt = AdamW::new(&model, 0.05);
    let mut trainer = Trainer {
        model,
        opt,
        step: 0,
        total: 0.0,
        history: Vec::new(),
    };
    let total: f64 = trainer
        .fit(batches(4))?
        .iter()
        .copied()
        .map(f64::from)
        .sum();
    assert_eq!((trainer.step, trainer.total), (4, total));
    assert_as_pytorch("adamw", &trainer.model.state());
    Ok(())
}

#[train_step]
fn fit_with<T>(
    opt: &mut dyn Optimizer,
    data: &[T],
    loss: impl for<'s> Fn(&'s Step, &T) -> Var<'s>,
) -> Result<()> {
    for item in data {
        opt.step(loss(step, item).backward())?;
    }
    Ok(())
}

fn a_trait_method_and_a_loss_closure(device: &Device) -> Result<()> {
    let (model, data) = (filled(Mlp::new(3, 2), 0, device)?, batches(4));
    let mut opt = Sgd::new(&model, 0.1);
    model.train_on(&mut opt, &data[0])?;
    fit_with(&mut opt, &data[1..], |step, batch| model.loss(step, batch))?;
    assert_as_pytorch("sgd", &model.state());
    Ok(())
}

fn a_model_trains_on_another_thread(device: &Device) -> Result<()> {
    let (model, data) = (filled(Mlp::new(3, 2), 0, device)?, batches(4));
    let mut opt = AdamW::new(&model, 0.05);
    regress(&model, &mut opt, &data[..2])?;
    std::thread::scope(|scope| {
        scope
            .spawn(|| regress(&model, &mut opt, &data[2..]))
            .join()
            .unwrap()
    })?;
    assert_as_pytorch("adamw", &model.state());
    Ok(())
}
