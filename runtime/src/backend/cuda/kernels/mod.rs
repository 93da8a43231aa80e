//! Our own kernels, other than attention.

use super::{context::Card, plan::Plan};
use crate::backend::Call;

pub(super) fn workspace(_card: &Card, _call: &Call) -> usize {
    0
}

pub(super) fn plan(_plan: &mut Plan, call: &Call) {
    unimplemented!("{} on CUDA", call.kernel.name())
}
