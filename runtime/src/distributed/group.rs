//! How the ranks agree on what to do next.
//!
//! Every collective follows a vote: one small sum of a fixed size, from which each rank learns what
//! all the others have come for. So ranks that are out of step get an error or help each other, and
//! never wait in different collectives.

use std::sync::{Arc, Weak};

use bytemuck::Zeroable;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::{Purpose, Request, RunVote, StateKind, drift::Replicated, streams};
use crate::{
    cluster::{Launch, Lines, setting},
    device::{Device, Link, inbox::Hold},
    engine::{Core, Store},
    error::{Error, ErrorKind, Result},
    random::{self, Origin},
    step::{self, Grads, Step},
};

const DEFAULT_BUCKET_BYTES: usize = 25 << 20;

/// Other ranks hear this much of a failure's message.
const MESSAGE_WORDS: usize = 512;

/// An optimizer, as far as other ranks may need it while this one waits for something else.
pub(crate) trait Member: Send + Sync {
    /// Takes part in what `asked`, one of `requests`, asks for. A failure goes to those who asked.
    fn assist(&self, asked: &Request, requests: &[Request]);
}

pub(crate) struct RankGroup {
    pub device: Device,
    pub bucket_bytes: usize,
    pub(super) lines: Arc<Lines>,
    link: Link,
    turn: ReentrantMutex<()>,
    /// By their numbers, which are the same on every rank.
    members: Mutex<Vec<Weak<dyn Member>>>,
    /// In the same order on every rank.
    pub(super) replicated: Mutex<Vec<Replicated>>,
    /// The last step in which this rank has asked for an update.
    updating: Mutex<Weak<Core>>,
    /// The collectives that have been agreed on, and the step that has yet to run them.
    outstanding: Mutex<(Weak<RunVote>, Weak<Core>)>,
}

/// The end of a vote in which every rank is there for one thing, or to help with it.
pub(crate) struct Agreement<'a> {
    /// By rank.
    pub requests: Vec<Request>,
    /// Keeps other threads from voting until the business is done or recorded.
    _turn: ReentrantMutexGuard<'a, ()>,
}

impl Agreement<'_> {
    /// The first rank whose words are not rank 0's.
    pub fn first_different(&self) -> Option<usize> {
        let requests = &self.requests;
        requests
            .iter()
            .position(|one| one.words != requests[0].words)
    }
}

impl RankGroup {
    pub(super) fn connect(launch: &Launch, device: &Device) -> Result<Arc<RankGroup>> {
        let bucket_bytes = setting("STEPSCOPE_BUCKET_BYTES", "a whole number")?;
        let lines = Lines::open(launch, device.is_cuda())?;
        let link = device.link(&lines).inspect_err(|error| {
            lines.fail(&format!("rank {} could not start: {error}", lines.rank));
        })?;
        let group = Arc::new(RankGroup {
            device: device.clone(),
            bucket_bytes: bucket_bytes.unwrap_or(DEFAULT_BUCKET_BYTES),
            lines,
            link,
            turn: ReentrantMutex::new(()),
            members: Mutex::default(),
            replicated: Mutex::default(),
            updating: Mutex::default(),
            outstanding: Mutex::default(),
        });
        group.join()?;
        Ok(group)
    }

    fn join(self: &Arc<Self>) -> Result<()> {
        let (rank, ranks) = self.place();
        let (position, origin) = random::position();
        if ranks > 1 && origin == Origin::System && position.counter > 0 {
            log::warn!(
                "rank {rank} drew random numbers before it had a seed or had joined, so they are not \
                 the other ranks'. Call `seed` or `World::join` before splitting the data"
            );
        }
        random::set_rank(rank);
        step::set_other_ranks(Arc::<Self>::downgrade(self));
        let agreement = self.agree(Request::new(Purpose::Join, [0; 3]), None)?;
        self.share_random_state(&agreement.requests)
    }

    /// This rank, and the number of ranks.
    pub fn place(&self) -> (usize, usize) {
        (self.lines.rank, self.lines.size)
    }

