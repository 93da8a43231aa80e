//! Gradient accumulation.

use stepscope::prelude::*;

use crate::fixture::*;

on_both_devices!(
    unequal_token_counts_and_a_partial_window_match_whole_batches,
    the_update_may_be_a_step_of_its_own,
    a_parameter_that_sits_out_counts_as_zero,
    a_failed_batch_adds_nothing,
    a_failed_update_can_be_tried_again,
);

type Bigram = (nn::Embedding, nn::Linear);

const TEXTS: [&[i64]; 5] = [
    &[1, 4, 2],
    &[6, 3, 3, 5, 1, 2],
    &[2, 5],
    &[4, 4, 1, 6, 3],
    &[5, 1, 6, 2],
];

fn bigram(device: &Device) -> Result<(Bigram, Sgd)> {
    let model = filled((nn::Embedding::new(7, 4), nn::Linear::new(4, 7)), 0, device)?;
    let opt = Sgd::new(&model, 0.5).momentum(0.9).clip_norm(0.8);
    Ok((model, opt))
}

fn loss<'s>(model: &Bigram, step: &'s Step, text: &[i64]) -> Var<'s> {
    let count = text.len() - 1;
    let tokens = step.input(Tensor::from_slice(&text[..count], [count]));
    let logits = model.1.forward(&model.0.forward(&tokens));
    logits.cross_entropy(Tensor::from_slice(&text[1..], [count]))
}

#[train_step]
fn unequal_token_counts_and_a_partial_window_match_whole_batches(device: &Device) -> Result<()> {
    let (model, mut opt) = bigram(device)?;
    let mut sum = GradSum::default();
    for (i, text) in TEXTS.iter().enumerate() {
        sum.add(loss(&model, step, text).backward(), text.len() - 1)?;
        if i % 2 == 1 || i + 1 == TEXTS.len() {
            opt.step(sum.take(step))?;
        }
    }
    assert_as_pytorch("accumulation", &model.state());
    Ok(())
}

#[train_step]
fn the_update_may_be_a_step_of_its_own(device: &Device) -> Result<()> {
    let (model, mut opt) = bigram(device)?;
    let mut sum = GradSum::new();
    for window in TEXTS.chunks(2) {
        #[train_step]
        for text in window {
            sum.add(loss(&model, step, text).backward(), (text.len() - 1) as f32)?;
        }
        opt.step(sum.take(step))?;
        assert!(sum.is_empty());
    }
    assert_as_pytorch("accumulation", &model.state());
    Ok(())
}

#[train_step]
fn a_parameter_that_sits_out_counts_as_zero(device: &Device) -> Result<()> {
    let experts = [scalar_param(0.0, device)?, scalar_param(0.0, device)?];
    let (mut sum, mut opt) = (GradSum::new(), Sgd::new(&experts, 1.0));
    for (expert, weight, updates) in [(0, 1.0, false), (1, 3.0, true), (0, 2.0, true)] {
        sum.add((step.param(&experts[expert]) * 8.0).backward(), weight)?;
        if updates {
            opt.step(sum.take(step))?;
        }
    }
    assert_eq!(crate::common::weights(&experts), [-2.0 - 8.0, -6.0]);
    Ok(())
}

#[train_step]
fn a_failed_batch_adds_nothing(device: &Device) -> Result<()> {
    let (model, mut opt) = bigram(device)?;
    let (mut sum, mut failures) = (GradSum::new(), Vec::new());
    for window in TEXTS.chunks(2) {
        #[train_step]
        for text in window.iter().flat_map(|text| [*text, &[1, 99, 2]]) {
            let added = sum.add(loss(&model, step, text).backward(), text.len() - 1);
            failures.extend(added.and(step.flush()).err().map(|error| error.kind()));
        }
        opt.step(sum.take(step))?;
    }
    assert_eq!(failures, [ErrorKind::BadIndex; 5]);
    assert_as_pytorch("accumulation", &model.state());
    Ok(())
}

#[train_step]
fn a_failed_update_can_be_tried_again(device: &Device) -> Result<()> {
    let w = scalar_param(0.0, device)?;
    let (mut sum, mut opt, mut log) = (GradSum::new(), Sgd::new(&w, 1.0), Vec::new());
    for (adds, fails) in [(true, true), (true, false), (false, true), (false, false)] {
        if adds {
            sum.add((step.param(&w) * 8.0).backward(), 2)?;
        } else {
            opt.step(sum.take(step))?;
        }
        let _lookup = step
            .ones([1])
            .index_select(0, Tensor::from_vec(vec![i64::from(fails)], [1]));
        assert_eq!(step.flush().is_err(), fails);
        log.push((sum.is_empty(), w.snapshot().item()?));
    }
    assert_eq!(log, [(true, 0.0), (false, 0.0), (false, 0.0), (true, -8.0)]);
    Ok(())
}
