//! Abandoning an op whose arguments are wrong.

/// A programming mistake on its way up to the runtime's `blame`.
pub struct Mistake(pub String);

/// Abandons the op being recorded, for a reason that `blame` reports at the user's line.
#[macro_export]
macro_rules! mistake {
    ($($reason:tt)*) => { $crate::mistake::raise(format!($($reason)*)) };
}

#[cold]
pub fn raise(reason: String) -> ! {
    if cfg!(panic = "unwind") {
        std::panic::resume_unwind(Box::new(Mistake(reason)))
    }
    panic!("{reason}")
}
