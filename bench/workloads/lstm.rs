//! A word-level language model, whose LSTM carries its state from step to step.

use stepscope::prelude::*;

use crate::job::{Job, Setup};

const DROPOUT: f64 = 0.5;

#[derive(Module)]
struct Words {
    embedding: nn::Embedding,
    lstm: nn::Lstm,
    head: nn::Linear,
}

#[train_step]
fn train(
    model: &Words,
    opt: &mut Sgd,
    state: &mut nn::LstmState,
    [words, next]: &[Tensor; 2],
) -> Result<Tensor> {
    let embedded = model.embedding.forward(&step.input(words)).dropout(DROPOUT);
    let (output, carried) = model.lstm.forward_from(&embedded, &*state);
    let loss = model
        .head
        .forward(&output.dropout(DROPOUT))
        .cross_entropy(next);
    opt.step(loss.backward())?;
    *state = carried.detach();
    Ok(loss.detach())
}

pub fn job(setup: &Setup) -> Result<Job> {
    let (length, rows, width, vocabulary) = setup.pick((35, 64, 650, 10_000), (8, 4, 32, 500));
    let model = Words {
        embedding: nn::Embedding::new(vocabulary, width),
        lstm: nn::Lstm::new(width, width)
            .num_layers(setup.depth(2))
            .dropout(DROPOUT),
        head: nn::Linear::new(width, vocabulary),
    };
    model.to(&setup.device)?;
    let mut opt = Sgd::new(&model, 20.0).clip_norm(0.25);
    let words = || Tensor::randint(0..vocabulary as i64, [length, rows]).to(&setup.device);
    let (batch, mut state) = ([words()?, words()?], model.lstm.zero_state(rows));
    Ok(Job::training(model, move |model, _| {
        train(model, &mut opt, &mut state, &batch)
    }))
}
