//! Text as bytes, and batches cut from it.

use std::path::Path;

use stepscope::{data::TextFile, prelude::*};

use crate::common::{self, Outcome};

/// What the example learns from when it is given no file.
const OWN_TEXT: &[&str] = &[
    include_str!("../../README.md"),
    include_str!("../../docs/architecture.md"),
    include_str!("../../docs/distributed.md"),
    include_str!("../../docs/errors.md"),
    include_str!("../../docs/memory.md"),
    include_str!("../../docs/ops.md"),
    include_str!("../../docs/pytorch.md"),
    include_str!("../../docs/tools.md"),
    include_str!("../../docs/tutorial.md"),
    include_str!("../../docs/weights.md"),
];

/// Rows of tokens, and the token that follows each.
pub struct Batch {
    pub tokens: Tensor,
    pub next: Tensor,
}

impl Batch {
    /// From windows of one length, each a byte longer than its row.
    fn new(windows: &[&[u8]]) -> Self {
        let length = windows[0].len() - 1;
        let shifted = |by: usize| {
            let bytes = windows.iter().flat_map(|window| &window[by..by + length]);
            Tensor::from_vec(
                bytes.map(|byte| i64::from(*byte)).collect(),
                [windows.len(), length],
            )
        };
        Batch {
            tokens: shifted(0),
            next: shifted(1),
        }
    }
}

pub struct Corpus {
    training: Vec<u8>,
    /// The last tenth.
    held_out: Vec<u8>,
    context: usize,
    rows: usize,
}

/// Far more than any device trains on at once.
const MAX_BATCH_TOKENS: usize = 1 << 26;

fn read(path: &Path) -> Outcome<Vec<u8>> {
    let bytes = common::read_whole(TextFile::open_as_bytes(path)?, path)?;
    if bytes.contains(&0) && str::from_utf8(&bytes).is_err() {
        return Err(format!("{path:?} is not text. Save the file as UTF-8").into());
    }
    Ok(bytes)
}

impl Corpus {
    pub fn load(path: Option<&Path>, context: usize, rows: usize) -> Outcome<Self> {
        if rows * context > MAX_BATCH_TOKENS {
            return Err(format!(
                "--batch {rows} is too large: the most at this size is {}",
                MAX_BATCH_TOKENS / context
            )
            .into());
        }
        let mut training = path.map_or_else(|| Ok(OWN_TEXT.concat().into_bytes()), read)?;
        let (length, least) = (training.len(), ((context + 1) * 10).div_ceil(9));
        if let Some(path) = path.filter(|_| length < least) {
            return Err(format!(
                "{path:?} is too short: it has {length} bytes, and this size of model needs {least}"
            )
            .into());
        }
        let held_out = training.split_off(length * 9 / 10);
        Ok(Corpus {
            training,
            held_out,
            context,
            rows,
        })
    }

    /// Windows from random places in the training text.
    pub fn random_batch(&self) -> Result<Batch> {
        let starts = Tensor::randint(0..(self.training.len() - self.context) as i64, [self.rows]);
        let window = |start: i64| &self.training[start as usize..][..=self.context];
        Ok(Batch::new(&Vec::from_iter(
            starts.to_vec()?.into_iter().map(window),
        )))
    }

    /// Batches that predict every held-out byte but the first, once.
    pub fn held_out_batches(&self) -> impl Iterator<Item = Batch> {
        let text = &self.held_out;
        let window = move |start| &text[start..text.len().min(start + self.context + 1)];
        (0..text.len() - 1)
            .step_by(self.context * self.rows)
            .flat_map(move |first| {
                let windows = Vec::from_iter(
                    (first..text.len() - 1)
                        .step_by(self.context)
                        .take(self.rows)
                        .map(window),
                );
                Vec::from_iter(windows.chunk_by(|a, b| a.len() == b.len()).map(Batch::new))
            })
    }
}
