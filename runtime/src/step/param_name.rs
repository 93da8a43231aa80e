//! Knowing a parameter again in another process.

use std::fmt;

use crate::{
    engine::Store,
    error::{Error, ErrorKind, Result},
    shape::Meta,
};

/// A parameter as its module names it.
#[derive(Clone)]
pub(crate) struct ParamName {
    pub name: String,
    pub meta: Meta,
}

impl ParamName {
    pub fn of(param: &Store) -> Self {
        let name = param.label.name.lock().clone().unwrap_or_default();
        ParamName {
            name,
            meta: Meta {
                shape: param.shape,
                dtype: param.dtype().accumulator(),
            },
        }
    }

    /// A name grows at the front once its module has been seen as part of a larger one.
    fn resembles(&self, other: &ParamName) -> bool {
        let parts = self.name.rsplit('.').zip(other.name.rsplit('.'));
        self.meta == other.meta
            && parts
                .into_iter()
                .all(|(a, b)| a == b || a.is_empty() || b.is_empty())
    }

    /// The position of the candidate that stands for `param`. It is an error if several may.
    pub fn find<'a>(
        param: &Store,
        candidates: impl Iterator<Item = (usize, &'a ParamName)>,
    ) -> Result<Option<usize>> {
        let mut candidates = candidates.peekable();
        if candidates.peek().is_none() {
            return Ok(None);
        }
        let own = ParamName::of(param);
        let mut found = Vec::from_iter(candidates.filter(|(_, name)| name.resembles(&own)));
        if found.iter().any(|(_, name)| name.name == own.name) {
            found.retain(|(_, name)| name.name == own.name);
        }
        if found.len() < 2 {
            return Ok(found.first().map(|(position, _)| *position));
        }
        let message = format!(
            "the restored `GradSum` has several gradients that may be those of {own}. Restore the models as one \
             module, such as a tuple, so that their names differ"
        );
        Err(Error::new(ErrorKind::BadData, message))
    }
}

impl fmt::Display for ParamName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {:?} parameter `{}`", self.meta, self.name)
    }
}
