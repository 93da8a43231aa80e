//! A step that returns `Err` has changed nothing, and one that returns `Ok` has been applied.

use stepscope::prelude::*;

use crate::common::weights;

on_both_devices!(
    a_step_of_any_length_is_all_or_nothing,
    a_failure_that_a_nested_step_has_returned_is_not_returned_again,
    a_step_that_returns_an_earlier_failure_changes_nothing,
    a_refused_update_takes_the_other_changes_with_it,
    a_use_of_updated_weights_commits_and_the_error_says_so,
);

fn label(label: i64) -> Tensor {
    Tensor::from_vec(vec![label; 2], [2])
}

fn a_step_of_any_length_is_all_or_nothing(device: &Device) -> Result<()> {
    #[train_step(call)]
    fn train(
        model: &(nn::BatchNorm, nn::Linear),
        opt: &mut AdamW,
        seen: &mut Mean,
        lengths: [usize; 2],
        last: i64,
    ) -> Result<Tensor> {
        let x = model
            .0
            .forward(&step.input(Tensor::from_vec(vec![1.0_f32, 2.0, 4.0, 8.0], [2, 2])));
        seen.add(x.mean(), 1);
        let logits = model.1.forward(&x);
        let _kept = (0..lengths[0])
            .fold(logits.stop_grad(), |x, _| x.sin())
            .detach();
        opt.step(logits.cross_entropy(label(0)).backward())?;
        let later = (0..lengths[1]).fold(logits.stop_grad(), |x, _| x.sin());
        Ok(later.cross_entropy(label(last)).detach())
    }
    let mut trained = Vec::new();
    for lengths in [[1, 1], [5_000, 1], [1, 9_000]] {
        device.seed(0);
        let model = (nn::BatchNorm::new(2), nn::Linear::new(2, 2));
        model.to(device)?;
        let (mut opt, mut seen, before) = (AdamW::new(&model, 0.1), Mean::new(), weights(&model));
        let error = train(&model, &mut opt, &mut seen, lengths, 99).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("no parameter, and no other state"),
            "{error}"
        );
        assert_eq!(
            (weights(&model), seen.weight()?),
            (before, 0.0),
            "{lengths:?}"
        );
        train(&model, &mut opt, &mut seen, lengths, 1)?;
        trained.push((weights(&model), seen.weight()?));
    }
    for (weights, seen) in &trained {
        crate::common::assert_close(weights, &trained[0].0, 1e-5);
        assert_eq!(*seen, 1.0);
    }
    Ok(())
}

#[eval_step]
fn metric(x: &Tensor) -> Result<f32> {
    step.input(x).sum().item()
}

#[train_step]
fn add_one(table: &Param, opt: &mut Sgd, row: i64) -> Result<()> {
    let rows = step
        .input(Tensor::from_vec(vec![row], [1]))
        .embedding(table);
    metric(&rows.detach())?;
    opt.step((-rows).sum().backward())
}

fn a_failure_that_a_nested_step_has_returned_is_not_returned_again(device: &Device) -> Result<()> {
    let table = Param::new(Tensor::zeros([1, 1]).to(device)?);
    let mut opt = Sgd::new(&table, 1.0);
    assert!(add_one(&table, &mut opt, 9).is_err());
    add_one(&table, &mut opt, 0)?;
    assert_eq!(weights(&table), [1.0]);
    Ok(())
}

fn a_step_that_returns_an_earlier_failure_changes_nothing(device: &Device) -> Result<()> {
    #[train_step]
    fn count(counter: &Buffer) -> Result<()> {
        step.assign(counter, step.buffer(counter) + 1);
        metric(&Tensor::ones([1]))?;
        Ok(())
    }
    let counter = Buffer::new(Tensor::zeros([1]).to(device)?);
    counter.set(Tensor::ones([1]).index_select(0, Tensor::from_vec(vec![5_i64], [1])));
    assert_eq!(count(&counter).unwrap_err().kind(), ErrorKind::BadIndex);
    assert_eq!(weights(&counter), [0.0]);
    count(&counter)?;
    assert_eq!(weights(&counter), [1.0]);
    Ok(())
}

fn a_refused_update_takes_the_other_changes_with_it(device: &Device) -> Result<()> {
    #[train_step]
    fn train(model: &nn::BatchNorm, opt: &mut Sgd) -> Result<()> {
        opt.step(model.forward(&step.randn([4, 2])).sum().backward())
    }
    let model = nn::BatchNorm::new(2);
    model.to(device)?;
    let before = weights(&model);
    let error = train(&model, &mut Sgd::new(&nn::BatchNorm::new(2), 0.1)).unwrap_err();
    assert_eq!((error.kind(), weights(&model)), (ErrorKind::Usage, before));
    Ok(())
}

fn a_use_of_updated_weights_commits_and_the_error_says_so(device: &Device) -> Result<()> {
    #[train_step]
    fn train(weight: &Param, opt: &mut Sgd) -> Result<f32> {
        opt.step((-step.param(weight)).sum().backward())?;
        (step.zeros([2, 2]) + weight).cross_entropy(label(9)).item()
    }
    let weight = Param::new(Tensor::zeros([1]).to(device)?);
    let error = train(&weight, &mut Sgd::new(&weight, 1.0)).unwrap_err();
    assert!(error.to_string().contains("it stays"), "{error}");
    assert_eq!(weights(&weight), [1.0]);
    Ok(())
}
