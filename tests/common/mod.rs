//! What the integration tests share.

// Each test binary uses a part of this.
#![allow(dead_code, unused_macros)]

pub mod example;

use std::sync::{Mutex, MutexGuard, PoisonError};

use stepscope::prelude::*;

/// Makes two tests of each `fn name(&Device) -> Result<()>`: one on the CPU, and one on the GPU that
/// is ignored unless asked for.
macro_rules! on_both_devices {
    ($($body:ident),* $(,)?) => { $(
        mod $body {
            #[test]
            fn cpu() -> stepscope::Result<()> {
                let _alone = $crate::common::alone();
                super::$body(&stepscope::Device::cpu())
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> stepscope::Result<()> {
                let _alone = $crate::common::alone();
                super::$body(&stepscope::Device::cuda(0)?)
            }
        }
    )* };
}

/// Held by a test that uses what the process shares: the seed, the precision, memory figures and limits.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Device::cpu().seed(0);
    Device::cpu().set_memory_limit(None);
    Device::cpu().set_precision(Precision::F32);
    turn
}

/// Whether each pair is equal, or within `tolerance` relative to the larger of 1 and the expected
/// value. A NaN on either side is never close.
pub fn are_close(actual: &[f64], expected: &[f64], tolerance: f64) -> bool {
    let close = |(a, e): (&f64, &f64)| {
        a == e || e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0)
    };
    actual.len() == expected.len() && actual.iter().zip(expected).all(close)
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    assert!(
        are_close(actual, expected, tolerance),
        "not within {tolerance}:\n  actual {actual:?}\nexpected {expected:?}"
    );
}

#[track_caller]
pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_vec().unwrap()
}

/// All of a module's parameters and buffers, in the order of their names.
#[track_caller]
pub fn weights(module: &impl Module) -> Vec<f64> {
    module
        .state()
        .iter()
        .flat_map(|(_, tensor)| values(tensor))
        .collect()
}

/// The message of the panic that `body` must raise.
#[track_caller]
pub fn panic_message<T>(body: impl FnOnce() -> T) -> String {
    let Err(payload) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) else {
        panic!("it did not panic")
    };
    payload
        .downcast_ref::<String>()
        .cloned()
        .or_else(|| payload.downcast_ref::<&str>().map(|text| text.to_string()))
        .unwrap()
}
