//! An optimizer's state as named tensors.

use std::{panic::Location, sync::Arc};

use super::{settings::amount, updater::Updater};
use crate::{
    device::DryRun,
    engine::Store,
    error::Result,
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

    fn require_own_names(&self) -> Result<()> {
        nn::require_distinct(self.trained.iter().map(|trained| trained.name.as_str()))
    }

    #[track_caller]
    pub fn state(&self) -> State {
        if let Err(error) = self.require_own_names() {
            panic!("state at {}: {error}", Location::caller());
        }
        let moments = self
            .named_moments()
            .map(|(name, store, _)| (name, Tensor::snapshot_of(store)));
        let counts = self
            .count_names()
            .into_iter()
            .zip(Tensor::snapshot_of(&self.counts).unbind(0));
        let mut state = moments.chain(counts).collect();
        self.write_settings(&mut state);
        if let Some(replica) = &self.replica {
            replica.complete(self, &mut state);
        }
        state
    }

    #[track_caller]
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        self.require_own_names()?;
        let layout = self.settings_layout(state);
        let (moments, count_names) = (Vec::from_iter(self.named_moments()), self.count_names());
        let scalars = count_names.iter().map(|name| (name.as_str(), &[][..]));
        state.require(
            moments
                .iter()
                .map(|(name, _, param)| (name.as_str(), param.shape()))
                .chain(scalars)
                .chain(
                    layout
                        .iter()
                        .map(|(name, shape)| (name.as_str(), &shape[..])),
                ),
        )?;
        // A plan reads no values, and changes nothing.
        let settings = DryRun::current()
            .is_none()
            .then(|| self.read_settings(state))
            .transpose()?;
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
        if let Some(settings) = settings {
            self.adopt(settings);
        }
        Ok(())
    }
}
