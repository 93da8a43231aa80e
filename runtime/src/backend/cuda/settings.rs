//! Switches in the environment, read once.

use std::{env, sync::LazyLock};

/// Whether results must repeat bit for bit, at some cost in speed.
pub(super) fn deterministic() -> bool {
    static ON: LazyLock<bool> = LazyLock::new(|| {
        env::var_os("STEPSCOPE_DETERMINISTIC").is_some_and(|on| !on.is_empty() && on != "0")
    });
    *ON
}
