//! Failures that data or hardware can cause, and the panics for mistakes that only code can.

use std::{fmt, panic::Location, sync::Arc};

/// The line of the user's program that asked for something.
pub(crate) type Site = &'static Location<'static>;

/// The result of anything that data or hardware can make fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that recovers from some failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The work does not fit the device, or its memory limit.
    OutOfMemory,
    /// An index or class label is out of range.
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
}

/// A failure with its cause and place. It owns no tensors, so keeping it keeps no device memory.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into().into();
        Error { kind, message }
    }

    /// The same failure with a sentence added.
    pub(crate) fn noting(&self, note: impl fmt::Display) -> Self {
        Error::new(self.kind, format!("{}\n{note}", self.message))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print this form, so it stays readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Error::new(ErrorKind::Io, error.to_string())
    }
}

/// A programming mistake on its way up to [`blame`].
struct Mistake(String);

/// Abandons the op being recorded, for a reason that [`blame`] reports at the user's line.
macro_rules! mistake {
    ($($reason:tt)*) => { $crate::error::raise(format!($($reason)*)) };
}
pub(crate) use mistake;

#[cold]
pub(crate) fn raise(reason: String) -> ! {
    if cfg!(panic = "unwind") {
        std::panic::resume_unwind(Box::new(Mistake(reason)))
    }
    panic!("{reason}")
}

/// Runs `record`, and turns a [`mistake`] in it into a panic at the user's line.
///
/// `#[track_caller]` does not reach through closures, and the panic hook is user code that must
/// not run under our locks: unwinding to here first solves both.
#[track_caller]
pub(crate) fn blame<T>(op: &str, record: impl FnOnce() -> T) -> T {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(record)) {
        Ok(value) => value,
        Err(payload) => match payload.downcast::<Mistake>() {
            Ok(mistake) => panic!("{op} at {}: {}", Location::caller(), mistake.0),
            Err(other) => std::panic::resume_unwind(other),
        },
    }
}
