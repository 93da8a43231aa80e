//! Statistics of a step's values and gradients, by name.

mod measure;
mod summary;

use rustc_hash::FxHashMap;

pub use summary::{Statistics, Summary};

use crate::{
    nn::Module,
    step::{Grads, Step, Var},
};

impl Var<'_> {
    /// This same value, whose statistics [`Step::taps`] then has under `name`. They are computed only
    /// if that is called.
    pub fn tap(&self, name: impl AsRef<str>) -> Self {
        self.step().keep_tap(name.as_ref(), &self.stop_grad());
        self.clone()
    }
}

impl Step {
    /// The statistics of the values that have been [tapped](Var::tap) so far. A name's second tap is
    /// `name[1]`, and so on. This reads nothing, and the result may outlive the step.
    #[track_caller]
    pub fn taps(&self) -> Summary {
        let mut repeats = FxHashMap::default();
        let entries = self.kept_taps().into_iter().map(|(name, value)| {
            let name = match repeats
                .entry(name.clone())
                .and_modify(|seen| *seen += 1)
                .or_insert(0)
            {
                0 => name,
                number => format!("{name}[{number}]"),
            };
            (name, Ok(value))
        });
        Summary::new(entries.collect())
    }
}

impl Grads<'_> {
    /// The statistics of the gradient of each of `model`'s parameters, or why it has none. This reads
    /// nothing, and the result may outlive the step.
    #[track_caller]
    pub fn summary(&self, model: &(impl Module + ?Sized)) -> Summary {
        let mut entries = Vec::new();
        for (name, param) in model.named_params() {
            let entry = match self.get(&param) {
                Some(gradient) => Ok(gradient.clone()),
                None if param.is_frozen() => Err("frozen"),
                None => Err("no gradient"),
            };
            entries.push((name, entry));
        }
        Summary::new(entries)
    }
}
