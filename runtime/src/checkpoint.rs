//! Everything that a run needs in order to go on as if it had never stopped.

use std::{
    fmt::{self, Display},
    path::Path,
    str::FromStr,
};

use crate::{
    device::DryRun,
    error::{Error, Result},
    io::{
        self, quoted,
        safetensors::{Checksums, IF_EDITED, Notes},
    },
    nn::{self, CHECKPOINT_MODEL, CHECKPOINT_NOTE, Module, State, WeightSource, Weights},
    optim::Optimizer,
    random::{self, Position},
};

const VERSION: &str = "2";
/// Version 1 differs only in what it lacks: the optimizer's settings, and the checksum of the shapes.
const READABLE: [&str; 2] = ["1", VERSION];
const OPTIMIZER: &str = "optimizer/";
const SEED: &str = "random/seed";
const COUNTER: &str = "random/counter";
const RANKS: &str = "random/ranks";

/// A model, its optimizer and the random state at one moment, with whatever else the run counts on:
/// the step's number, which is all that a [`Schedule`](crate::Schedule) needs, a loader's position,
/// or more states. A run that is restored from one goes on bit for bit.
///
/// The file is a safetensors file with a version and checksums. Saving replaces it in one move, so
/// a kill or a full disk leaves the last one whole.
///
/// ```
/// use stepscope::prelude::*;
///
/// # let path = std::env::temp_dir().join("stepscope-doc.checkpoint");
/// let model = nn::Linear::new(4, 1);
/// let mut opt = AdamW::new(&model, 1e-3);
/// Checkpoint::new(&model, &opt).with("step", 500).save(&path)?;
///
/// let saved = Checkpoint::load(&path)?;
/// saved.restore(&model, &mut opt)?;
/// assert_eq!(saved.get::<usize>("step")?, 500);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Checkpoint {
    tensors: Weights,
    notes: Notes,
}

fn value_note(name: &str) -> String {
    format!("value/{name}")
}

/// Both the note that says that the state is there, and the start of its tensors' names.
fn state_prefix(name: &str) -> String {
    format!("state/{}/", name.replace('%', "%25").replace('/', "%2F"))
}

