//! An optimizer's state as named tensors.

use std::panic::Location;

use rustc_hash::FxHashSet;

use super::{
    settings::amount,
    updater::{Kept, Updater},
};
use crate::{
    device::DryRun,
    error::Result,
    memory::Place,
    nn::{self, State},
    ops::Ops,
    tensor::{Param, Tensor},
};

impl Updater {
    pub fn named_moments(&self) -> impl Iterator<Item = (String, &Kept, &Param)> {
        self.trained.iter().flat_map(|trained| {
            self.moments(trained).map(|kept| {
                (
                    format!("{}.{}", trained.name, kept.kind.name),
                    kept,
                    &trained.param,
                )
            })
        })
    }

    /// All but those of frozen parameters that have never been updated.
    pub fn saved_moments(&self) -> impl Iterator<Item = (String, &Kept, &Param)> {
        // One rank's share may be blank while another's is not, and all must list the same.
        let is_sharded = self.replica.as_ref().is_some_and(|own| own.is_sharded());
        let may_skip = move |kept: &Kept, param: &Param| {
            param.is_frozen() && (is_sharded || kept.store.is_blank())
        };
        let mut updated = FxHashSet::default();
        if DryRun::current().is_none()
            && (self.named_moments()).any(|(_, kept, param)| may_skip(kept, param))
        {
            let counts = Tensor::snapshot_of(&self.counts).to_vec::<f32>();
            let has_count = |i: usize| counts.as_ref().map_or(true, |counts| counts[i] > 0.0);
            let all = self.trained.iter().enumerate();
            updated.extend(all.filter_map(|(i, own)| has_count(i).then_some(own.param.0.id)));
        }
        self.named_moments()
            .filter(move |(_, kept, param)| !may_skip(kept, param) || updated.contains(&param.0.id))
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
            .saved_moments()
            .map(|(name, kept, _)| (name, Tensor::snapshot_of(&kept.store)));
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
        // A parameter that has never been updated may have no moments.
        let is_fresh = |name: &str| {
            let count = name
                .rsplit_once('.')
                .map(|(param, _)| format!("{param}.step"));
            let count =
                count.filter(|count| state.get(count).is_some_and(|own| own.shape().is_empty()));
            count.is_some_and(|count| {
                DryRun::current().is_some() || amount(state, &count).is_ok_and(|count| count == 0.0)
            })
        };
        let scalars = count_names.iter().map(|name| (name.as_str(), &[][..]));
        state.require(
            moments
                .iter()
                .filter(|(name, ..)| state.get(name).is_some() || !is_fresh(name))
                .map(|(name, kept, _)| (name.as_str(), &kept.whole.shape[..]))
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
        let own = |whole: &Tensor| {
            self.replica
                .as_ref()
                .map_or_else(|| whole.clone(), |replica| replica.kept(whole))
        };
        let kept = Vec::from_iter(moments.iter().map(|(name, ..)| state.get(name).map(own)));
        let stores = moments
            .iter()
            .zip(&kept)
            .map(|((_, moment, param), kept)| (&moment.store, kept.as_ref(), param.0.place()));
        nn::fill(&Vec::from_iter(stores.chain([(
            &self.counts,
            Some(&counts),
            place,
        )])))?;
        if let Some(settings) = settings {
            self.adopt(settings);
        }
        Ok(())
    }
}
