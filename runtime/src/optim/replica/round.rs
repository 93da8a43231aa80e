//! The collectives around one update.

use super::{
    NOTHING, Replica, WEIGHTED_GRADIENTS,
    buffers::{Buffers, after},
};
use crate::{
    autodiff::{Expr, Node, Recorder},
    distributed::{Request, buckets, exchange},
    dtype::{DType, Literal},
    engine::{Recording, Written},
    kernel::{Check, Exchange, Kernel, share},
    optim::updater::Updater,
    step::Grads,
};

/// What the ranks' requests say about one update.
pub(in crate::optim) struct Round<'a> {
    replica: &'a Replica,
    /// The first rank that asks for it. All use its learning rate and other numbers.
    pub(super) leader: usize,
    /// How many ranks bring gradients, and whether this is one.
    contributors: usize,
    contributes: bool,
    /// Whether any rank's gradients have a weight, and this rank's.
    weighted: bool,
    weight: Option<Node>,
    pub(super) buffers: Buffers,
}

impl<'a> Round<'a> {
    pub(super) fn new(
        replica: &'a Replica,
        asked: &Request,
        requests: &[Request],
        grads: &'a Grads,
    ) -> Self {
        let brings = |request: &Request| match request.agrees_with(asked) {
            true => request.words[2],
            false => NOTHING,
        };
        let leader = requests.iter().position(|one| one.agrees_with(asked));
        Round {
            replica,
            leader: leader.expect("what is asked is one of the requests"),
            contributors: requests.iter().filter(|one| brings(one) != NOTHING).count(),
            contributes: brings(&requests[replica.group.place().0]) != NOTHING,
            weighted: requests.iter().any(|one| brings(one) == WEIGHTED_GRADIENTS),
            weight: grads.weight.as_ref().map(|weight| weight.node),
            buffers: Buffers::default(),
        }
    }

    /// What turns the plain mean over all ranks into the one that is wanted.
    fn scale<'r>(&self, recorder: &'r Recorder) -> Option<Expr<'r>> {
        let number = |value: f64| recorder.number(Literal::Float(value), DType::F64);
        let (ranks, contributors) = (self.replica.group.place().1, self.contributors);
        if !self.weighted {
            return (contributors < ranks).then(|| number(ranks as f64 / contributors as f64));
        }
        let own = match self.weight.filter(|_| self.contributes) {
            Some(weight) => recorder.expr(weight).untracked(),
            None => number(f64::from(u8::from(self.contributes))),
        };
        let total = exchange(Exchange::Sum, &[own], &[])[0];
        Some(own * ranks as f64 / total.as_divisor())
    }

    /// As [`Updater::record`], on the mean of the ranks' gradients.
    pub fn record<'r>(
        &self,
        updater: &Updater,
        recording: &Recording<'r>,
        chosen: &[usize],
        old: &[Written<'r>],
        gradients: &[Expr<'r>],
    ) -> Vec<Written<'r>> {
        let Replica { group, sharded, .. } = self.replica;
        let places = (1..old.len()).step_by(1 + updater.rule.moments());
        let weights = Vec::from_iter(places.clone().map(|place| old[place].value));
        let buffers = self.buffers.send(recording.recorder);
        let scale = self.scale(recording.recorder);
        let sizes = Vec::from_iter(weights.iter().map(|weight| weight.meta().bytes()));
        let mut gradients = gradients.to_vec();
        for bucket in buckets(&sizes, group.bucket_bytes) {
            let gradients = &mut gradients[bucket.clone()];
            for (gradient, weight) in gradients.iter_mut().zip(&weights[bucket]) {
                let own = gradient.cast(weight.dtype());
                *gradient = scale.map_or(own, |scale| own * scale.cast(weight.dtype()));
            }
            let mean = if *sharded {
                Exchange::MeanOfShare
            } else {
                Exchange::Mean
            };
            gradients.copy_from_slice(&exchange(mean, gradients, &[]));
        }
        let smallest = gradients.iter_mut().min_by_key(|gradient| gradient.numel());
        if let Some((gradient, buffers)) = smallest.zip(buffers) {
            *gradient = after(*gradient, buffers);
        }
        if !sharded {
            return updater.record(recording, chosen, old, &gradients, Some(self));
        }
        let (rank, ranks) = group.place();
        let own_share = |whole: &Expr<'r>| {
            let range = share(whole.numel(), rank, ranks);
            whole.flat().narrow(0, range.start, range.len())
        };
        // The next step makes the bf16 copies from the gathered weights.
        let written = |value| Written {
            value,
            mirror: None,
        };
        let mut old = old.to_vec();
        for (place, weight) in places.clone().zip(&weights) {
            old[place] = written(own_share(weight));
        }
        let gradients = Vec::from_iter(gradients.iter().map(own_share));
        let mut new = updater.record(recording, chosen, &old, &gradients, Some(self));
        let shares = Vec::from_iter(places.clone().map(|place| new[place].value));
        for (place, weight) in places.zip(exchange(Exchange::Gather, &weights, &shares)) {
            new[place] = written(weight);
        }
        new
    }

    /// Makes an update's numbers the leader's, and its square sum that of all the gradients. If any
    /// rank's changes are cancelled, so are every rank's.
    pub fn agree<'r>(&self, hyper: Expr<'r>, mut square_sum: Expr<'r>) -> (Expr<'r>, Expr<'r>) {
        let (recorder, meta) = (hyper.recorder, hyper.meta());
        if self.replica.sharded {
            square_sum = exchange(Exchange::Sum, &[square_sum], &[])[0];
        }
        let leads = self.replica.group.place().0 == self.leader;
        let term = if leads { hyper } else { recorder.zeros(meta) };
        let term = recorder.launch(Kernel::Cancellation, &[term], &[meta]);
        (
            exchange(Exchange::Decide, &term, &[])[0].checked(Check::Ranks),
            square_sum,
        )
    }
}
