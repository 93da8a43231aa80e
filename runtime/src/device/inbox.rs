//! Failures that wait for a later call, on the thread whose work they come from.

use std::{cell::RefCell, collections::VecDeque, sync::Arc};

use super::Device;
use crate::{
    error::{Error, Result, Site, warn},
    execute::Status,
    memory::Place,
};

/// Later failures than these are usually the same one again.
const MAX_PARKED: usize = 16;

thread_local! {
    static INBOX: RefCell<Inbox> = RefCell::default();
}

#[derive(Default)]
struct Inbox {
    trays: Vec<Tray>,
    /// How many steps this thread has ended.
    steps: u64,
    /// Each [`Hold`] shares it.
    holds: Arc<()>,
}

/// For one device, oldest first.
struct Tray {
    place: Place,
    /// Failures of calls that had no way to return them.
    parked: VecDeque<Error>,
    /// Work that returned before the device had finished it.
    watched: VecDeque<Watched>,
}

struct Watched {
    status: Arc<Status>,
    site: Site,
    /// The thread's count of steps, with this one.
    step: u64,
}

/// While one lives, its thread's calls return no earlier failure. A step that has changes holds
/// one, or a `?` in it would make it return `Err` and yet apply them.
pub(crate) struct Hold(#[expect(dead_code)] Option<Arc<()>>);

/// `None` while the thread's locals are being destroyed.
fn with_inbox<T>(action: impl FnOnce(&mut Inbox) -> T) -> Option<T> {
    INBOX.try_with(|inbox| action(&mut inbox.borrow_mut())).ok()
}

impl Hold {
    pub fn new() -> Self {
        Hold(with_inbox(|inbox| inbox.holds.clone()))
    }
}

impl Tray {
    fn take_parked(&mut self) -> Option<Error> {
        self.parked.retain(|error| !error.is_delivered());
        let error = self.parked.pop_front()?.delivered();
        Some(error.noting("This failure is from earlier work, which had no way to return it."))
    }

    /// Leaves at the front a failure that nobody has heard of, or work with no verdict yet.
    fn forget_harmless(&mut self) {
        let is_harmless = |watched: &Watched| {
            watched.status.verdict().is_some()
                && watched.status.failure().is_none_or(Error::is_delivered)
        };
        while self.watched.front().is_some_and(is_harmless) {
            self.watched.pop_front();
        }
    }

    fn take_late(&mut self, steps: u64) -> Option<Error> {
        self.forget_harmless();
        let error = self.watched.front()?.status.failure()?.clone().delivered();
        let Watched { site, step, .. } = self.watched.pop_front()?;
        Some(error.noting(format_args!(
            "The device found this after the step at {site} had returned. Steps that this thread has run since: {}. \
             They are not affected. The call that returns this error has changed no state, and may be made again.",
            steps - step
        )))
    }
}

impl Inbox {
    fn tray(&mut self, place: Place) -> &mut Tray {
        let known = self.trays.iter().position(|tray| tray.place == place);
        let position = known.unwrap_or_else(|| {
            self.trays.push(Tray {
                place,
                parked: VecDeque::new(),
                watched: VecDeque::new(),
            });
            self.trays.len() - 1
        });
        &mut self.trays[position]
    }

    fn take(&mut self, place: Option<Place>) -> Option<Error> {
        let trays = self.trays.iter_mut();
        trays
            .filter(|tray| place.is_none_or(|place| tray.place == place))
            .find_map(|tray| tray.take_parked().or_else(|| tray.take_late(self.steps)))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        for tray in &self.trays {
            if tray
                .watched
                .back()
                .is_some_and(|last| last.status.verdict().is_none())
            {
                // A failure of the wait itself is no news of a step.
                let _ = Device::at(tray.place).drain();
            }
        }
        let failures = self.trays.iter().flat_map(|tray| {
            let late = tray
                .watched
                .iter()
                .filter_map(|watched| watched.status.failure());
            tray.parked.iter().chain(late)
        });
        for error in failures.filter(|error| !error.is_delivered()) {
            warn(format_args!(
                "a thread has ended before any call could return this failure: {error}"
            ));
        }
    }
}

fn take_unless_held(take: impl FnOnce(&mut Inbox) -> Option<Error>) -> Option<Error> {
    with_inbox(|inbox| (Arc::strong_count(&inbox.holds) == 1).then(|| take(inbox)))??
}

/// An earlier failure on any device, for a step to fail with before it changes anything.
pub(crate) fn take_earlier_failure() -> Option<Error> {
    take_unless_held(|inbox| inbox.take(None))
}

/// Counts a step of this thread as ended.
pub(crate) fn count_step() {
    with_inbox(|inbox| inbox.steps += 1);
}

/// Has a later call return the failure, if the work that began at `site` turns out to have one.
pub(crate) fn watch(status: Arc<Status>, site: Site) {
    with_inbox(|inbox| {
        let step = inbox.steps;
        let tray = inbox.tray(status.place);
        tray.forget_harmless();
        tray.watched.push_back(Watched { status, site, step });
    });
}

fn deliver(failure: Option<Error>) -> Result<()> {
    failure.map_or(Ok(()), |error| Err(error.delivered()))
}

impl Device {
    /// Keeps a failure for this thread's next fallible call.
    pub(crate) fn park(&self, error: Error) {
        with_inbox(|inbox| {
            let parked = &mut inbox.tray(self.place()).parked;
            parked.retain(|error| !error.is_delivered());
            if parked.len() < MAX_PARKED {
                parked.push_back(error);
            }
        });
    }

    /// Returns a parked failure. For calls that move data, which have nothing to do with a late one.
    pub(crate) fn take_parked(&self) -> Result<()> {
        deliver(take_unless_held(|inbox| {
            inbox.tray(self.place()).take_parked()
        }))
    }

    /// Returns a parked failure or a late one. For calls that read results.
    pub(crate) fn take_earlier_failure(&self) -> Result<()> {
        deliver(take_unless_held(|inbox| inbox.take(Some(self.place()))))
    }

    /// Waits for all queued work, and returns the oldest failure of this thread's work here that no
    /// call has returned yet. Inside a step that has changes, that failure waits for a later call.
    pub fn synchronize(&self) -> Result<()> {
        self.drain().map_err(Error::delivered)?;
        self.take_earlier_failure()
    }
}
