//! What the optimizers share: their state, and recording one kernel that updates all of it.

use std::{panic::Location, sync::Arc};

use super::{
    Group, latest,
    replica::{Replica, Round},
};
use crate::{
    autodiff::Expr,
    device::DryRun,
    dtype::DType,
    engine::{Recording, Skips, Store, StoreRole, Written},
    error::{Error, ErrorKind, Result, blame},
    kernel::{self, Check, Hyper, Kernel, Update, UpdateRule, UpdatedWeight},
    memory::MemoryKind,
    nn,
    shape::Meta,
    step::Grads,
    tensor::Param,
};

pub(super) struct Trained {
    pub name: String,
    /// Its other names, if it is tied.
    pub aliases: Vec<String>,
    pub param: Param,
    _enrolment: Arc<()>,
    /// As many as any rule has. They take no memory until they are used.
    pub moments: [Arc<Store>; 2],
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
    pub rule: UpdateRule,
    /// Before the groups' changes.
    pub hyper: Hyper,
    /// If it skips gradients that are not finite, rather than fail.
    pub skips: Option<Arc<Skips>>,
    pub groups: Vec<Group>,
    pub trained: Vec<Trained>,
    /// How often each parameter has been updated. It is on the device, which may cancel an update.
    pub counts: Arc<Store>,
    /// If other ranks take part in its updates.
    pub replica: Option<Arc<Replica>>,
}

impl Updater {
    #[track_caller]
    pub fn new(members: Vec<nn::Member>, rule: UpdateRule, hyper: Hyper) -> Self {
        let site = Location::caller();
        let store = |name: &str, meta| {
            let store = Store::new(MemoryKind::Optimizer, meta, None, site);
            store.offer_name(name);
            store
        };
        let trained = Vec::from_iter(members.into_iter().filter(|member| member.is_param).map(
            |member| {
                let (name, param) = (member.name, Param(member.store));
                let moments = [(); 2].map(|()| store(&name, param.0.meta));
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
            rule,
            hyper,
            skips: None,
            groups: vec![Group::new()],
            trained,
            counts,
            replica: None,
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

    fn moments<'a>(&self, trained: &'a Trained) -> &'a [Arc<Store>] {
        &trained.moments[..self.rule.moments()]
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
        let mut stores = Vec::with_capacity(1 + count * (1 + self.rule.moments()));
        stores.push((&self.counts, StoreRole::Follower));
        for (position, trained) in self.trained.iter().enumerate() {
            let Some(gradient) = grads.get(&trained.param) else {
                continue;
            };
            if trained.param.dtype() == DType::Bf16 {
                let message = format!(
                    "`{}` is bf16, which is too coarse to update. Keep weights in f32, and use `set_precision(Precision::Bf16)`",
                    trained.name
                );
                return Err(Error::new(ErrorKind::Usage, message));
            }
            chosen.push(position);
            gradients.push(gradient.node);
            stores.push((
                &trained.param.0,
                StoreRole::Param {
                    tracked: false,
                    factor: false,
                },
            ));
            stores.extend(
                self.moments(trained)
                    .iter()
                    .map(|moment| (moment, StoreRole::Follower)),
            );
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
            step.core.start_if_idle(&gradients);
            (stores.iter()).for_each(|(store, _)| store.edit.note(Some(&step.core)));
        }
        let context = step.context();
        blame("step", || {
            step.core.update(
                context,
                &stores,
                &gradients,
                &mut |recording, old, gradients| match round {
                    Some(round) => round.record(self, recording, &chosen, old, gradients),
                    None => self.record(recording, &chosen, old, gradients, None),
                },
            )
        })?;
        step.core.expect_check(self.skips.as_deref());
        Ok(())
    }

    /// `old` is the counts, and then each chosen parameter followed by its moments.
    pub fn record<'r>(
        &self,
        recording: &Recording<'r>,
        chosen: &[usize],
        old: &[Written<'r>],
        gradients: &[Expr<'r>],
        round: Option<&Round>,
    ) -> Vec<Written<'r>> {
        let recorder = recording.recorder;
        let states = old[1..].chunks(1 + self.rule.moments());
        let gradients = Vec::from_iter(
            gradients
                .iter()
                .zip(states.clone())
                .map(|(gradient, state)| gradient.cast(state[0].value.dtype())),
        );
        let hyper = Vec::from_iter(self.groups.iter().map(|group| Hyper {
            rate: self.hyper.rate * group.lr_scale,
            decay: group.weight_decay.unwrap_or(self.hyper.decay),
            ..self.hyper
        }));
        let numbers: &[f64] = bytemuck::cast_slice(&hyper);
        let mut hyper = recorder.literal(
            bytemuck::cast_slice(numbers),
            Meta::new(&[numbers.len()], DType::F64),
        );
        let mut square_sum = recorder.square_sum(&gradients);
        if let Some(round) = round {
            (hyper, square_sum) = round.agree(hyper, square_sum);
        }
        let check = if self.skips.is_some() {
            Check::Skip
        } else {
            Check::Fail
        };
        let weights = chosen
            .iter()
            .zip(states)
            .map(|(position, state)| UpdatedWeight {
                group: self.trained[*position].group as u32,
                count: *position as u32,
                mirrored: state[0].mirror.is_some(),
            });
        let update = Kernel::Update(Arc::new(Update {
            rule: self.rule,
            weights: weights.collect(),
        }));
        let (signature, stride) = (update.signature(), 1 + self.rule.moments());
        // Where in `old` the store behind a role is.
        let place = |role| match role {
            kernel::Role::Weight(i) | kernel::Role::Mirror(i) => 1 + i * stride,
            kernel::Role::Moment(i, k) => 2 + i * stride + k,
            kernel::Role::Counts => 0,
            _ => unreachable!("an update rewrites no {role:?}"),
        };
        let operand = |port: &kernel::Port| match port.role {
            kernel::Role::Hyper => hyper,
            kernel::Role::SquareSum => square_sum.checked(check),
            kernel::Role::Gradient(i) => gradients[i],
            role @ kernel::Role::Mirror(_) => old[place(role)].mirror.expect("it is mirrored"),
            role => old[place(role)].value,
        };
        let inputs = Vec::from_iter(signature.inputs.iter().map(operand));
        let outputs = Vec::from_iter(signature.outputs.iter().map(|port| operand(port).meta()));
        let mut new = Vec::from_iter(old.iter().map(|old| Written {
            mirror: None,
            ..*old
        }));
        for (port, result) in signature
            .outputs
            .iter()
            .zip(recorder.launch(update, &inputs, &outputs))
        {
            match port.role {
                role @ kernel::Role::Mirror(_) => new[place(role)].mirror = Some(result),
                role => new[place(role)].value = result,
            }
        }
        new
    }
}
