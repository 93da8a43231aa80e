//! The collectives around one update.

use super::{
    NOTHING, Replica, WEIGHTED_GRADIENTS,
    buffers::{Buffers, after},
};
use crate::{
    autodiff::{Expr, Node, Recorder},
    distributed::{Request, buckets, exchange},
    dtype::{DType, Literal},
    engine::Written,
    kernel::{Check, Exchange, Kernel, share},
    optim::updater::{Target, Updater},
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
        mut targets: Vec<Target<'r>>,
        state: &mut [Written<'r>],
    ) {
        let (Replica { group, sharded, .. }, recorder) = (self.replica, state[0].value.recorder);
        let buffers = self.buffers.send(recorder);
        let scale = self.scale(recorder);
        let sizes = Vec::from_iter(targets.iter().map(|target| target.gradient.meta().bytes()));
        let mean = if *sharded {
            Exchange::MeanOfShare
        } else {
            Exchange::Mean
        };
        for bucket in buckets(&sizes, group.bucket_bytes) {
            let own = targets[bucket.clone()].iter().map(|target| target.gradient);
            let own = own.map(|own| scale.map_or(own, |scale| own * scale.cast(own.dtype())));
            let means = exchange(mean, &Vec::from_iter(own), &[]);
            for (target, mean) in targets[bucket].iter_mut().zip(means) {
                target.gradient = mean;
            }
        }
        let smallest = targets
            .iter_mut()
            .min_by_key(|target| target.gradient.numel());
        if let Some((target, buffers)) = smallest.zip(buffers) {
            target.gradient = after(target.gradient, buffers);
        }
        if !sharded {
            return updater.record(targets, state, Some(self));
        }
        let (rank, ranks) = group.place();
        let own_share = |whole: Expr<'r>| {
            let range = share(whole.numel(), rank, ranks);
            whole.flat().narrow(0, range.start, range.len())
        };
        let places = Vec::from_iter(targets.iter().map(|target| target.state.start));
        let weights = Vec::from_iter(places.iter().map(|place| state[*place].value));
        for target in &mut targets {
            let weight = &mut state[target.state.start];
            // The next step makes the bf16 copies from the gathered weights.
            (weight.value, weight.mirror) = (own_share(weight.value), None);
            target.gradient = own_share(target.gradient);
        }
        updater.record(targets, state, Some(self));
        let shares = Vec::from_iter(places.iter().map(|place| state[*place].value));
        for (place, weight) in places
            .iter()
            .zip(exchange(Exchange::Gather, &weights, &shares))
        {
            state[*place].value = weight;
        }
    }

    pub fn is_sharded(&self) -> bool {
        self.replica.sharded
    }

    /// The square sum of all the gradients, from that of those which this rank updates by.
    pub fn total<'r>(&self, square_sum: Expr<'r>) -> Expr<'r> {
        match self.replica.sharded {
            true => exchange(Exchange::Sum, &[square_sum], &[])[0],
            false => square_sum,
        }
    }

    /// This rank's term of a sum that gives the leader's numbers.
    fn term<'r>(&self, numbers: Expr<'r>) -> Expr<'r> {
        match self.replica.group.place().0 == self.leader {
            true => numbers,
            false => numbers.recorder.zeros(numbers.meta()),
        }
    }

    /// The leader's numbers.
    pub fn leaders<'r>(&self, numbers: Expr<'r>) -> Expr<'r> {
        exchange(Exchange::Sum, &[self.term(numbers)], &[])[0]
    }

    /// As [`Round::leaders`], once every rank's changes have been cancelled if any rank's are.
    pub fn decide<'r>(&self, numbers: Expr<'r>) -> Expr<'r> {
        let (recorder, term) = (numbers.recorder, self.term(numbers));
        let term = recorder.launch(Kernel::Cancellation, &[term], &[numbers.meta()]);
        exchange(Exchange::Decide, &term, &[])[0].checked(Check::Ranks)
    }
}
