//! Failures that data or hardware can cause, and the panics for mistakes that only code can.

use std::{
    cell::Cell,
    fmt,
    panic::Location,
    sync::{Arc, Weak},
    thread::{self, ThreadId},
};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
pub(crate) use stepscope_kernels::mistake;
use stepscope_kernels::mistake::Mistake;

/// The line of the user's program that asked for something.
pub(crate) type Site = &'static Location<'static>;

/// The sites that have a tag, in its order, and each one's tag by its address.
static TAGGED: Mutex<(Vec<Site>, FxHashMap<usize, u32>)> =
    Mutex::new((Vec::new(), FxHashMap::with_hasher(FxBuildHasher)));

/// The number by which a device names a site.
pub(crate) fn tag_of(site: Site) -> u32 {
    let (sites, tags) = &mut *TAGGED.lock();
    *tags
        .entry(std::ptr::from_ref(site).addr())
        .or_insert_with(|| {
            sites.push(site);
            sites.len() as u32 - 1
        })
}

pub(crate) fn site_of(tag: u32) -> Site {
    TAGGED.lock().0[tag as usize]
}

/// The result of anything that data or hardware can make fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that recovers from some failures.
///
/// ```
/// use stepscope::prelude::*;
///
/// let label = Tensor::from_vec(vec![7_i64], [1]);
/// let loss = Tensor::zeros([1, 3]).cross_entropy(label).item();
/// assert_eq!(loss.unwrap_err().kind(), ErrorKind::BadIndex);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The work does not fit the device, or its memory limit.
    OutOfMemory,
    /// An index, class label or probability is out of range, or an integer is divided by zero.
    BadIndex,
    /// The device, its driver or one of its libraries is missing or too old.
    Unavailable,
    /// The driver or one of its libraries reported a failure.
    Device,
    /// The call makes no sense here, such as an optimizer update in an eval step.
    Usage,
    /// A file or a stored state is malformed, or does not match what it is loaded into.
    BadData,
    /// Reading or writing a file failed.
    Io,
    /// Another rank of the job cannot be reached, or has died, left or stalled.
    Peer,
    /// A gradient was not finite, or an op gave a NaN while
    /// [`Device::set_detect_nan`](crate::Device::set_detect_nan) was on.
    Nan,
    /// Another thread changed state that this step had read and was to change. It may be run again.
    Conflict,
}

/// A failure with its cause and place. It owns no tensors, so keeping it keeps no device memory.
///
/// ```
/// use stepscope::prelude::*;
///
/// let error = nn::Linear::new(2, 2).load_state(State::new()).unwrap_err();
/// assert!(error.to_string().contains("is missing"));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Failure>);

struct Failure {
    kind: ErrorKind,
    message: String,
    /// The threads that a call has returned it to.
    told: Mutex<Vec<ThreadId>>,
    /// The failure that it restates. Whoever has heard this has heard that.
    restates: Option<Error>,
}

// The list of threads is valid after any panic, and users may hold errors across `catch_unwind`.
impl std::panic::RefUnwindSafe for Failure {}

impl Error {
    /// A failure of your own, for code that returns this library's [`Result`].
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Error::restating(None, kind, message.into())
    }

    fn restating(restates: Option<Error>, kind: ErrorKind, message: String) -> Self {
        Error(Arc::new(Failure {
            kind,
            message,
            told: Mutex::default(),
            restates,
        }))
    }

    /// Notes that the user's code is about to receive this. One failure reaches many tensors and
    /// its step, and the step's end need not report what a read already has.
    pub(crate) fn delivered(self) -> Self {
        let chain = std::iter::successors(Some(&self), |error| error.0.restates.as_ref());
        for error in chain.filter(|error| !error.is_delivered()) {
            error.0.told.lock().push(thread::current().id());
        }
        self
    }

    pub(crate) fn is(&self, other: &Error) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn is_delivered(&self) -> bool {
        self.0.told.lock().contains(&thread::current().id())
    }

    /// The same failure with a sentence added, once however many steps it passes through.
    pub(crate) fn noting(&self, note: impl fmt::Display) -> Self {
        let note = note.to_string();
        let message = match self.0.message.contains(&note) {
            true => self.0.message.clone(),
            false => format!("{}\n{note}", self.0.message),
        };
        let unheard = (!self.is_delivered()).then(|| self.clone());
        Error::restating(unheard, self.0.kind, message)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `main` and `unwrap` print this form, so it stays readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let plain = |error: std::io::Error| Error::new(ErrorKind::Io, error.to_string());
        error.downcast().unwrap_or_else(plain)
    }
}

/// Tells the user what must not go unseen: through `log`, or on stderr if no logger takes warnings.
pub(crate) fn warn(message: impl fmt::Display) {
    match has_logger() {
        true => log::warn!("{message}"),
        false => eprintln!("stepscope: {message}"),
    }
}

pub(crate) fn has_logger() -> bool {
    log::max_level() >= log::LevelFilter::Warn
}

/// Something that tells where in a model a mistake is, when one line runs many layers.
pub(crate) trait Landmark {
    fn name(&self) -> Option<String>;
}

thread_local! {
    static LANDMARK: Cell<Option<Weak<dyn Landmark>>> = const { Cell::new(None) };
}

/// Notes the parameter that this thread's step has used last.
pub(crate) fn set_landmark(landmark: Option<Weak<dyn Landmark>>) {
    let _ = LANDMARK.try_with(|last| last.set(landmark));
}

fn nearest_parameter() -> Option<String> {
    let name = LANDMARK.try_with(Cell::take).ok()??.upgrade()?.name()?;
    Some(format!("\nThe nearest parameter is `{name}`."))
}

/// Runs `record`, and turns a [`mistake`] in it into a panic at the user's line.
///
/// `#[track_caller]` does not reach through closures, and the panic hook is user code that must
/// not run under our locks: unwinding to here first solves both.
#[track_caller]
pub(crate) fn blame<T>(op: &str, record: impl FnOnce() -> T) -> T {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(record)) {
        Ok(value) => value,
        Err(payload) => panic_again(op, payload),
    }
}

#[track_caller]
fn panic_again(op: &str, payload: Box<dyn std::any::Any + Send>) -> ! {
    match payload.downcast::<Mistake>() {
        Ok(mistake) => panic!(
            "{op} at {}: {}{}",
            Location::caller(),
            mistake.0,
            nearest_parameter().unwrap_or_default()
        ),
        Err(other) => std::panic::resume_unwind(other),
    }
}
