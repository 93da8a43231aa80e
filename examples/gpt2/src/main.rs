//! Scores text with, generates from and fine-tunes any GPT-2 on the Hugging Face hub or in a folder.

mod cache;
#[path = "../../common/mod.rs"]
mod common;
mod config;
mod finetune;
mod generate;
mod hub;
mod model;
mod pretrained;
mod repository;
mod score;
#[cfg(test)]
mod tests;
mod text;

use std::{path::PathBuf, process::ExitCode};

use common::{Flags, Meter, Outcome, positive};
use finetune::{Corpus, Trainer};
use generate::Sampling;
use pretrained::Pretrained;
use serde_json::{Value, json};
use stepscope::prelude::*;

/// Far more than any device trains on at once.
const MAX_BATCH_TOKENS: usize = 1 << 22;

/// Runs or fine-tunes a GPT-2 from the Hugging Face hub or a folder.
#[derive(clap::Parser)]
struct Arguments {
    #[arg(ignore_case = true)]
    command: Command,
    /// A name on the hub, or a folder with config.json, safetensors weights and a tokenizer
    #[arg(
        long,
        value_name = "NAME_OR_DIR",
        default_value = "openai-community/gpt2"
    )]
    model: String,
    /// How many tokens to score [1024], to generate [50], or to train on in each row [128]
    #[arg(long, value_name = "N", value_parser = positive)]
    tokens: Option<usize>,
    /// The text to continue
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        allow_hyphen_values = true
    )]
    prompt: String,
    #[command(flatten)]
    sampling: Sampling,
    /// Train low-rank changes of this rank, and merge them into the weights at the end
    #[arg(long, value_name = "RANK", value_parser = positive)]
    lora: Option<usize>,
    /// The peak learning rate [default: 1e-4, or 1e-3 with --lora]
    #[arg(long, value_name = "X", value_parser = common::non_negative)]
    lr: Option<f64>,
    /// How many tokens of the held-out last tenth to validate on
    #[arg(long, value_name = "N", default_value_t = 2048, value_parser = positive)]
    val_tokens: usize,
    /// The folder to save the model in, as `transformers` would
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Command {
    /// Give the mean next-token loss over the start of --data
    Score,
    /// Continue --prompt
    Generate,
    /// Train on --data, and give the held-out loss before and after
    Finetune,
    /// Write a tiny untrained GPT-2 to --out, to try the others with no download
    Init,
}

impl Arguments {
    fn text(&self) -> Outcome<String> {
        let path = self.flags.data.as_deref();
        common::read_text(path.ok_or("this command needs a text file: give --data PATH")?)
    }

    fn report(&self, results: Value) -> Outcome<()> {
        if self.flags.json {
            println!("{results}");
        }
        Ok(())
    }

    fn score(&self) -> Outcome<()> {
        let (text, device) = (self.text()?, self.flags.open_device(Precision::F32)?);
        let Pretrained {
            model, tokenizer, ..
        } = Pretrained::load(&self.model, &device)?;
        let tokens = tokenizer.encode_start(&text, self.tokens.unwrap_or(1024))?;
        if tokens.len() < 2 {
            return Err(
                "a score needs at least two tokens: one to read, and one to predict".into(),
            );
        }
        let loss = score::score(&model, &tokens, model.config.n_positions)?;
        println!(
            "loss {loss:.5}, perplexity {:.2}, over {} tokens",
            loss.exp(),
            tokens.len()
        );
        self.report(json!({ "loss": loss, "tokens": tokens.len() }))
    }

