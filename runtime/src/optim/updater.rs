//! What the optimizers share: their state, and recording an update of all of it.

use std::{ops::Range, panic::Location, sync::Arc};

use super::{
    Group,
    elementwise::Kernels,
    hyper::Hyper,
    latest,
    replica::{Replica, Round},
    rule::Moment,
    sparse::Rows,
};
use crate::{
    autodiff::Expr,
    device::DryRun,
    dtype::DType,
    engine::{Skips, Store, StoreRole, Written},
    error::{Error, ErrorKind, Result, blame},
    kernel::Check,
    memory::MemoryKind,
    nn,
    shape::Meta,
    step::Grads,
    tensor::Param,
};

/// One of a parameter's moments.
#[derive(Clone)]
pub(super) struct Kept {
    pub kind: &'static Moment,
    /// The store's, unless that holds only this rank's share.
    pub whole: Meta,
    pub store: Arc<Store>,
}

/// A parameter that is being updated.
pub(super) struct Target<'r> {
    /// Among the optimizer's.
    pub position: usize,
    /// Where its weight and then its moments are among the update's stores.
    pub state: Range<usize>,
    pub gradient: Expr<'r>,
    pub rows: Option<Box<Rows<'r>>>,
    /// A random number in `[0, 1)`, so that a new optimizer does not round as the last one did.
    pub salt: Option<Expr<'r>>,
}

pub(super) struct Trained {
    pub name: String,
    /// Its other names, if it is tied.
    pub aliases: Vec<String>,
    pub param: Param,
    _enrolment: Arc<()>,
    /// All that any settings call for. They take no memory until they are used.
    pub moments: Vec<Kept>,
    pub group: usize,
}

impl Clone for Trained {
    fn clone(&self) -> Self {
        Trained {
            name: self.name.clone(),
            aliases: self.aliases.clone(),
            param: self.param.share(),
            _enrolment: self._enrolment.clone(),
            moments: self.moments.clone(),
            group: self.group,
        }
    }
}

/// A clone shares the state.
#[derive(Clone)]
pub(super) struct Updater {
    pub hyper: Hyper,
    /// If it skips gradients that are not finite, rather than fail.
    pub skips: Option<Arc<Skips>>,
    pub groups: Vec<Group>,
    pub trained: Vec<Trained>,
    /// How often each parameter has been updated. It is on the device, which may cancel an update.
    pub counts: Arc<Store>,
    /// If other ranks take part in its updates.
    pub replica: Option<Arc<Replica>>,
    pub kernels: Arc<Kernels>,
}

impl Updater {
    #[track_caller]
    pub fn new(members: Vec<nn::Member>, hyper: Hyper) -> Self {
        let site = Location::caller();
        let store = |name: &str, meta| {
            let store = Store::new(MemoryKind::Optimizer, meta, None, site);
            store.offer_name(name);
            store
        };
        let trained = Vec::from_iter(members.into_iter().filter(|member| member.is_param).map(
            |member| {
                let (name, param) = (member.name, Param(member.store));
                let moments = Vec::from_iter(hyper.rule.moments.iter().filter_map(|kind| {
                    let whole =
                        Meta::new(&(kind.shape)(param.0.shape)?, param.dtype().accumulator());
                    let store = store(&name, whole);
                    Some(Kept { kind, whole, store })
                }));
                Trained {
                    name,
                    aliases: member.aliases,
                    _enrolment: param.0.career.enrol(),
                    param,
                    moments,
                    group: 0,
                }
            },
        ));
        let counts = store("update counts", Meta::new(&[trained.len()], DType::F32));
        Updater {
            hyper,
            skips: None,
            groups: vec![Group::new()],
            trained,
            counts,
            replica: None,
            kernels: Arc::default(),
        }
    }

    #[track_caller]
    pub fn group(&mut self, mut belongs: impl FnMut(&str, &Param) -> bool, group: Group) {
        let number = self.groups.len();
        for trained in &mut self.trained {
            let mut names = [&trained.name].into_iter().chain(&trained.aliases);
            if names.any(|name| belongs(name, &trained.param)) {
                trained.group = number;
            }
        }
        if self.trained.iter().all(|trained| trained.group != number) {
            let params = self.trained.iter().map(|trained| &*trained.name);
            nn::notice_nothing_picked("group", params.collect());
        }
        self.groups.push(group);
    }

    /// Those that the settings call for.
    pub fn moments<'a>(&'a self, trained: &'a Trained) -> impl Iterator<Item = &'a Kept> {
        let is_on = |setting| self.hyper.is_on(setting);
        (trained.moments.iter()).filter(move |kept| kept.kind.setting.is_none_or(is_on))
    }

    /// Refuses a parameter that this optimizer cannot update.
    pub fn require_fit(&self, trained: &Trained, is_sharded: bool) -> Result<()> {
        let (name, rule) = (&trained.name, self.hyper.rule);
        let is_stale = |kept: &Kept| kept.whole.dtype != trained.param.dtype().accumulator();
        let message = if trained.moments.first().is_some_and(is_stale) {
            format!(
                "`{name}` has become {} since this optimizer was made. Make it after `to_dtype`",
                trained.param.dtype()
            )
        } else if !rule.is_elementwise && trained.is_sparse() {
            format!(
                "`{name}` is a sparse table, but {} updates a matrix as a whole. Give it to another optimizer with `split_params`, or remove `sparse()`",
                rule.name
            )
        } else if is_sharded && self.is_lazy(trained) {
            format!(
                "`{name}` is a sparse table, whose rows cannot be sharded. Use `replicate`, or remove `sparse()`"
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Usage, message))
    }

