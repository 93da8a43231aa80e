//! Another thread's work in the middle of a step.

use std::{sync::mpsc, thread, time::Duration};

use stepscope::prelude::*;

use crate::common::weights;

on_both_devices!(
    other_threads_see_an_assignment_once_its_step_commits,
    a_reader_of_a_pending_update_sees_the_whole_step,
    a_step_goes_after_one_that_commits_first,
    a_step_that_has_seen_a_replaced_value_fails,
);

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[train_step(call)]
fn add(weight: &Param, amount: f32, meanwhile: &dyn Fn(&Var)) -> Result<()> {
    let old = step.param(weight);
    Sgd::new(weight, amount).step((-&old).sum().backward())?;
    meanwhile(&old);
    Ok(())
}

fn other_threads_see_an_assignment_once_its_step_commits(device: &Device) -> Result<()> {
    #[train_step]
    fn count(counter: &Buffer) -> Result<Vec<f64>> {
        step.assign(counter, step.buffer(counter) + 1);
        Ok(elsewhere(|| weights(counter)))
    }
    let counter = Buffer::new(Tensor::zeros([1]).to(device)?);
    assert_eq!([count(&counter)?, count(&counter)?], [[0.0], [1.0]]);
    Ok(())
}

fn a_reader_of_a_pending_update_sees_the_whole_step(device: &Device) -> Result<()> {
    let model = (
        Param::new(Tensor::zeros([1])),
        Buffer::new(Tensor::zeros([1])),
    );
    model.to(device)?;
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        let model = &model;
        let reader = scope.spawn(move || receiver.recv().map(|()| weights(model)).unwrap());
        add(&model.0, 1.0, &|old| {
            sender.send(()).unwrap();
            thread::sleep(Duration::from_millis(20));
            old.step().assign(&model.1, 1);
        })?;
        assert_eq!(reader.join().unwrap(), [1.0, 1.0]);
        Ok(())
    })
}

fn a_step_goes_after_one_that_commits_first(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn raise(weight: &Param, amount: f32, meanwhile: &dyn Fn()) {
        step.assign(weight, step.param(weight) + amount);
        meanwhile();
    }
    let weight = Param::new(Tensor::zeros([1]).to(device)?);
    raise(&weight, 1.0, &|| elsewhere(|| raise(&weight, 10.0, &|| {})));
    assert_eq!(weights(&weight), [11.0]);
    Ok(())
}

fn a_step_that_has_seen_a_replaced_value_fails(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn double(weight: &Param, overtaken_early: bool) -> Result<()> {
        let doubled = step.param(weight) * 2;
        let overtake = || elsewhere(|| weight.set(weight.snapshot() + 7));
        overtaken_early.then(overtake);
        step.assign(weight, &doubled);
        doubled.item()?;
        (!overtaken_early).then(overtake);
        Ok(())
    }
    for overtaken_early in [true, false] {
        let weight = Param::new(Tensor::ones([1]).to(device)?);
        assert_eq!(
            double(&weight, overtaken_early).unwrap_err().kind(),
            ErrorKind::Conflict
        );
        assert_eq!(weights(&weight), [8.0]);
    }
    Ok(())
}
