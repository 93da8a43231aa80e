//! Named tensors: what a module or an optimizer has learned.

use std::{
    collections::{BTreeMap, btree_map},
    ops::Index,
    sync::Arc,
};

use crate::{
    engine::Store,
    error::{Error, ErrorKind, Result},
    memory::Place,
    tensor::Tensor,
};

/// How many names an error lists.
const LISTED: usize = 8;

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

    /// Checks that this has exactly the `expected` names, with their shapes.
    pub(crate) fn require<'a>(
        &self,
        expected: impl Iterator<Item = (&'a str, &'a [usize])>,
    ) -> Result<()> {
        let expected = BTreeMap::from_iter(expected);
        let mut faults = Vec::from_iter(expected.iter().filter_map(|(name, shape)| {
            match self.get(name) {
                None => Some(format!("`{name}` is missing")),
                Some(tensor) => (tensor.shape() != *shape)
                    .then(|| format!("`{name}` has shape {:?}, not {shape:?}", tensor.shape())),
            }
        }));
        let unused = self
            .0
            .keys()
            .filter(|name| !expected.contains_key(name.as_str()));
        faults.extend(unused.map(|name| format!("`{}` has no place here", name.escape_debug())));
        if faults.is_empty() {
            return Ok(());
        }
        let more = if faults.len() > LISTED {
            format!("; and {} more", faults.len() - LISTED)
        } else {
            String::new()
        };
        faults.truncate(LISTED);
        Err(Error::new(
            ErrorKind::BadData,
            format!(
                "the state does not fit, and nothing was loaded: {}{more}",
                faults.join("; ")
            ),
        ))
    }
}

/// Gives each store its tensor, on the place beside it. Nothing changes unless all can be read.
#[track_caller]
pub(crate) fn fill(stores: &[(&Arc<Store>, &Tensor, Place)]) -> Result<()> {
    stores
        .iter()
        .try_for_each(|(_, tensor, _)| tensor.storage().map(drop))?;
    for (store, tensor, place) in stores {
        store.set(Some(tensor.storage_as(store.meta.dtype, *place)?));
    }
    Ok(())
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