    #[track_caller]
    pub fn step(&self, grads: &Grads) -> Result<()> {
        let step = grads.step();
        let mut outcome = step.require_training("the optimizer's `step`");
        if outcome.is_ok() {
            outcome = match &self.replica {
                Some(replica) => replica.step(self, grads),
                None => self.update(grads, None),
            };
        }
        if let Some(skips) = &self.skips {
            skips.warn_of_long_run();
        }
        outcome.inspect_err(|error| step.core.note_refusal(error))
    }

    pub fn skip_non_finite(&mut self) {
        let skips = self.skips.get_or_insert_default();
        for trained in &self.trained {
            *trained.param.0.skips.lock() = Arc::downgrade(skips);
        }
    }

    #[track_caller]
    pub fn update(&self, grads: &Grads, round: Option<&Round>) -> Result<()> {
        let (step, site) = (grads.step(), Location::caller());
        let count = grads.len().min(self.trained.len());
        let (mut chosen, mut gradients) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let mut stores = Vec::with_capacity(1 + count * (1 + self.hyper.rule.moments.len()));
        let mut spans = Vec::with_capacity(count);
        stores.push((&self.counts, StoreRole::Follower));
        for (position, trained) in self.trained.iter().enumerate() {
            let Some(gradient) = grads.get(&trained.param) else {
                continue;
            };
            self.require_fit(trained, round.is_some_and(Round::is_sharded))?;
            let start = stores.len();
            chosen.push(position);
            gradients.push(gradient.node);
            stores.push((
                &trained.param.0,
                StoreRole::Param {
                    tracked: false,
                    factor: false,
                },
            ));
            stores.extend((self.moments(trained)).map(|kept| (&kept.store, StoreRole::Follower)));
            spans.push(start..stores.len());
        }
        if chosen.is_empty() {
            let message = format!(
                "the update at {site} would change nothing: none of this optimizer's {} parameters is among the {} that have a gradient. \
                 Was it made for another module, are they frozen, or does `detach()` or `stop_grad()` cut the loss off from them?",
                self.trained.len(),
                grads.len()
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        if DryRun::current().is_none() {
            latest::note_update(self.counts.id);
            self.notice_neglect(&chosen, grads);
        }
        // With several ranks, the backward pass must share a program with the sums that it overlaps.
        if round.is_none() {
            step.core
                .start_if_idle(&gradients, |i| self.may_pick_rows(chosen[i]));
            (stores.iter()).for_each(|(store, _)| store.edit.note(Some(&step.core)));
        }
        // Ranks draw apart, and must round alike.
        let is_coarse = |&own: &usize| self.trained[own].param.dtype() == DType::Bf16;
        let salt = (round.is_none() && chosen.iter().any(is_coarse)).then(|| step.rand([]));
        gradients.extend(salt.as_ref().map(|salt| salt.node));
        let context = step.context();
        blame("step", || {
            step.core
                .update(context, &stores, &gradients, &mut |state, gradients| {
                    let (gradients, salt) = gradients.split_at(chosen.len());
                    let targets = gradients.iter().enumerate().map(|(i, gradient)| Target {
                        position: chosen[i],
                        state: spans[i].clone(),
                        gradient: gradient.cast(state[spans[i].start].value.dtype().accumulator()),
                        rows: None,
                        salt: salt.first().copied(),
                    });
                    let targets = targets.collect();
                    match round {
                        Some(round) => round.record(self, targets, state),
                        None => self.record(targets, state, None),
                    }
                })
        })?;
        step.core.expect_check(self.skips.as_deref());
        Ok(())
    }

    /// If any of the weights is bf16: a random key for each parameter. They follow from the counts and
    /// the random stream, so a run that is resumed rounds alike.
    pub fn rounding_keys<'r>(
        &self,
        targets: &[Target<'r>],
        state: &[Written<'r>],
    ) -> Option<Expr<'r>> {
        let coarse = targets
            .iter()
            .find(|target| state[target.state.start].value.dtype() == DType::Bf16)?;
        let counts = state[0].value.cast(DType::I64);
        let keys = counts * counts.integer(1 << 32) + counts.recorder.positions(counts.shape());
        Some((coarse.salt).map_or(keys, |salt| keys + (salt * 2_f64.powi(61)).cast(DType::I64)))
    }

    /// Replaces each of `state` by its next version. The first is the counts.
    pub fn record<'r>(
        &self,
        mut targets: Vec<Target<'r>>,
        state: &mut [Written<'r>],
        round: Option<&Round>,
    ) {
        let recorder = state[0].value.recorder;
        let square_sum = recorder.square_sum(&self.narrow_to_rows(&mut targets, state));
        let square_sum = round.map_or(square_sum, |round| round.total(square_sum));
        let square_sum = square_sum.checked(match self.skips {
            Some(_) => Check::Skip,
            None => Check::Fail,
        });
        match self.hyper.rule.is_elementwise {
            true => self.record_together(targets, square_sum, state, round),
            false => self.record_each(&targets, square_sum, state, round),
        }
    }
}
