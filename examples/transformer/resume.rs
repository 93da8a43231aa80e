//! Stopping a run, and going on with it later as if it had never stopped.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use signal_hook::consts::{SIGINT, SIGTERM};
use stepscope::prelude::*;

use crate::{common::Outcome, model::Gpt};

/// The exit status that shells give to a program that Ctrl-C has ended.
pub const INTERRUPTED: i32 = 130;

/// What a run knows besides its model and optimizer. The schedule needs only `done`, and the batches
/// come from the random state, which a checkpoint keeps by itself.
pub struct Progress {
    pub done: usize,
    /// The steps that reports have covered, and the summed loss of those since.
    pub reported: usize,
    pub loss_sum: f64,
    pub train_loss: f32,
    pub val_loss: f32,
    pub best_val_loss: f32,
}

fn mean_over_ranks(world: &World, own: f64) -> Result<f32> {
    let mut mean = Mean::new();
    mean += own;
    world.mean(&mean)
}

impl Progress {
    /// Closes the steps since the last report, and describes them.
    pub fn report(&mut self, world: &World, val_loss: Option<f32>) -> Result<String> {
        let own = self.loss_sum / (self.done - self.reported) as f64;
        self.train_loss = mean_over_ranks(world, own)?;
        (self.reported, self.loss_sum) = (self.done, 0.0);
        let mut line = format!("step {:5}: train loss {:.4}", self.done, self.train_loss);
        if let Some(val_loss) = val_loss {
            (self.val_loss, self.best_val_loss) = (val_loss, self.best_val_loss.min(val_loss));
            line += &format!(", validation loss {val_loss:.4}");
        }
        Ok(line)
    }
}

/// With no path it saves nothing, and Ctrl-C ends the program at once.
pub struct Checkpoints {
    path: Option<PathBuf>,
    world: World,
    interrupted: Arc<AtomicBool>,
    last_saved: Instant,
    save_time: Duration,
}

impl Checkpoints {
    pub fn new(path: Option<PathBuf>, world: &World) -> Outcome<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        if let Some(path) = &path {
            // Found out now, and not after the training that it was to keep.
            let folder = path.with_file_name("").join(".");
            let made = std::fs::create_dir_all(path.with_file_name(""));
            made.and_then(|()| tempfile::tempfile_in(folder))
                .map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
            for signal in [SIGINT, SIGTERM] {
                signal_hook::flag::register(signal, interrupted.clone())?;
            }
        }
        Ok(Checkpoints {
            path,
            world: world.clone(),
            interrupted,
            last_saved: Instant::now(),
            save_time: Duration::ZERO,
        })
    }

    /// Ranks must stop and save together, whatever their own signals and clocks say.
    fn on_any_rank(&self, holds: bool) -> Result<bool> {
        Ok(mean_over_ranks(&self.world, u8::from(holds).into())? > 0.0)
    }

    pub fn interrupted(&self) -> Result<bool> {
        self.on_any_rank(self.interrupted.load(Ordering::Relaxed))
    }

    /// Whether Ctrl-C ends the work in hand. Several ranks go on to their next report.
    pub fn stops_at_once(&self) -> bool {
        self.world.size() == 1 && self.interrupted.load(Ordering::Relaxed)
    }

    /// Whether saving now would take no more than a twentieth of the time.
    pub fn is_due(&self) -> Result<bool> {
        self.on_any_rank(self.last_saved.elapsed() >= 20 * self.save_time)
    }

    pub fn resume(&self, model: &Gpt, opt: &mut AdamW) -> Outcome<Progress> {
        let found = self.path.as_ref().filter(|path| path.exists());
        if self.on_any_rank(found.is_some())? && found.is_none() {
            return Err(
                "only some ranks see the checkpoint: keep it on a shared file system".into(),
            );
        }
        let Some(path) = found else {
            return Ok(Progress {
                done: 0,
                reported: 0,
                loss_sum: 0.0,
                train_loss: f32::NAN,
                val_loss: f32::NAN,
                best_val_loss: f32::NAN,
            });
        };
        let saved = Checkpoint::load(path)?;
        saved.restore(model, opt)?;
        let progress = Progress {
            done: saved.get("step")?,
            reported: saved.get("reported")?,
            loss_sum: saved.get("loss_sum")?,
            train_loss: saved.get("train_loss")?,
            val_loss: saved.get("val_loss")?,
            best_val_loss: saved.get("best_val_loss")?,
        };
        if self.world.rank() == 0 {
            println!("resuming after step {}", progress.done);
        }
        Ok(progress)
    }

    pub fn save(&mut self, model: &Gpt, opt: &AdamW, progress: &Progress) -> Result<()> {
        let Some(path) = &self.path else {
            return Ok(());
        };
        let start = Instant::now();
        self.world.once(|| {
            Checkpoint::new(model, opt)
                .with("step", progress.done)
                .with("reported", progress.reported)
                .with("loss_sum", progress.loss_sum)
                .with("train_loss", progress.train_loss)
                .with("val_loss", progress.val_loss)
                .with("best_val_loss", progress.best_val_loss)
                .save(path)
        })?;
        (self.last_saved, self.save_time) = (Instant::now(), start.elapsed());
        Ok(())
    }
}
