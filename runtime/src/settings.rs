//! Switches that are read once from the environment.

use std::sync::LazyLock;

fn is_on(variable: &str) -> bool {
    let value = std::env::var(variable)
        .unwrap_or_default()
        .to_ascii_lowercase();
    !matches!(value.trim(), "" | "0" | "false" | "off" | "no")
}

/// Run op by op, with no fusion, reuse or replay.
pub(crate) static EAGER: LazyLock<bool> = LazyLock::new(|| is_on("STEPSCOPE_EAGER"));

/// Fill free arena memory with NaN before each program, so that reading it shows.
pub(crate) static POISON: LazyLock<bool> = LazyLock::new(|| is_on("STEPSCOPE_POISON"));

/// Check each program after every pass of the compiler.
pub(crate) static VERIFY: LazyLock<bool> =
    LazyLock::new(|| cfg!(test) || is_on("STEPSCOPE_VERIFY"));

/// Time every kernel.
pub(crate) static PROFILE: LazyLock<bool> = LazyLock::new(|| is_on("STEPSCOPE_PROFILE"));

/// Start each device with `set_detect_nan(true)`.
pub(crate) static DETECT_NAN: LazyLock<bool> = LazyLock::new(|| is_on("STEPSCOPE_DETECT_NAN"));

/// Results must repeat bit for bit, at some cost in speed.
pub(crate) static DETERMINISTIC: LazyLock<bool> =
    LazyLock::new(|| is_on("STEPSCOPE_DETERMINISTIC"));

/// Do without cuDNN, even if it is installed.
pub(crate) static WITHOUT_CUDNN: LazyLock<bool> = LazyLock::new(|| is_on("STEPSCOPE_NO_CUDNN"));
