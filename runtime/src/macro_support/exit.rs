//! Ending a step on every exit, and deciding where its failure goes.

use std::cell::Cell;
use std::ops::{ControlFlow, Deref};
use std::panic::Location;
use std::sync::Arc;
use std::task::Poll;
use std::{mem, thread};

use parking_lot::Mutex;

use super::slot::{Slot, unreached};
use crate::error::Site;
use crate::step::Ending;
use crate::{Error, Step};

/// A step's failure, and the line where the step began.
pub struct Failed(Error, Site);

impl Failed {
    #[track_caller]
    pub fn raise(self) -> ! {
        let Failed(error, site) = self;
        panic!(
            "the step at {site} failed: {error}\nto get this as an `Err`, call `step.flush()` at \
             the end of the step, or return an error type that is `From<stepscope::Error>` from \
             outside any closure"
        )
    }
}

/// The steps of one call that a jump has left, but that nothing has finished yet.
///
/// Shared, not borrowed: a second lifetime would give each escape a second error.
#[derive(Clone, Default)]
struct Left(Arc<Mutex<Vec<(Ending, Site)>>>);

impl Left {
    fn take(&self) -> Vec<(Ending, Site)> {
        mem::take(&mut self.0.lock())
    }

    /// Gives the first failure. Later ones wait on their devices.
    fn finish(&self) -> Result<(), Failed> {
        let mut outcome = Ok(());
        for (step, site) in self.take() {
            match outcome {
                Ok(()) => outcome = step.end().map_err(|error| Failed(error, site)),
                Err(_) => step.end_after_failure(),
            }
        }
        outcome
    }
}

/// Begins the steps of one call, and finishes those that are left when the call ends.
pub struct Exits {
    left: Left,
    /// Whether a call that ends with such a step is failing already, by `?` or by a macro.
    can_fail: bool,
}

impl Exits {
    pub fn new(can_fail: bool) -> Exits {
        let left = Left::default();
        Exits { left, can_fail }
    }

    #[track_caller]
    pub fn begin(&self, training: bool) -> Owner {
        Owner {
            step: Some(Step::begin(training)),
            site: Location::caller(),
            left: self.left.clone(),
            is_finished: Cell::new(false),
            began_unwinding: thread::panicking(),
        }
    }

    pub fn finish(&self) -> Result<(), Failed> {
        self.left.finish()
    }
}

impl Drop for Exits {
    fn drop(&mut self) {
        if self.can_fail || thread::panicking() {
            let left = self.left.take();
            left.iter().for_each(|(step, _)| step.end_after_failure());
        } else if let Err(failed) = self.finish() {
            failed.raise();
        }
    }
}

/// The local that owns a step. Every `Var` borrows it, so none outlives it.
pub struct Owner {
    step: Option<Step>,
    site: Site,
    left: Left,
    is_finished: Cell<bool>,
    /// A step may run in a destructor during a panic that is not its own.
    began_unwinding: bool,
}

impl Deref for Owner {
    type Target = Step;

    fn deref(&self) -> &Step {
        self.step.as_ref().expect("only `drop` takes the step")
    }
}

/// Coerces a borrow of the owner to the handle.
#[inline(always)]
pub fn handle(step: &Step) -> &Step {
    step
}

impl Owner {
    pub fn finish(&self) -> Result<(), Failed> {
        self.left.finish()?;
        self.is_finished.set(true);
        let finished = self.core.end();
        finished.map_err(|error| Failed(error, self.site))
    }

    /// Ends the step as `value` is returned from inside it.
    #[track_caller]
    pub fn leave<R>(&self, policy: Policy<R>, value: R) -> R {
        if (policy.has_failed)(&value) {
            self.is_finished.set(true);
            self.core.end_after_failure();
            return value;
        }
        match self.finish() {
            Ok(()) => value,
            Err(failed) => policy.fail(failed),
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let is_discarded = thread::panicking() && !self.began_unwinding;
        if let Some(step) = self.step.take()
            && !self.is_finished.get()
            && !is_discarded
        {
            self.left.0.lock().push((step.core, self.site));
        }
    }
}

/// What the returned type `R` can say about failure.
pub struct Policy<R> {
    can_fail: bool,
    has_failed: fn(&R) -> bool,
    convert: Option<fn(Error) -> R>,
}

impl<R> Clone for Policy<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Policy<R> {}

impl<R> Policy<R> {
    pub fn of_value() -> Self {
        Policy {
            can_fail: false,
            has_failed: |_| false,
            convert: None,
        }
    }

    pub fn of_attempt() -> Self
    where
        R: Attempt,
    {
        Policy {
            can_fail: true,
            has_failed: R::has_failed,
            convert: None,
        }
    }

    pub fn can_fail(self) -> bool {
        self.can_fail
    }

    /// An `R`, for code that never runs.
    pub fn value(self) -> R {
        unreached()
    }

    #[track_caller]
    pub fn fail(self, failed: Failed) -> R {
        match self.convert {
            Some(convert) => convert(failed.0),
            None => failed.raise(),
        }
    }
}

/// The types that `?` can return. Only an `Err` is a failure that wins over the step's.
pub trait Attempt {
    fn has_failed(&self) -> bool {
        false
    }
}

impl<T, E> Attempt for Result<T, E> {
    fn has_failed(&self) -> bool {
        self.is_err()
    }
}

impl<T> Attempt for Option<T> {}
impl<T> Attempt for Poll<T> {}
impl<B, C> Attempt for ControlFlow<B, C> {}

/// A function's declared return type.
pub struct Returned<R>(Slot<R>);

impl<R> Slot<R> {
    pub fn returned(self) -> Returned<R> {
        Returned(self)
    }
}

pub trait Converting<R> {
    fn chosen_policy(&self) -> Policy<R>;
}

impl<T, E: From<Error>> Converting<Result<T, E>> for &Returned<Result<T, E>> {
    fn chosen_policy(&self) -> Policy<Result<T, E>> {
        Policy {
            convert: Some(|error| Err(error.into())),
            ..Policy::of_attempt()
        }
    }
}

pub trait Foreign<R> {
    fn chosen_policy(&self) -> Policy<R>;
}

impl<T, E> Foreign<Result<T, E>> for &&Returned<Result<T, E>> {
    fn chosen_policy(&self) -> Policy<Result<T, E>> {
        Policy::of_attempt()
    }
}

pub trait Infallible<R> {
    fn chosen_policy(&self) -> Policy<R> {
        Policy::of_value()
    }
}

impl<R> Infallible<R> for Returned<R> {}
