//! Training a pretrained model further, in full or through low-rank changes.

use std::ops::Range;

use stepscope::prelude::*;

use crate::{
    common::{Meter, Outcome},
    model::Gpt2,
    text::Tokenizer,
};

const REPORT_EVERY: usize = 10;

/// A text whose last tenth is held out. Only the parts that are used become tokens.
pub struct Corpus<'a> {
    training: &'a str,
    /// The start of the last tenth.
    pub held_out: Vec<i64>,
    /// The end of the training text, for rows that would run past it.
    last_row: Vec<i64>,
    tokenizer: &'a Tokenizer,
}

/// Where the word at or after `position` starts, with its space, as the tokenizer would cut it.
fn word_start(text: &str, position: usize) -> usize {
    const LONGEST_WORD: usize = 64;
    let near = position..text.len().min(position + LONGEST_WORD);
    let space = near.clone().find(|at| text.as_bytes()[*at] == b' ');
    let character = || near.clone().find(|at| text.is_char_boundary(*at));
    space.or_else(character).unwrap_or(text.len())
}

impl<'a> Corpus<'a> {
    /// For rows of `length` predictions, or fewer if the text is shorter.
    pub fn new(
        text: &'a str,
        tokenizer: &'a Tokenizer,
        length: usize,
        held: usize,
    ) -> Outcome<Self> {
        let (training, rest) = text.split_at(word_start(text, text.len() * 9 / 10));
        let held_out = tokenizer.encode_start(rest, held)?;
        let (mut last_row, mut reach) = (Vec::new(), 0);
        while last_row.len() <= length && reach < training.len() {
            reach = training.len().min(2 * reach + 4 * length);
            last_row =
                tokenizer.encode(&training[word_start(training, training.len() - reach)..])?;
        }
        last_row.drain(..last_row.len().saturating_sub(length + 1));
        if held_out.len() < 2 || last_row.len() < 2 {
            return Err("the text is too short to hold out a tenth of it".into());
        }
        Ok(Corpus {
            training,
            held_out,
            last_row,
            tokenizer,
        })
    }

    /// The predictions in each row.
    pub fn length(&self) -> usize {
        self.last_row.len() - 1
    }

    /// Rows from random places in the training text.
    fn batch(&self, rows: usize) -> Outcome<Tensor> {
        let (mut tokens, width) = (Vec::<i64>::new(), self.last_row.len());
        for start in Tensor::randint(0..self.training.len() as i64, [rows]).to_vec::<i64>()? {
            let rest = &self.training[word_start(self.training, start as usize)..];
            let row = self.tokenizer.encode_start(rest, width)?;
            tokens.extend(if row.len() == width {
                &row
            } else {
                &self.last_row
            });
        }
        Ok(Tensor::from_vec(tokens, [rows, width]))
    }
}

pub struct Trainer<'a> {
    pub model: &'a Gpt2,
    pub corpus: &'a Corpus<'a>,
    pub meter: &'a mut Meter,
    pub rows: usize,
}

impl Trainer<'_> {
    /// Trains the parameters that are not frozen, and gives the mean loss of the last few steps.
    pub fn train(&mut self, steps: usize, rate: f64) -> Outcome<f32> {
        let mut opt = AdamW::new(self.model, rate)
            .group(
                |_, param| param.shape().len() < 2,
                Group::new().weight_decay(0.0),
            )
            .clip_norm(1.0);
        let schedule = Schedule::linear(rate, rate / 10.0, steps).warmup(steps / 10);
        let mut loss = f32::NAN;
        for start in (0..steps).step_by(REPORT_EVERY) {
            let end = steps.min(start + REPORT_EVERY);
            loss = self.take_steps(&mut opt, schedule, start..end)?;
            if !loss.is_finite() {
                return Err(format!("the loss is {loss} by step {end}. Try a lower --lr").into());
            }
            self.meter
                .say(format!("step {end:5}: train loss {loss:.4}"));
        }
        self.meter.pause()?;
        Ok(loss)
    }

    #[train_step]
    fn take_steps(
        &mut self,
        opt: &mut AdamW,
        schedule: Schedule,
        numbers: Range<usize>,
    ) -> Outcome<f32> {
        let mut total = Mean::default();
        for number in numbers {
            self.meter.step()?;
            opt.set_lr(schedule.at(number));
            let loss = self.model.loss(&step.input(self.corpus.batch(self.rows)?));
            opt.step(loss.backward())?;
            total += &loss;
        }
        Ok(total.value()?)
    }
}