impl Checkpoint {
    /// Takes snapshots, which cost memory only once training moves on. Quantized weights are kept as
    /// their bytes. For several models pass a tuple, and add further optimizers with [`Checkpoint::with_state`].
    ///
    /// # Panics
    /// If two parameters or buffers have one name.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), optimizer: &(impl Optimizer + ?Sized)) -> Self {
        let (Position { seed, counter }, ranks) = random::state();
        let notes = [
            (CHECKPOINT_NOTE.to_owned(), VERSION.to_owned()),
            (SEED.to_owned(), seed.to_string()),
            (COUNTER.to_owned(), counter.to_string()),
            (RANKS.to_owned(), ranks.to_string()),
        ];
        let mut checkpoint = Checkpoint {
            tensors: State::new().into(),
            notes: notes.into(),
        };
        checkpoint.put(CHECKPOINT_MODEL, nn::state_of(model, true));
        checkpoint.put(OPTIMIZER, optimizer.state());
        checkpoint
    }

    fn put(&mut self, prefix: &str, state: State) {
        let sources = &mut self.tensors.sources;
        sources.retain(|name, _| !name.starts_with(prefix));
        for (name, tensor) in state {
            sources.insert(format!("{prefix}{name}"), WeightSource::Held(tensor));
        }
    }

    /// Adds a number, or any other value that prints, for [`Checkpoint::get`]. Floats come back
    /// exactly.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.notes.insert(value_note(name), value.to_string());
        self
    }

    /// Adds the state of something else, such as a second optimizer, for [`Checkpoint::state`].
    pub fn with_state(mut self, name: &str, state: State) -> Self {
        self.put(&state_prefix(name), state);
        self.notes.insert(state_prefix(name), String::new());
        self
    }

    /// Writes the file. Equal checkpoints give equal bytes.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, notes) = (path.as_ref(), self.notes.clone());
        let state = self.tensors.state()?;
        state.write(|tensors| io::shards::save_single(path, tensors, notes))
    }

    /// Opens a file. Its tensors are read, and held to their checksums, when they are asked for.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let contents = io::safetensors::open(path, Checksums::Verify)?;
        let has_parts = [CHECKPOINT_MODEL, OPTIMIZER]
            .iter()
            .all(|part| contents.tensors.keys().any(|name| name.starts_with(part)));
        let fault = match contents.notes.get(CHECKPOINT_NOTE).map(String::as_str) {
            Some(version) if READABLE.contains(&version) && contents.digest.is_some() => {
                return Ok(Checkpoint {
                    tensors: Weights::stored(contents.tensors, path),
                    notes: contents.notes,
                });
            }
            Some(version) if READABLE.contains(&version) => {
                format!(
                    "it is a checkpoint of version `{version}` that has lost its checksums. {IF_EDITED}"
                )
            }
            Some(version) => format!(
                "it is a checkpoint of version {}, and this stepscope reads up to version {VERSION}. Update stepscope",
                quoted(version)
            ),
            None if has_parts => format!(
                "it is a checkpoint that was rewritten without its metadata. `Weights::open` reads its tensors, the model's under `{CHECKPOINT_MODEL}`"
            ),
            None => "it holds weights, but is not a checkpoint. Use `Module::load`".to_owned(),
        };
        Err(io::bad_data(path, fault))
    }

    /// Sets the model, the optimizer and the random state. Move the model to its device first. If
    /// anything does not fit or is damaged, none of them changes.
    ///
    /// The optimizer takes the saved settings and groups, so change any of them afterwards. It keeps
    /// its own `skip_non_finite`, and from a file of version 1 it takes only the learning rate.
    #[track_caller]
    pub fn restore(
        &self,
        model: &(impl Module + ?Sized),
        optimizer: &mut (impl Optimizer + ?Sized),
    ) -> Result<()> {
        let position = Position {
            seed: self.parse(SEED, SEED)?,
            counter: self.parse(COUNTER, COUNTER)?,
        };
        let ranks = match self.notes.contains_key(RANKS) {
            true => self.parse(RANKS, RANKS)?,
            false => random::Ranks::default(),
        };
        let members = nn::members(model);
        let (filling, _) = self
            .tensors
            .under(CHECKPOINT_MODEL)
            .prepare(&members, true)?;
        let loaded = optimizer.load_state(&self.tensors.under(OPTIMIZER).fleeting_state()?);
        loaded.map_err(|error| self.about_optimizer(error))?;
        filling.commit()?;
        if DryRun::current().is_none() {
            random::restore(position, &ranks);
        }
        Ok(())
    }

    fn about_optimizer(&self, error: Error) -> Error {
        match &self.tensors.path {
            Some(path) => error.noting(format_args!("This is the optimizer's state in {path:?}.")),
            None => error,
        }
    }

    fn parse<T: FromStr>(&self, note: &str, name: &str) -> Result<T> {
        let fault = |why| self.tensors.fault(format!("{} {why}", quoted(name)));
        let text = self.notes.get(note);
        let text = text.ok_or_else(|| fault("is not in this checkpoint".to_owned()))?;
        let kind = std::any::type_name::<T>();
        text.parse()
            .map_err(|_| fault(format!("is {}, which is no {kind}", quoted(text))))
    }

    /// A value from [`Checkpoint::with`].
    pub fn get<T: FromStr>(&self, name: &str) -> Result<T> {
        self.parse(&value_note(name), name)
    }

    /// A state from [`Checkpoint::with_state`].
    #[track_caller]
    pub fn state(&self, name: &str) -> Result<State> {
        self.parse::<String>(&state_prefix(name), name)?;
        self.tensors.under(&state_prefix(name)).state()
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("tensors", &self.tensors.sources.len())
            .field("notes", &self.notes)
            .finish()
    }
}
