//! Weights on their way into a module: renamed, and read only as they are loaded.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Bound,
    panic::Location,
    path::{Path, PathBuf},
};

use super::{State, fill::WeightSource, picking::listed};
use crate::{
    engine::{Form, Unmade},
    error::{Error, ErrorKind, Result, Site},
    explain::{Cause, notice},
    io::{self, quoted, safetensors::Checksums},
    memory::Place,
    ops::Ops,
    shape::Shape,
    tensor::Tensor,
};

/// The note that marks a checkpoint and gives its version, and the start of its model's names.
pub(crate) const CHECKPOINT_NOTE: &str = "stepscope.checkpoint";
pub(crate) const CHECKPOINT_MODEL: &str = "model/";

/// Saved weights, for when [`Module::load`](super::Module::load) is too strict: they have other names or layouts, or are
/// for a part of the model. Opening reads only their names and shapes.
///
/// ```
/// use stepscope::{Weights, prelude::*};
///
/// #[derive(Module)]
/// struct Classifier { body: nn::Linear, head: nn::Linear }
///
/// # let path = std::env::temp_dir().join("stepscope-doc-body.safetensors");
/// nn::Linear::new(4, 8).save(&path)?;
/// let model = Classifier { body: nn::Linear::new(4, 8), head: nn::Linear::new(8, 2) };
/// let report = Weights::open(&path)?.rename(|name| format!("body.{name}"))?.load_partial(&model)?;
/// assert_eq!(report.missing, ["head.weight", "head.bias"]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Weights {
    pub(crate) sources: BTreeMap<String, WeightSource>,
    /// For messages.
    pub(crate) path: Option<PathBuf>,
    /// A `rename` that has changed no name.
    pub(super) idle_rename: Option<Site>,
    /// How the names start in each inner dictionary of a nested checkpoint.
    pub(super) parts: Vec<String>,
    /// By present name, for the tensors that have been changed.
    origins: HashMap<String, Origin>,
}

/// What the renaming and transposing so far have made a tensor from.
#[derive(Clone)]
pub(super) struct Origin {
    pub name: String,
    pub is_transposed: bool,
}

