//! Noticing parameters that take part in training and never learn.

use std::{
    panic::Location,
    sync::{Arc, atomic::Ordering},
};

use rustc_hash::FxHashSet;

use super::updater::{Trained, Updater};
use crate::{
    engine::Store,
    explain::{Cause, notice},
    nn::listed,
    step::Grads,
};

/// So many updates in a row are more than networks take turns for.
const PATIENCE: u32 = 64;

/// For one that has learned before, and so is known to be wired up.
const LONG_PATIENCE: u32 = 2000;

/// For one whose own optimizer has yet to start. A WGAN's critic begins with a hundred updates.
const STARTING_PATIENCE: u32 = 150;

/// Notes an update that has left it out, and says whether that is one too many.
fn is_overdue(param: &Store, is_own: bool) -> bool {
    let patience = match (param.career.has_optimizer(), param.career.has_learned()) {
        (true, true) => LONG_PATIENCE,
        (true, false) if !is_own => STARTING_PATIENCE,
        _ => PATIENCE,
    };
    !param.frozen.load(Ordering::Relaxed)
        && param.career.pass_over(|| param.version()) == Some(patience)
}

#[track_caller]
fn report(cause: Cause, params: &[&Arc<Store>], sentence: String) {
    let counts = Vec::from_iter(params.iter().map(|param| param.career.follow()));
    let holds = move || counts.iter().any(|count| count() >= PATIENCE);
    notice(cause, Some(Location::caller()), sentence, holds);
}

impl Updater {
    /// For an update of the parameters in the `chosen` positions. One that uses all of its parameters
    /// and all of the gradients has nothing to look at.
    #[track_caller]
    pub fn notice_neglect(&self, chosen: &[usize], grads: &Grads) {
        for position in chosen {
            self.trained[*position].param.0.career.note_update();
        }
        if chosen.len() < self.trained.len() {
            self.notice_no_gradient(chosen);
        }
        if chosen.len() < grads.len() {
            self.notice_no_optimizer(chosen, grads);
        }
    }

    #[track_caller]
    fn notice_no_gradient(&self, chosen: &[usize]) {
        let (mut names, mut params) = (Vec::new(), Vec::new());
        for (position, Trained { name, param, .. }) in self.trained.iter().enumerate() {
            if chosen.binary_search(&position).is_err() && is_overdue(&param.0, true) {
                names.push(format!("`{name}`"));
                params.push(&param.0);
            }
        }
        if let Some(first) = params.first() {
            let sentence = format!(
                "The optimizer at {} has had no gradient for {} in {} updates, though the model runs them, so they do \
                 not learn; look for a `detach()`, a `stop_grad()`, a `+=` into an outer sum or a step's end between \
                 them and the loss. If that is meant, leave them out of this optimizer or `freeze` them.",
                Location::caller(),
                listed(&names),
                first.career.passed_over(),
            );
            report(Cause::NoGradient, &params, sentence);
        }
    }

    #[track_caller]
    fn notice_no_optimizer(&self, chosen: &[usize], grads: &Grads) {
        let own = FxHashSet::from_iter(
            chosen
                .iter()
                .map(|position| self.trained[*position].param.0.id),
        );
        let others = grads
            .params()
            .map(|param| &param.0)
            .filter(|param| !own.contains(&param.id));
        let params = Vec::from_iter(others.filter(|param| is_overdue(param, false)));
        let Some(first) = params.first() else { return };
        let describe =
            |param: &&Arc<Store>| format!("{} of shape {:?}", param.describe(), param.shape);
        let advice = match first.career.has_optimizer() {
            true => "another optimizer holds them, but its `step` is not being called",
            false => {
                "no optimizer holds them. Make the optimizer from the whole, finished model, or `freeze` them if that is meant"
            }
        };
        let mut sentence = format!(
            "The gradients at {} reach parameters that do not learn ({}): {advice}.",
            Location::caller(),
            listed(&Vec::from_iter(params.iter().map(describe))),
        );
        let unused = self
            .trained
            .iter()
            .filter(|one| !one.param.is_frozen() && !one.param.0.career.has_run());
        let unused = Vec::from_iter(unused.map(|one| format!("`{}`", one.name)));
        if !unused.is_empty() {
            sentence += &format!(
                " This optimizer holds {}, which never run: were they replaced after it was made?",
                listed(&unused)
            );
        }
        report(Cause::NoOptimizer, &params, sentence);
    }
}
