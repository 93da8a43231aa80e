//! Named tensors: what a module or an optimizer has learned.

use std::{
    collections::{BTreeMap, HashSet, btree_map},
    ops::Index,
    path::Path,
};

use super::Weights;
use crate::{
    device::DryRun,
    error::{Error, ErrorKind, Result},
    io::{self, quoted, safetensors::Notes},
    tensor::Tensor,
};

/// How many faults of each kind an error lists.
const LISTED: usize = 5;

/// Tensors by name, from [`Module::state`](super::Module::state) or an optimizer. Later training
/// never changes them.
///
/// ```
/// use stepscope::prelude::*;
///
/// let model = nn::Linear::new(3, 2);
/// let best = model.state();
/// assert_eq!(best["weight"].shape(), [2, 3]);
/// model.load_state(&best)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct State(BTreeMap<String, Tensor>);

impl State {
    /// No tensors.
    pub fn new() -> Self {
        State::default()
    }

    /// The tensor with this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Adds a tensor, and gives back any that had its name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.0.insert(name.into(), tensor)
    }

    /// Takes a tensor out.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.0.remove(name)
    }

    /// The names and tensors, in the order of the names.
    pub fn iter(&self) -> btree_map::Iter<'_, String, Tensor> {
        self.0.iter()
    }

    /// How many tensors there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reads all of anything that [`Weights::open`] takes, onto the CPU.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<State> {
        Weights::open(path)?.state()
    }

    /// Writes a safetensors file with checksums, replacing any old one in one move. Under the name
    /// `model.safetensors` it also replaces its folder's shards and their index.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(|tensors| io::shards::save_single(path.as_ref(), tensors, Notes::new()))
    }

    /// Writes a folder of safetensors files with their index, as `transformers` does. Each holds at
    /// most `max_bytes`, or one tensor. They replace the folder's earlier shards or its
    /// `model.safetensors`, and after a kill at any moment it opens whole, as the old or the new.
    pub fn save_sharded(&self, folder: impl AsRef<Path>, max_bytes: usize) -> Result<()> {
        self.write(|tensors| io::shards::save(folder.as_ref(), tensors, max_bytes))
    }

    pub(crate) fn write(&self, save: impl FnOnce(&[(&str, &Tensor)]) -> Result<()>) -> Result<()> {
        let tensors = Vec::from_iter(self.iter().map(|(name, tensor)| (name.as_str(), tensor)));
        for (_, tensor) in &tensors {
            tensor.storage()?;
        }
        // A plan has no values, and must not replace a file that has.
        if DryRun::current().is_none() {
            save(&tensors)?;
        }
        // Last, so that an earlier step's failure does not cost the save.
        tensors
            .iter()
            .try_for_each(|(_, tensor)| tensor.device().take_earlier_failure())
    }

    /// Checks that this has exactly the `expected` names, with their shapes.
    pub(crate) fn require<'a>(
        &self,
        expected: impl Iterator<Item = (&'a str, &'a [usize])>,
    ) -> Result<()> {
        let expected = BTreeMap::from_iter(expected);
        let (mut faults, mut missing) = (Vec::new(), Vec::new());
        for (name, shape) in &expected {
            match self.get(name).map(Tensor::shape) {
                None => missing.push(name.to_string()),
                Some(found) if found == *shape => {}
                Some(found) => faults.push(format!("`{name}` has shape {found:?}, not {shape:?}")),
            }
        }
        let unused = self
            .0
            .keys()
            .filter(|name| !expected.contains_key(name.as_str()));
        match misfit(&faults, &missing, &Vec::from_iter(unused.cloned())) {
            Some(fault) => Err(Error::new(ErrorKind::BadData, fault)),
            None => Ok(()),
        }
    }
}

/// Refuses names that are given twice, since a state has one tensor for each.
pub(crate) fn require_distinct<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    let Some(name) = names.into_iter().find(|name| !seen.insert(*name)) else {
        return Ok(());
    };
    let message = format!(
        "two parameters or buffers are both named {}, so one would be lost. Give each part of the module a name of its own",
        quoted(name)
    );
    Err(Error::new(ErrorKind::Usage, message))
}

/// Why some tensors cannot be loaded, if there is any reason. It gives the first few of each kind.
pub(super) fn misfit(faults: &[String], missing: &[String], unused: &[String]) -> Option<String> {
    let mut parts = Vec::new();
    let mut list = |items: &[String], word: fn(&str) -> String| {
        parts.extend(items.iter().take(LISTED).map(|item| word(item)));
        if items.len() > LISTED {
            parts.push(format!("and {} more like that", items.len() - LISTED));
        }
    };
    list(faults, str::to_owned);
    list(missing, |name| format!("{} is missing", quoted(name)));
    list(unused, |name| format!("{} has no place here", quoted(name)));
    let listed = parts.join("; ");
    (!parts.is_empty()).then(|| format!("the state does not fit, and nothing was loaded: {listed}"))
}

impl Index<&str> for State {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        let Some(tensor) = self.get(name) else {
            panic!("the state has no tensor named {name:?}")
        };
        tensor
    }
}

impl AsRef<State> for State {
    fn as_ref(&self) -> &State {
        self
    }
}

impl<N: Into<String>> FromIterator<(N, Tensor)> for State {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(entries: I) -> Self {
        State(
            entries
                .into_iter()
                .map(|(name, tensor)| (name.into(), tensor))
                .collect(),
        )
    }
}

impl IntoIterator for State {
    type Item = (String, Tensor);
    type IntoIter = btree_map::IntoIter<String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a State {
    type Item = (&'a String, &'a Tensor);
    type IntoIter = btree_map::Iter<'a, String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
