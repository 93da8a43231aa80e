//! Trains a byte-level GPT on a text file, and prints a sample of what it has learned.

#[path = "../common/mod.rs"]
mod common;
mod corpus;
mod model;
mod resume;

use std::{path::PathBuf, process::ExitCode};

use common::{Flags, Meter, Outcome};
use corpus::Corpus;
use model::{Config, Gpt};
use resume::{Checkpoints, Progress};
use stepscope::prelude::*;

const DEFAULT_STEPS: usize = 200;
const VALIDATE_EVERY: usize = 250;
const REPORT_EVERY: usize = 50;

/// Trains a byte-level GPT. Without --data it learns from this project's own text.
#[derive(clap::Parser)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// The model: 0.8, 11 or 124 million parameters
    #[arg(long, default_value = "small", ignore_case = true)]
    size: Size,
    /// Resume from this file if it exists, and save to it now and then, at the end and on Ctrl-C
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<PathBuf>,
    /// Under torchrun or srun, keep only this rank's share of the optimizer's state
    #[arg(long)]
    shard: bool,
    /// Read the loss before or after every update, as many programs do, to see what that costs
    #[arg(long, value_name = "WHEN", ignore_case = true)]
    read_loss: Option<When>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Size {
    Small,
    Baby,
    Gpt2,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum When {
    Before,
    After,
}

impl Size {
    /// The model, the rows of a batch, and the peak learning rate.
    fn recipe(self) -> (Config, usize, f64) {
        let config = |layers, heads, width, context, vocabulary, dropout| Config {
            layers,
            heads,
            width,
            context,
            vocabulary,
            dropout,
        };
        match self {
            Size::Small => (config(4, 4, 128, 64, 256, 0.0), 32, 3e-3),
            Size::Baby => (config(6, 6, 384, 256, 256, 0.2), 64, 1e-3),
            Size::Gpt2 => (config(12, 12, 768, 1024, 50_304, 0.0), 16, 6e-4),
        }
    }
}

struct Trainer {
    world: World,
    model: Gpt,
    opt: AdamW,
    schedule: Schedule,
    corpus: Corpus,
    meter: Meter,
    progress: Progress,
    checkpoints: Checkpoints,
    read_loss: Option<When>,
}

impl Trainer {
    /// Takes steps until `end` are done, or Ctrl-C is pressed.
    // The loop's body names `step`, so each pass through it is one step. There is no `zero_grad`,
    // no `model.train()`, and no moving of batches to the device.
    #[train_step]
    fn train(&mut self, end: usize) -> Result<()> {
        let mut total = Mean::default();
        while self.progress.done < end && !self.checkpoints.stops_at_once() {
            self.meter.step()?;
            self.opt.set_lr(self.schedule.at(self.progress.done));
            let batch = self.corpus.random_batch()?;
            let loss = self
                .model
                .forward(&step.input(&batch.tokens))
                .cross_entropy(&batch.next);
            if self.read_loss == Some(When::Before) {
                loss.item()?;
            }
            self.opt.step(loss.backward())?;
            if self.read_loss == Some(When::After) {
                loss.item()?;
            }
            // This adds the value alone. Keeping `loss` itself would not compile.
            total += &loss;
            self.progress.done += 1;
        } // The step runs here, as one planned program, and all that it made is gone.
        self.progress.loss_sum += total.sum()?;
        Ok(())
    }

    /// The loss on the held-out text, in nats a byte. Ctrl-C cuts it short.
    // An eval step records no history and turns dropout off.
    #[eval_step]
    fn validate(&self) -> Result<f32> {
        let mut total = Mean::default();
        let batches = self.corpus.held_out_batches();
        for batch in batches.skip(self.world.rank()).step_by(self.world.size()) {
            let loss = self
                .model
                .forward(&step.input(&batch.tokens))
                .cross_entropy(&batch.next);
            total.add(loss, batch.next.numel());
            if self.checkpoints.stops_at_once() {
                break;
            }
        }
        self.world.mean(&total)
    }

    /// Trains and reports until `steps` are done. On Ctrl-C, it saves and exits.
    fn run(&mut self, steps: usize) -> Result<()> {
        while self.progress.reported < steps {
            let next_report = (self.progress.reported + 1).next_multiple_of(REPORT_EVERY);
            self.train(steps.min(next_report))?;
            self.meter.pause()?;
            let done = self.progress.done;
            let validates = done.is_multiple_of(VALIDATE_EVERY) || done >= steps;
            let val_loss = validates.then(|| self.validate()).transpose()?;
            let interrupted = self.checkpoints.interrupted()?;
            if !interrupted {
                self.meter.say(self.progress.report(&self.world, val_loss)?);
            }
            if interrupted || validates || self.checkpoints.is_due()? {
                self.checkpoints
                    .save(&self.model, &self.opt, &self.progress)?;
            }
            if interrupted {
                self.meter.say(format!(
                    "saved at step {done}: run the same command to go on"
                ));
                std::process::exit(resume::INTERRUPTED);
            }
        }
        Ok(())
    }
}

/// Continues from a line break, one byte a step.
#[eval_step]
fn sample(model: &Gpt, length: usize) -> Result<String> {
    const TEMPERATURE: f32 = 0.8;
    let mut text = vec![b'\n'];
    for _ in 0..length {
        let recent = &text[text.len().saturating_sub(model.context())..];
        let logits = model.forward(&step.input(Tensor::from_slice(recent, [1, recent.len()])));
        let of_bytes = logits.select(1, -1).narrow(-1, 0, 256);
        let next = (of_bytes / TEMPERATURE).softmax(-1).multinomial();
        text.extend(next.to_vec::<u8>()?);
    }
    // An untrained model writes any bytes, and a terminal would obey some of them.
    Ok(String::from_utf8_lossy(&text).replace(|c: char| c.is_control() && c != '\n', " "))
}

fn run(
    Arguments {
        flags,
        size,
        checkpoint,
        shard,
        read_loss,
    }: Arguments,
) -> Outcome<()> {
    let (config, rows, rate) = size.recipe();
    let (steps, rows) = (
        flags.steps.unwrap_or(DEFAULT_STEPS),
        flags.batch.unwrap_or(rows),
    );
    let corpus = Corpus::load(flags.data.as_deref(), config.context, rows)?;
    let world = flags.join_world(Precision::Bf16)?;
    let (device, ranks) = (world.device(), world.size());
    let model = Gpt::new(config);
    model.to(&device)?;
    if world.rank() == 0 {
        let others = if ranks > 1 {
            format!(", as one of {ranks} ranks")
        } else {
            String::new()
        };
        println!(
            "training {} parameters on {device}{others}, in {:?}",
            model.num_params(),
            device.precision()
        );
    }

    let mut opt = AdamW::new(&model, rate)
        .betas(0.9, 0.99)
        .weight_decay(0.1)
        .group(
            |_, param| param.shape().len() < 2,
            Group::new().weight_decay(0.0),
        )
        .clip_norm(1.0);
    let schedule = Schedule::cosine(rate, rate / 10.0, steps).warmup(100.min(steps / 5));
    let checkpoints = Checkpoints::new(checkpoint, &world)?;
    // With several ranks, each draws batches of its own in its steps, and updates average them.
    match shard {
        true => opt.replicate_sharded(&model, &world)?,
        false => opt.replicate(&model, &world)?,
    }
    let progress = checkpoints.resume(&model, &mut opt)?;
    let mut trainer = Trainer {
        model,
        opt,
        schedule,
        corpus,
        meter: Meter::of_rank(&world, steps.saturating_sub(progress.done)),
        progress,
        checkpoints,
        read_loss,
        world,
    };
    trainer.run(steps)?;
    trainer.meter.say(sample(&trainer.model, 200)?);

    let step_ms = trainer.meter.step_ms();
    let results = serde_json::json!({
        "train_loss": trainer.progress.train_loss,
        "val_loss": trainer.progress.val_loss,
        "best_val_loss": trainer.progress.best_val_loss,
        "tokens_per_s": if step_ms > 0.0 { (ranks * rows * config.context) as f64 * 1e3 / step_ms } else { 0.0 },
    });
    Ok(trainer.meter.finish(flags.json, results)?)
}

fn main() -> ExitCode {
    common::main(run)
}