    /// Keeps the member that `make` builds from its number, and keeps `stores` equal while it lives.
    pub fn register<M: Member + 'static>(
        &self,
        stores: Vec<(String, StateKind, Arc<Store>)>,
        make: impl FnOnce(u32) -> M,
    ) -> Arc<M> {
        let mut members = self.members.lock();
        let member = Arc::new(make(members.len() as u32));
        members.push(Arc::<M>::downgrade(&member));
        stores.iter().for_each(|(.., store)| store.edit.watch());
        let replicated = stores.into_iter().map(|(name, kind, store)| Replicated {
            name,
            kind,
            meta: store.meta(),
            store: Arc::downgrade(&store),
            owner: Arc::<M>::downgrade(&member),
        });
        self.replicated.lock().extend(replicated);
        member
    }

    pub(super) fn has_updated_in(&self, step: &Step) -> bool {
        self.updating.lock().as_ptr() == Arc::as_ptr(&step.core)
    }

    /// Sums words over the ranks. Each must be in an agreement that calls for it.
    pub fn sum(&self, words: &mut [u64]) -> Result<()> {
        self.lines.begin_exchange()?;
        self.link.peers.sum(words)
    }

    fn vote(&self, mut own: Request) -> Result<Vec<Request>> {
        let (position, origin) = random::position();
        (own.position, own.origin) = (position, origin as u32);
        let mut requests = vec![Request::zeroed(); self.lines.size];
        requests[self.lines.rank] = own;
        self.sum(bytemuck::cast_slice_mut(&mut requests))?;
        // What a checkpoint says of a rank's position holds until that rank has been given it.
        if !streams::any_follows(&requests) {
            random::note_ranks(requests.iter().map(|one| one.position));
        }
        Ok(requests)
    }

    /// Waits until every rank has come for the same thing, or will help with it, and helps others
    /// meanwhile. If any rank brings a `failure`, all get it.
    pub fn agree(self: &Arc<Self>, own: Request, failure: Option<&Error>) -> Result<Agreement<'_>> {
        self.meet(own, failure, None)
    }

    /// As [`RankGroup::agree`], on an update by `grads`.
    pub fn agree_to_update(self: &Arc<Self>, own: Request, grads: &Grads) -> Result<Agreement<'_>> {
        let agreement = self.meet(own, None, Some(grads))?;
        *self.updating.lock() = Arc::downgrade(&grads.step().core);
        Ok(agreement)
    }

    fn meet(
        self: &Arc<Self>,
        mut own: Request,
        failure: Option<&Error>,
        grads: Option<&Grads>,
    ) -> Result<Agreement<'_>> {
        let turn = self.turn.lock();
        loop {
            self.settle_outstanding();
            own.edit_stage = self.edit_stage();
            let requests = self.vote(own.failing(failure))?;
            let first = |purpose| requests.iter().position(|request| request.is(purpose));
            let helped = [Purpose::State, Purpose::Norm, Purpose::Update];
            match helped.into_iter().find_map(first) {
                Some(rank) if requests[rank].agrees_with(&own) => {}
                Some(rank) if requests[rank].is(Purpose::Norm) => {
                    self.assist_norm(&requests[rank], grads)?;
                    continue;
                }
                Some(rank) => {
                    self.member(rank, &requests)?
                        .assist(&requests[rank], &requests);
                    continue;
                }
                None => self.require_unanimity(&requests, failure)?,
            }
            return Ok(Agreement {
                requests,
                _turn: turn,
            });
        }
    }

    /// Says whether this rank can run what was agreed, and fails unless all can.
    pub(super) fn vote_to_run(&self, failure: Option<&Error>) -> Result<()> {
        let requests = self.vote(Request::new(Purpose::Run, [0; 3]).failing(failure))?;
        self.require_unanimity(&requests, failure)
    }

    fn member(&self, asker: usize, requests: &[Request]) -> Result<Arc<dyn Member>> {
        let (asked, rank) = (&requests[asker], self.lines.rank);
        let members = self.members.lock();
        let member = members.get(asked.subject as usize);
        member.and_then(Weak::upgrade).ok_or_else(|| {
            self.lines.fail(&format!(
                "rank {asker} is in {}, but rank {rank} has dropped that optimizer and is in {}. \
                 Call `world.barrier()?` before an optimizer is dropped",
                asked.call(),
                requests[rank].call(),
            ))
        })
    }

    fn require_unanimity(&self, requests: &[Request], own_failure: Option<&Error>) -> Result<()> {
        if let Some(odd) = requests
            .iter()
            .position(|one| !one.agrees_with(&requests[0]))
        {
            let message = format!(
                "rank 0 is in {}, but rank {odd} is in {}. Every rank must make these calls, in one order",
                requests[0].call(),
                requests[odd].call()
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let mut failures = requests.iter().enumerate();
        let Some((rank, kind)) = failures.find_map(|(rank, one)| Some((rank, one.failure()?)))
        else {
            return Ok(());
        };
        let mut words = [0; MESSAGE_WORDS];
        if let Some(error) = own_failure.filter(|_| rank == self.lines.rank) {
            let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut words).iter_mut();
            (bytes.zip(error.to_string().bytes())).for_each(|(to, from)| *to = from);
        }
        self.sum(&mut words)?;
        let message = String::from_utf8_lossy(bytemuck::cast_slice(&words));
        let message = format!("on rank {rank}: {}", message.trim_end_matches('\0'));
        Err(own_failure.cloned().unwrap_or(Error::new(kind, message)))
    }

    /// Does this rank's part of what others have asked for, in a step of its own with no gradients.
    /// A failure is theirs to report, unless it comes after the vote that `work` gives has passed.
    pub fn assist_in_step(&self, work: impl FnOnce(&Grads) -> Option<Arc<RunVote>>) {
        // Failures of this rank's earlier steps must not stop it.
        let (_hold, step) = (Hold::new(), Step::begin(true));
        let vote = work(&Grads::new(&step, Vec::new()));
        if let Some(error) = step.core.finish()
            && vote.is_some_and(|vote| vote.has_begun())
        {
            self.device.park(error);
        }
    }

    /// Binds `core` to run the collectives that it is about to record, or to say why it cannot.
    pub fn owe_vote(self: &Arc<Self>, core: &Arc<Core>) -> Arc<RunVote> {
        let vote = Arc::new(RunVote::new(self.clone()));
        *self.outstanding.lock() = (Arc::downgrade(&vote), Arc::downgrade(core));
        core.gate_with(vote.clone(), &self.device);
        vote
    }

    /// One thing at a time, so that the order does not depend on when each rank reads its values.
    fn settle_outstanding(&self) {
        let (vote, core) = std::mem::take(&mut *self.outstanding.lock());
        if let Some(core) = core.upgrade().filter(|_| vote.strong_count() > 0) {
            core.run_pending();
        }
    }
}

impl Drop for RankGroup {
    fn drop(&mut self) {
        self.link.drain();
        self.lines.leave();
        random::leave_ranks();
    }
}
