//! A network that guesses a docking score from the short substrings of a SMILES.

use stepscope::{data::Loader, prelude::*};

use crate::{common::Meter, library::Molecule};

const FEATURES: usize = 1024;
const HIDDEN: usize = 128;
const LONGEST_SUBSTRING: usize = 4;

/// `[molecules, FEATURES]`: how often each hashed substring occurs.
fn fingerprints(molecules: &[&Molecule]) -> Tensor {
    let mut counts = vec![0_f32; molecules.len() * FEATURES];
    for (molecule, counts) in molecules.iter().zip(counts.chunks_mut(FEATURES)) {
        for substring in
            (1..=LONGEST_SUBSTRING).flat_map(|length| molecule.smiles.as_bytes().windows(length))
        {
            let hash = substring.iter().fold(0_u32, |hash, byte| {
                (hash ^ u32::from(*byte)).wrapping_mul(0x9e37_79b1)
            });
            counts[(hash >> 16) as usize % FEATURES] += 1.0;
        }
    }
    Tensor::from_vec(counts, [molecules.len(), FEATURES])
}

#[derive(Clone, Copy)]
pub struct Recipe {
    pub steps: usize,
    pub rows: usize,
    pub seed: u64,
}

#[derive(Module)]
pub struct Surrogate {
    hidden: nn::Linear,
    out: nn::Linear,
}

impl Surrogate {
    pub fn new() -> Self {
        Surrogate {
            hidden: nn::Linear::new(FEATURES, HIDDEN),
            out: nn::Linear::new(HIDDEN, 1),
        }
    }

    fn forward<'s>(&self, counts: &Var<'s>) -> Var<'s> {
        let hidden = self.hidden.forward(&counts.log1p()).relu().dropout(0.2);
        self.out.forward(&hidden).squeeze(-1)
    }

    /// Learns the standardised scores, and gives the mean loss.
    #[train_step]
    pub fn fit(&self, docked: &[&Molecule], recipe: Recipe, meter: &mut Meter) -> Result<f32> {
        let counts = fingerprints(docked);
        let scores = Tensor::from_vec(
            docked.iter().map(|molecule| molecule.score).collect(),
            [docked.len()],
        );
        let scores = (&scores - scores.mean()) / (scores.std() + 1e-6);
        let batches = Loader::new(docked.len(), recipe.rows, move |rows| {
            let rows = Tensor::from_vec(rows.iter().map(|row| *row as i64).collect(), [rows.len()]);
            (counts.index_select(0, &rows), scores.index_select(0, &rows))
        });
        let batches = batches.shuffle(recipe.seed).prefetch(0);
        let schedule = Schedule::cosine(2e-3, 1e-4, recipe.steps);
        let (mut opt, mut total) = (AdamW::new(self, 0.0).weight_decay(0.1), Mean::default());
        for (number, (counts, scores)) in batches.cycle().take(recipe.steps).enumerate() {
            meter.step()?;
            opt.set_lr(schedule.at(number));
            let loss = self.forward(&step.input(&counts)).mse(&scores);
            opt.step(loss.backward())?;
            total += &loss; // the value alone: no graph can be kept by mistake
        }
        meter.pause()?;
        total.value()
    }

    #[eval_step]
    pub fn predict(&self, molecules: &[&Molecule]) -> Result<Vec<f32>> {
        let mut guesses = Vec::with_capacity(molecules.len());
        for batch in molecules.chunks(1024) {
            guesses.extend(
                self.forward(&step.input(fingerprints(batch)))
                    .to_vec::<f32>()?,
            );
        }
        Ok(guesses)
    }
}
