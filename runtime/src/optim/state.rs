//! An optimizer's state as named tensors.

use std::sync::Arc;

use super::updater::Updater;
use crate::{
    engine::Store,
    error::{Error, ErrorKind, Result},
    kernel::UpdateRule,
    memory::Place,
    nn::{self, State},
    ops::Ops,
    tensor::{Param, Tensor},
};

/// PyTorch's names.
fn moment_names(rule: UpdateRule) -> &'static [&'static str] {
    match rule {
        UpdateRule::Sgd => &[],
        UpdateRule::Momentum { .. } => &["momentum_buffer"],
        UpdateRule::AdamW => &["exp_avg", "exp_avg_sq"],
    }
}

/// A stored rate or count. A bad one would turn every weight into NaN.
fn amount(state: &State, name: &str) -> Result<f64> {
    let value = state[name].to_vec::<f64>()?[0];
    if (0.0..f64::INFINITY).contains(&value) {
        return Ok(value);
    }
    let message = format!("`{name}` must be zero or more, not {value}, so nothing was loaded");
    Err(Error::new(ErrorKind::BadData, message))
}

impl Updater {
    pub fn named_moments(&self) -> impl Iterator<Item = (String, &Arc<Store>, &Param)> {
        self.trained.iter().flat_map(|trained| {
            let moments = moment_names(self.rule).iter().zip(&trained.moments);
            moments.map(|(moment, store)| {
                (format!("{}.{moment}", trained.name), store, &trained.param)
            })
        })
    }

    fn count_names(&self) -> Vec<String> {
        self.trained
            .iter()
            .map(|trained| format!("{}.step", trained.name))
            .collect()
    }

    pub fn state(&self) -> State {
        let moments = self
            .named_moments()
            .map(|(name, store, _)| (name, Tensor::snapshot_of(store)));
        let counts = self
            .count_names()
            .into_iter()
            .zip(Tensor::snapshot_of(&self.counts).unbind(0));
        let rate = ("lr".to_owned(), Tensor::from_vec(vec![self.hyper.rate], []));
        let mut state = moments.chain(counts).chain([rate]).collect();
        if let Some(replica) = &self.replica {
            replica.complete(self, &mut state);
        }
        state
    }

    #[track_caller]
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        let (moments, count_names) = (Vec::from_iter(self.named_moments()), self.count_names());
        let scalars = count_names
            .iter()
            .map(String::as_str)
            .chain(["lr"])
            .map(|name| (name, &[][..]));
        state.require(
            moments
                .iter()
                .map(|(name, _, param)| (name.as_str(), param.shape()))
                .chain(scalars),
        )?;
        let rate = amount(state, "lr")?;
        let counts = count_names
            .iter()
            .map(|name| amount(state, name).map(|count| count as f32))
            .collect::<Result<Vec<_>>>()?;
        let counts = Tensor::from_slice(&counts, [counts.len()]);
        let place = self
            .trained
            .first()
            .map_or(Place::Cpu, |trained| trained.param.0.place());
        let kept = Vec::from_iter(moments.iter().map(|(name, ..)| match &self.replica {
            Some(replica) => replica.kept(&state[name]),
            None => state[name].clone(),
        }));
        let stores = moments
            .iter()
            .zip(&kept)
            .map(|((_, store, param), kept)| (*store, kept, param.0.place()));
        nn::fill(&Vec::from_iter(stores.chain([(
            &self.counts,
            &counts,
            place,
        )])))?;
        self.hyper.rate = rate;
        Ok(())
    }
}