    fn generate(&self) -> Outcome<()> {
        let device = self.flags.open_device(Precision::F32)?;
        let Pretrained {
            model, tokenizer, ..
        } = Pretrained::load(&self.model, &device)?;
        let mut prompt = tokenizer.encode(&self.prompt)?;
        if prompt.is_empty() {
            let start = model.config.bos_token_id;
            prompt.push(start.ok_or("this model has no token that starts a text: give --prompt")?);
        }
        let context = model.config.n_positions;
        if prompt.len() > context {
            eprintln!(
                "the model reads only the last {context} of the prompt's {} tokens",
                prompt.len()
            );
        }
        let count = self.tokens.unwrap_or(50);
        let tokens = generate::generate(&model, &device, &prompt, count, self.sampling)?;
        let text = tokenizer.decode(&tokens)?;
        // A model can write any bytes, and a terminal would obey some of them.
        let is_command = |c: char| c.is_control() && c != '\n' && c != '\t';
        println!(
            "{}",
            format!("{}{text}", self.prompt).replace(is_command, " ")
        );
        self.report(json!({ "prompt": self.prompt, "text": text, "tokens": tokens.len() }))
    }

    fn finetune(&self) -> Outcome<()> {
        let (text, device) = (self.text()?, self.flags.open_device(Precision::Bf16)?);
        if let Some(folder) = &self.out {
            pretrained::make_folder(folder)?;
        }
        let mut pretrained = Pretrained::load(&self.model, &device)?;
        let Pretrained {
            model, tokenizer, ..
        } = &mut pretrained;
        let (steps, rows) = (
            self.flags.steps.unwrap_or(50),
            self.flags.batch.unwrap_or(4),
        );
        let length = self.tokens.unwrap_or(128).min(model.config.n_positions);
        if rows * length > MAX_BATCH_TOKENS {
            let most = MAX_BATCH_TOKENS / length;
            return Err(format!("--batch {rows} is too large: the most is {most}").into());
        }
        let corpus = &Corpus::new(&text, tokenizer, length, self.val_tokens.max(2))?;
        match self.lora {
            Some(rank) if rank > model.config.n_embd => {
                let width = model.config.n_embd;
                return Err(
                    format!("--lora {rank} is more than the model's width, {width}").into(),
                );
            }
            Some(rank) => model.add_lora(rank)?,
            None => {}
        }
        let params = model
            .named_params()
            .into_iter()
            .filter(|(_, param)| !param.is_frozen());
        let trained = Vec::from_iter(params.map(|(_, param)| param)).num_params();
        println!(
            "training {trained} of {} parameters on {device}",
            model.num_params()
        );

        let before = score::score(model, &corpus.held_out, corpus.length())?;
        println!("held-out loss {before:.4}");
        let meter = &mut Meter::new(&device, steps);
        let rate = self
            .lr
            .unwrap_or(if self.lora.is_some() { 1e-3 } else { 1e-4 });
        let train_loss = Trainer {
            model,
            corpus,
            meter,
            rows,
        }
        .train(steps, rate)?;
        model.merge_lora();
        let after = score::score(model, &corpus.held_out, corpus.length())?;
        meter.say(format!("held-out loss {after:.4}"));
        match &self.out {
            Some(folder) => pretrained.save(folder)?,
            None => meter.say("the model is not saved: --out DIR would keep it"),
        }
        let results = json!({
            "train_loss": train_loss,
            "initial_val_loss": before,
            "val_loss": after,
            "loss": after,
            "trained_params": trained,
        });
        Ok(meter.finish(self.flags.json, results)?)
    }

    fn init(&self) -> Outcome<()> {
        let folder = self
            .out
            .as_deref()
            .ok_or("init needs a folder: give --out DIR")?;
        if folder.join("config.json").exists() {
            return Err(format!("{folder:?} already holds a model").into());
        }
        Device::cpu().seed(self.flags.seed);
        let pretrained = Pretrained::random(2, 2, 128, 256)?;
        pretrained.save(folder)?;
        self.report(json!({ "params": pretrained.model.num_params() }))
    }
}

fn main() -> ExitCode {
    common::main(|arguments: Arguments| match arguments.command {
        Command::Score => arguments.score(),
        Command::Generate => arguments.generate(),
        Command::Finetune => arguments.finetune(),
        Command::Init => arguments.init(),
    })
}
