//! A `GradSum`'s sums, and which of them count, given that its steps may yet fail.

mod state;

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::{
    dtype::DType,
    engine::{Input, Outcome, Receipt, Store, StoreRole},
    error::{Error, ErrorKind, Result, Site, blame},
    memory::MemoryKind,
    shape::Meta,
    step::{Grads, ParamName, Step, Var},
    tensor::Param,
};

#[derive(Clone)]
pub(super) struct Ledger {
    sums: Vec<Sum>,
    /// By the parameters' ids.
    positions: FxHashMap<u64, usize>,
    /// The sum of the weights. It is beside the sums, so that a failed step changes neither.
    total: Arc<Store>,
    /// What has been asked for, until it is known whether that was applied.
    undecided: VecDeque<(Receipt, Event)>,
}

#[derive(Clone)]
struct Sum {
    owner: Owner,
    store: Arc<Store>,
    /// Whether anything has been added since the last `take`, before the undecided events.
    is_active: bool,
}

#[derive(Clone)]
enum Owner {
    Known(Arc<Store>),
    Restored(ParamName),
}

#[derive(Clone)]
enum Event {
    /// To the sums in these positions.
    Added(Vec<usize>),
    Taken,
}

impl Event {
    fn apply(&self, active: &mut [bool]) {
        match self {
            Event::Added(positions) => positions
                .iter()
                .for_each(|position| active[*position] = true),
            Event::Taken => active.fill(false),
        }
    }
}

impl Ledger {
    pub fn new(site: Site) -> Self {
        Ledger {
            sums: Vec::new(),
            positions: FxHashMap::default(),
            total: Store::new(
                MemoryKind::Optimizer,
                Meta::new(&[], DType::F64),
                None,
                site,
            ),
            undecided: VecDeque::new(),
        }
    }

    /// By sum, after the first `events`. Those with no outcome yet are taken to be applied.
    fn active_after(&self, events: usize) -> Vec<bool> {
        let mut active = Vec::from_iter(self.sums.iter().map(|sum| sum.is_active));
        for (receipt, event) in self.undecided.iter().take(events) {
            if matches!(receipt.outcome(), None | Some(Outcome::Applied)) {
                event.apply(&mut active);
            }
        }
        active
    }

    fn active(&self) -> impl Iterator<Item = &Sum> {
        let sums = self.sums.iter().zip(self.active_after(usize::MAX));
        sums.filter_map(|(sum, is_active)| is_active.then_some(sum))
    }

    fn note(&mut self, step: &Step, event: Event) {
        let decided = self
            .undecided
            .iter()
            .take_while(|(receipt, _)| receipt.outcome().is_some())
            .count();
        let active = self.active_after(decided);
        self.sums
            .iter_mut()
            .zip(active)
            .for_each(|(sum, is_active)| sum.is_active = is_active);
        self.undecided.drain(..decided);
        self.undecided.push_back((step.core.receipt(), event));
    }

    pub fn is_empty(&self) -> bool {
        self.active().next().is_none()
    }

    fn position_of(&mut self, param: &Arc<Store>) -> Result<usize> {
        if let Some(position) = self.positions.get(&param.id) {
            return Ok(*position);
        }
        let restored =
            self.sums
                .iter()
                .enumerate()
                .filter_map(|(position, sum)| match &sum.owner {
                    Owner::Restored(name) => Some((position, name)),
                    Owner::Known(_) => None,
                });
        let unmet = self.sums.len() - self.positions.len();
        let owner = Owner::Known(param.clone());
        let position = match ParamName::find(param, restored.take(unmet))? {
            Some(position) => {
                self.sums[position].owner = owner;
                position
            }
            None => {
                let store = Store::new(
                    MemoryKind::Optimizer,
                    ParamName::of(param).meta,
                    None,
                    self.total.label.site,
                );
                self.sums.push(Sum {
                    owner,
                    store,
                    is_active: false,
                });
                self.sums.len() - 1
            }
        };
        self.positions.insert(param.id, position);
        Ok(position)
    }

    #[track_caller]
    pub fn add(&mut self, grads: &Grads, weight: f64) -> Result<()> {
        let (step, context) = (grads.step(), grads.step().context());
        let refuse = |reason: &str| {
            Err(Error::new(
                ErrorKind::Usage,
                format!("`GradSum::add` at {}: {reason}", context.site),
            ))
        };
        if !(0.0..f64::INFINITY).contains(&weight) {
            return refuse(&format!(
                "the weight must be finite and not negative, but is {weight}"
            ));
        } else if grads.is_empty() {
            return refuse(
                "no parameter has a gradient. Is this an eval step, or does `detach()` cut the loss off from them?",
            );
        } else if weight == 0.0 {
            return Ok(());
        }
        let positions = grads.iter().map(|(param, _)| self.position_of(&param.0));
        let positions = positions.collect::<Result<Vec<_>>>()?;
        blame("add", || {
            for ((param, gradient), position) in grads.iter().zip(&positions) {
                let (sum, gradient) = (&self.sums[*position].store, [Input::Node(gradient.node)]);
                step.core.assign(
                    context,
                    sum,
                    StoreRole::Follower,
                    &gradient,
                    &mut |sum, gradient| sum + gradient[0] * weight,
                )?;
                step.core.require_finite(sum, &param.0);
            }
            step.core.assign(
                context,
                &self.total,
                StoreRole::Follower,
                &[],
                &mut |total, _| total + weight,
            )
        })?;
        self.note(step, Event::Added(positions));
        Ok(())
    }

    #[track_caller]
    pub fn take<'s>(&mut self, step: &'s Step) -> Grads<'s> {
        let context = step.context();
        let (mut pairs, mut by_name) = (Vec::new(), Vec::new());
        // Zeroing cannot be refused, as it depends on no value that could have failed.
        let zero = |store: &Arc<Store>| {
            drop(
                step.core
                    .assign(context, store, StoreRole::Follower, &[], &mut |old, _| {
                        old.recorder.zeros(old.meta())
                    }),
            )
        };
        let weight = blame("take", || {
            for sum in self.active() {
                let inputs = [
                    Input::State(&sum.store, StoreRole::Buffer),
                    Input::State(&self.total, StoreRole::Follower),
                ];
                let mean = step.core.record(context, &inputs, &mut |_, x| {
                    // The total is zero if every step that added to it has failed.
                    smallvec![x[0] / x[1].as_divisor().cast(x[0].dtype())]
                });
                let mean = Var::adopt(step, mean[0]);
                match &sum.owner {
                    Owner::Known(param) => pairs.push((Param(param.clone()), mean)),
                    Owner::Restored(name) => by_name.push((name.clone(), mean)),
                }
            }
            let total = [Input::State(&self.total, StoreRole::Follower)];
            let total = step
                .core
                .record(context, &total, &mut |_, x| smallvec![x[0]]);
            // All of them, since a GPU may yet cancel the last `take`.
            self.sums.iter().for_each(|sum| zero(&sum.store));
            zero(&self.total);
            Var::adopt(step, total[0])
        });
        self.note(step, Event::Taken);
        Grads::new(step, pairs)
            .with_named(by_name)
            .weighing(Some(weight))
    }
}
