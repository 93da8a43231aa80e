//! Gradient accumulation.

use std::{
    collections::BTreeMap,
    fmt,
    panic::Location,
    sync::{Arc, Weak},
};

use smallvec::smallvec;

use crate::{
    device::DryRun,
    dtype::{DType, Number},
    engine::{Input, Role, Store},
    error::{Error, ErrorKind, Result, blame},
    memory::MemoryKind,
    shape::Meta,
    step::{Grads, Step, Var},
    tensor::Param,
};

/// Sums gradients across steps, to train on a batch that does not fit at once. A step that fails
/// neither adds nor takes anything, so it can be skipped or tried again.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[train_step]
/// fn fit(model: &nn::Linear, opt: &mut Sgd, data: &[(Tensor, Tensor)]) -> Result<()> {
///     let mut sum = GradSum::default();
///     for (i, (x, y)) in data.iter().enumerate() {
///         sum.add(model.forward(&step.input(x)).mse(y).backward(), x.shape()[0])?;
///         if i % 4 == 3 || i + 1 == data.len() {
///             opt.step(sum.take(step))?;
///         }
///     }
///     Ok(())
/// }
/// ```
pub struct GradSum {
    real: Ledger,
    /// The copy that a plan changes in its place.
    dry_copy: Option<(Weak<DryRun>, Ledger)>,
}

#[derive(Clone)]
struct Ledger {
    /// By the parameters' ids.
    sums: BTreeMap<u64, Sum>,
    /// The sum of the weights. It is beside the sums, so that a failed step changes neither.
    total: Arc<Store>,
    /// The total's version when a change was last asked for, until it is known whether that ran.
    asked_at: Option<u64>,
}

#[derive(Clone)]
struct Sum {
    param: Arc<Store>,
    store: Arc<Store>,
    /// Whether anything has been added since the last `take`.
    active: bool,
    /// The same, as of the last change that is known to have run.
    was_active: bool,
}

impl GradSum {
    /// A sum of nothing yet.
    #[track_caller]
    pub fn new() -> Self {
        let real = Ledger {
            sums: BTreeMap::new(),
            asked_at: None,
            total: Store::new(
                MemoryKind::Optimizer,
                Meta::new(&[], DType::F64),
                None,
                Location::caller(),
            ),
        };
        GradSum {
            real,
            dry_copy: None,
        }
    }

    /// Adds gradients with a weight, such as the number of tokens that their loss is the mean of.
    /// It is an error if there are none, or the weight is negative or not finite.
    #[track_caller]
    pub fn add(&mut self, grads: Grads<'_>, weight: impl Number) -> Result<()> {
        self.ledger().add(&grads, weight.literal().float())
    }

    /// The weighted mean of what has been added, after which the sum starts again. If nothing has
    /// been added there are no gradients, which an optimizer refuses.
    #[track_caller]
    pub fn take<'s>(&mut self, step: &'s Step) -> Grads<'s> {
        self.ledger().take(step)
    }

    /// Whether nothing has been added since the last [`GradSum::take`].
    pub fn is_empty(&self) -> bool {
        match &self.dry_copy {
            Some((plan, copy)) if is_current(plan) => copy.is_empty(),
            _ => self.real.is_empty(),
        }
    }

    fn ledger(&mut self) -> &mut Ledger {
        self.dry_copy.take_if(|(plan, _)| !is_current(plan));
        let Some(plan) = DryRun::current() else {
            return &mut self.real;
        };
        let copy = || (Arc::downgrade(&plan), self.real.clone());
        &mut self.dry_copy.get_or_insert_with(copy).1
    }
}

fn is_current(plan: &Weak<DryRun>) -> bool {
    DryRun::current().is_some_and(|current| Arc::as_ptr(&current) == plan.as_ptr())
}

impl Ledger {
    #[track_caller]
    fn add(&mut self, grads: &Grads, weight: f64) -> Result<()> {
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
        self.catch_up();
        for (param, gradient) in grads.iter() {
            let sum = self.sums.entry(param.0.id).or_insert_with(|| {
                let store = Store::new(
                    MemoryKind::Optimizer,
                    param.0.meta,
                    None,
                    self.total.label.site,
                );
                Sum {
                    param: param.0.clone(),
                    store,
                    active: false,
                    was_active: false,
                }
            });
            let gradient = [Input::Node(gradient.node)];
            blame("add", || {
                step.core.assign(
                    context,
                    &sum.store,
                    Role::Follower,
                    &gradient,
                    &mut |sum, gradient| sum + gradient[0] * weight,
                )
            })?;
            sum.active = true;
        }
        blame("add", || {
            step.core.assign(
                context,
                &self.total,
                Role::Follower,
                &[],
                &mut |total, _| total + weight,
            )
        })
    }

    /// Whether the last change ran or was dropped, unless it is still pending.
    fn last_change_ran(&self) -> Option<bool> {
        let (version, pending) = self.total.progress();
        let asked_at = self.asked_at.filter(|_| !pending)?;
        Some(version != asked_at)
    }

    /// Undoes what a failed step has said of the sums, before asking for another change.
    fn catch_up(&mut self) {
        if let Some(ran) = self.last_change_ran() {
            for sum in self.sums.values_mut() {
                sum.active = if ran { sum.active } else { sum.was_active };
                sum.was_active = sum.active;
            }
        }
        self.asked_at = Some(self.total.progress().0);
    }

    #[track_caller]
    fn take<'s>(&mut self, step: &'s Step) -> Grads<'s> {
        let context = step.context();
        let mut pairs = Vec::new();
        self.catch_up();
        // Zeroing cannot be refused, as it depends on no value that could have failed.
        let zero = |store: &Arc<Store>| {
            drop(
                step.core
                    .assign(context, store, Role::Follower, &[], &mut |old, _| {
                        old.recorder.zeros(old.meta())
                    }),
            )
        };
        let weight = blame("take", || {
            for sum in self.sums.values_mut().filter(|sum| sum.active) {
                let inputs = [
                    Input::State(&sum.store, Role::Buffer),
                    Input::State(&self.total, Role::Follower),
                ];
                let mean = step.core.record(context, &inputs, &mut |_, x| {
                    // The total is zero if every step that added to it has failed.
                    smallvec![
                        x[0] / x[1]
                            .unless(x[1].equals(x[1].number(0.0)), 1.0)
                            .cast(x[0].dtype())
                    ]
                });
                pairs.push((Param(sum.param.clone()), Var::adopt(step, mean[0])));
                sum.active = false;
            }
            // All of them, since a GPU may have cancelled the last `take` after its step had ended.
            self.sums.values().for_each(|sum| zero(&sum.store));
            let total = [Input::State(&self.total, Role::Follower)];
            let total = step
                .core
                .record(context, &total, &mut |_, x| smallvec![x[0]]);
            zero(&self.total);
            Var::adopt(step, total[0])
        });
        Grads::new(step, pairs).weighing(Some(weight))
    }

    fn is_empty(&self) -> bool {
        let dropped = self.last_change_ran() == Some(false);
        let is_active = |sum: &Sum| if dropped { sum.was_active } else { sum.active };
        !self.sums.values().any(is_active)
    }
}

impl Default for GradSum {
    #[track_caller]
    fn default() -> Self {
        GradSum::new()
    }
}

impl fmt::Debug for GradSum {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("GradSum").finish_non_exhaustive()
    }
}
