//! Noticing parameters that take part in training and never learn.

use std::{
    panic::Location,
    sync::{Arc, atomic::Ordering},
};

use super::updater::Updater;
use crate::{
    engine::Store,
    explain::{Cause, notice},
    nn::listed,
    step::Grads,
};

/// So many updates in a row are more than any turn-taking of networks that share an optimizer.
const PATIENCE: u32 = 16;

/// Another optimizer may start late, as a discriminator's does.
const PATIENCE_WITH_OPTIMIZER: u32 = 500;

fn is_neglected(param: &Store) -> bool {
    !param.frozen.load(Ordering::Relaxed) && !param.career.has_learned()
}

/// How many updates have left it out, if this one is to count.
fn pass_over(param: &Store) -> Option<u32> {
    is_neglected(param).then(|| param.career.pass_over(|| param.version()))?
}

#[track_caller]
fn report(cause: Cause, params: &[&Arc<Store>], sentence: String) {
    let params = Vec::from_iter(params.iter().map(|param| Arc::downgrade(param)));
    let holds = move || {
        params
            .iter()
            .filter_map(|param| param.upgrade())
            .any(|param| is_neglected(&param))
    };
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
            self.notice_no_gradient();
        }
        if chosen.len() < grads.len() {
            self.notice_no_optimizer(grads);
        }
    }

    #[track_caller]
    fn notice_no_gradient(&self) {
        let idle = self
            .trained
            .iter()
            .filter(|one| pass_over(&one.param.0) == Some(PATIENCE));
        let (names, params): (Vec<_>, Vec<_>) = idle
            .map(|one| (format!("`{}`", one.name), &one.param.0))
            .unzip();
        if !params.is_empty() {
            let sentence = format!(
                "The optimizer at {} has had no gradient for {} in {PATIENCE} updates, though the model runs them, so \
                 they do not learn; look for a `detach()`, a `stop_grad()`, a `+=` into an outer sum or a step's end \
                 between them and the loss, or `freeze` them if that is meant.",
                Location::caller(),
                listed(&names),
            );
            report(Cause::NoGradient, &params, sentence);
        }
    }

    #[track_caller]
    fn notice_no_optimizer(&self, grads: &Grads) {
        let patience = |param: &Store| match param.career.has_optimizer() {
            true => PATIENCE_WITH_OPTIMIZER,
            false => PATIENCE,
        };
        let params = grads.params().map(|param| &param.0);
        let params =
            Vec::from_iter(params.filter(|param| pass_over(param) == Some(patience(param))));
        let Some(first) = params.first() else { return };
        let names = Vec::from_iter(
            params
                .iter()
                .map(|param| format!("{} of shape {:?}", param.describe(), param.meta.shape)),
        );
        let advice = match first.career.has_optimizer() {
            true => "another optimizer holds them, but its `step` has never been called",
            false => {
                "no optimizer holds them. Make the optimizer from the whole, finished model, or `freeze` them if that is meant"
            }
        };
        let mut sentence = format!(
            "The gradients at {} reach {}, which do not learn: {advice}.",
            Location::caller(),
            listed(&names),
        );
        let unused = self
            .trained
            .iter()
            .filter(|one| is_neglected(&one.param.0) && !one.param.0.career.has_run());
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
