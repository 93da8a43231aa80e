//! The norm of the gradients that an update would use: their mean over the ranks.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::smallvec;

use super::{Purpose, RankGroup, Request, StateKind, buckets, exchange};
use crate::{
    device::inbox::Hold,
    dtype::{DType, Literal},
    engine::Input,
    error::Result,
    kernel::{Exchange, Unary},
    step::{Grads, OtherRanks, Var},
    tensor::Param,
};

impl RankGroup {
    /// For each replicated store, the gradient of it if it is a parameter that has one.
    fn gradients<'s>(&self, grads: &Grads<'s>) -> Vec<Option<(u64, Var<'s>)>> {
        let mut seen = FxHashSet::default();
        let replicated = self.replicated.lock();
        Vec::from_iter(replicated.iter().map(|one| {
            let store = one.live().filter(|_| one.kind == StateKind::Param)?;
            let id = Some(store.id).filter(|id| seen.insert(*id))?;
            Some((id, grads.of(&Param(store))?))
        }))
    }

    /// Where in its round of updates a rank is. Gradients from another stage are of other batches.
    fn stage(&self, grads: &Grads) -> u64 {
        u64::from(grads.weight.is_some()) | u64::from(self.has_updated_in(grads.step())) << 1
    }

    /// Takes part in a norm that another rank has `asked` for, with the gradients that this rank is
    /// about to update with if they belong to it. A failure is then the step's.
    pub(super) fn assist_norm(
        self: &Arc<Self>,
        asked: &Request,
        own: Option<&Grads>,
    ) -> Result<()> {
        if let Some(grads) = own.filter(|grads| self.stage(grads) == asked.words[0]) {
            return self.norm_of_mean(grads).map(drop);
        }
        self.assist_in_step(|no_grads| {
            drop(self.norm_of_mean(no_grads));
            None
        });
        Ok(())
    }

    /// It runs at once, since the ranks may differ in when they read it. That changes no state.
    #[track_caller]
    fn norm_of_mean<'s>(self: &Arc<Self>, grads: &Grads<'s>) -> Result<Var<'s>> {
        let (step, own) = (grads.step(), self.gradients(grads));
        let contributes = own.iter().any(Option::is_some);
        let mut holders = Vec::from_iter(own.iter().map(|one| u64::from(one.is_some())));
        self.sum(&mut holders)?;
        let metas = Vec::from_iter(self.replicated.lock().iter().map(|one| one.meta));
        let mut held = Vec::from_iter(metas.into_iter().zip(&own).zip(holders));
        held.retain(|(_, ranks)| *ranks > 0);
        let sizes = Vec::from_iter(held.iter().map(|((meta, _), _)| meta.bytes()));
        let present = own.iter().flatten().map(|(_, gradient)| gradient);
        let inputs = Vec::from_iter(
            present
                .chain(&grads.weight)
                .map(|one| Input::Node(one.node)),
        );
        // The other ranks are waiting, so no earlier failure may come in place of the norm.
        let _hold = Hold::new();
        self.owe_vote(&step.core);
        let nodes = step
            .core
            .record(step.context(), &inputs, &mut |recording, x| {
                let recorder = recording.recorder;
                let number = |value: f64| recorder.number(Literal::Float(value), DType::F64);
                let weight = match x.last().filter(|_| contributes && grads.weight.is_some()) {
                    Some(weight) => weight.untracked(),
                    None => number(f64::from(u8::from(contributes))),
                };
                let total = exchange(Exchange::Sum, &[weight], &[])[0];
                let share = weight / total.as_divisor();
                let mut present = x.iter();
                let terms = Vec::from_iter(held.iter().map(|((meta, own), _)| {
                    let gradient = own.as_ref().and_then(|_| present.next().copied());
                    let gradient = gradient
                        .unwrap_or_else(|| recorder.zeros(*meta))
                        .untracked();
                    let gradient = gradient.cast(meta.dtype).widened();
                    gradient * share.cast(gradient.dtype())
                }));
                let square_sums = buckets(&sizes, self.bucket_bytes).into_iter();
                let square_sums = square_sums.map(|bucket| {
                    recorder.square_sum(&exchange(Exchange::Sum, &terms[bucket], &[]))
                });
                let square_sum = square_sums.fold(number(0.0), |sum, term| sum + term);
                smallvec![square_sum.unary(Unary::Sqrt)]
            });
        let norm = Var::adopt(step, nodes[0]);
        step.core.read(norm.node, |_| Ok(()))?;
        Ok(norm)
    }
}

impl OtherRanks for RankGroup {
    fn place(&self) -> (usize, usize) {
        RankGroup::place(self)
    }

    fn norm<'s>(self: Arc<Self>, grads: &Grads<'s>) -> Result<(Option<Var<'s>>, FxHashSet<u64>)> {
        let own = self.gradients(grads).into_iter().flatten();
        let covered = FxHashSet::from_iter(own.map(|(id, _)| id));
        if covered.is_empty() || self.place().1 == 1 {
            return Ok(Default::default());
        }
        let request = Request::new(Purpose::Norm, [self.stage(grads), 0, 0]);
        let _agreement = self.agree(request, None)?;
        Ok((Some(self.norm_of_mean(grads)?), covered))
    }
}