impl Weights {
    /// Opens a safetensors file, a file of `torch.save`, NumPy's `.npz`, an index of shards
    /// (`model.safetensors.index.json`), a folder that holds one of these, or the model in a
    /// [`Checkpoint`](crate::Checkpoint).
    ///
    /// A pickle is read as data, and nothing that it names is run. Its tensors are named by the keys
    /// that lead to them, as in `model_state_dict.fc.weight`, and a module loads from the dictionary
    /// that has its names.
    ///
    /// What stepscope saved is held to its checksums: the names and shapes now, and each tensor as
    /// it is read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Weights::read(path.as_ref(), Checksums::Verify)
    }

    /// As [`Weights::open`], for weights that another program has changed on purpose and left with
    /// stale checksums. It ignores them, so damage to the numbers goes unnoticed too.
    ///
    /// ```no_run
    /// use stepscope::prelude::*;
    ///
    /// let model = nn::Linear::new(4, 8);
    /// Weights::open_edited("pruned.safetensors")?.load_into(&model)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn open_edited(path: impl AsRef<Path>) -> Result<Self> {
        Weights::read(path.as_ref(), Checksums::Ignore)
    }

    fn read(path: &Path, checksums: Checksums) -> Result<Self> {
        let contents = io::shards::open(path, checksums)?;
        let weights = Weights {
            parts: contents.parts,
            ..Weights::stored(contents.tensors, path)
        };
        if contents.notes.contains_key(CHECKPOINT_NOTE) {
            return Ok(weights.under(CHECKPOINT_MODEL));
        }
        Ok(weights)
    }

    pub(crate) fn stored(tensors: BTreeMap<String, io::Stored>, path: &Path) -> Self {
        let source = |(name, stored)| (name, WeightSource::Stored(stored));
        // One at a time, because `collect` would hold them all twice more to sort them.
        let mut sources = BTreeMap::new();
        sources.extend(tensors.into_iter().map(source));
        Weights {
            sources,
            path: Some(path.to_owned()),
            ..State::new().into()
        }
    }

    /// Those whose names start with `prefix`, each with the rest of its name.
    pub(super) fn starting_with<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a WeightSource)> {
        let later = self
            .sources
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.map_while(move |(name, source)| Some((name.strip_prefix(prefix)?, source)))
    }

    /// The tensors whose names start with `prefix`, such as `ema.` or `module.`, as if the file held
    /// only them and without it.
    pub fn under(&self, prefix: &str) -> Self {
        let inner = |name: &str| Some(name.strip_prefix(prefix)?.to_owned());
        let origins = self.origins.iter().filter_map(|(name, origin)| {
            let origin = Origin {
                name: inner(&origin.name).unwrap_or(origin.name.clone()),
                ..*origin
            };
            Some((inner(name)?, origin))
        });
        Weights {
            sources: self
                .starting_with(prefix)
                .map(|(name, source)| (name.to_owned(), source.clone()))
                .collect(),
            path: self.path.clone(),
            idle_rename: self.idle_rename,
            parts: self
                .parts
                .iter()
                .filter_map(|part| inner(part))
                .filter(|part| !part.is_empty())
                .collect(),
            origins: origins.collect(),
        }
    }

    pub(super) fn origin(&self, name: &str) -> Origin {
        let unchanged = || Origin {
            name: name.to_owned(),
            is_transposed: false,
        };
        self.origins.get(name).cloned().unwrap_or_else(unchanged)
    }

    /// Each name with its shape, in the order of the names.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let sources = self.sources.iter();
        sources.map(|(name, source)| (name.as_str(), source.shape()))
    }

    /// Gives each tensor the name that `new_name` makes of its own. No two may end up with one name.
    #[track_caller]
    pub fn rename(mut self, mut new_name: impl FnMut(&str) -> String) -> Result<Self> {
        let (mut is_idle, mut origins) = (true, HashMap::new());
        for (old, source) in std::mem::take(&mut self.sources) {
            let new = new_name(&old);
            is_idle &= new == old;
            if self.sources.contains_key(&new) {
                let (old, new) = (quoted(&old), quoted(&new));
                return Err(self.fault(format!("{old} and another tensor are both renamed {new}")));
            }
            origins.insert(new.clone(), self.origin(&old));
            self.sources.insert(new, source);
        }
        self.origins = origins;
        if is_idle {
            self.idle_rename = Some(Location::caller());
        }
        Ok(self)
    }

    /// Leaves out the tensors whose names `keep` refuses.
    pub fn retain(mut self, mut keep: impl FnMut(&str) -> bool) -> Self {
        self.sources.retain(|name, _| keep(name));
        self.origins
            .retain(|name, _| self.sources.contains_key(name));
        self
    }

    /// Transposes the matrices whose names `pick` accepts, such as those of GPT-2's `Conv1D` layers.
    /// Tensors of other ranks stay as they are.
    #[track_caller]
    pub fn transpose(mut self, mut pick: impl FnMut(&str) -> bool) -> Self {
        let mut is_idle = true;
        for (name, source) in &mut self.sources {
            if source.shape().len() == 2 && pick(name) {
                is_idle = false;
                let unchanged = Origin {
                    name: name.clone(),
                    is_transposed: false,
                };
                self.origins
                    .entry(name.clone())
                    .or_insert(unchanged)
                    .is_transposed ^= true;
                match source {
                    WeightSource::Held(tensor) => *tensor = tensor.t(),
                    WeightSource::Stored(stored) => stored.transpose(),
                }
            }
        }
        let matrices = self
            .shapes()
            .filter(|(_, shape)| is_idle && shape.len() == 2);
        let names = Vec::from_iter(matrices.map(|(name, _)| quoted(name)));
        if !names.is_empty() {
            let site = Location::caller();
            let sentence = format!(
                "The `transpose` at {site} picks no matrix, so it does nothing; the names are {}.",
                listed(&names)
            );
            notice(Cause::PicksNothing, Some(site), sentence, || true);
        }
        self
    }

    /// Reads one tensor. f16 becomes f32, and narrow integers become i32.
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.sources.get(name) {
            Some(source) => source.tensor(),
            None => Err(self.fault(format!("{} is missing", quoted(name)))),
        }
    }

    /// Reads every tensor, as [`Weights::tensor`] does.
    #[track_caller]
    pub fn state(&self) -> Result<State> {
        let mut state = State::new();
        for (name, source) in &self.sources {
            state.insert(name, source.tensor()?);
        }
        Ok(state)
    }

    /// As [`Weights::state`], but a tensor in a file takes memory only while it is read.
    #[track_caller]
    pub(crate) fn fleeting_state(&self) -> Result<State> {
        let site = Location::caller();
        let tensor = |source: &WeightSource| match source {
            WeightSource::Stored(stored) if stored.shape().iter().product::<usize>() > 64 => {
                let (make, form) = (stored.maker(site), Form::plain(stored.dtype()?));
                Ok(Tensor::unmade(
                    Shape::new(stored.shape()),
                    Unmade {
                        make,
                        form,
                        place: Place::Cpu,
                        is_fleeting: true,
                    },
                ))
            }
            _ => source.tensor(),
        };
        self.sources
            .iter()
            .map(|(name, source)| Ok((name, tensor(source)?)))
            .collect()
    }

    pub(crate) fn fault(&self, fault: String) -> Error {
        match &self.path {
            Some(path) => io::bad_data(path, fault),
            None => Error::new(ErrorKind::BadData, fault),
        }
    }
}

impl From<State> for Weights {
    fn from(state: State) -> Self {
        let source = |(name, tensor)| (name, WeightSource::Held(tensor));
        Weights {
            sources: state.into_iter().map(source).collect(),
            path: None,
            idle_rename: None,
            parts: Vec::new(),
            origins: HashMap::new(),
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_map().entries(self.shapes()).finish()
    }
}
