//! Moving a module's state toward another's.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Member, State, visitor::require_own_names};
use crate::{
    device::Device,
    dtype::DType,
    engine::{Context, Core, Input, Store, StoreRole},
    ops,
    tensor::{Tensor, random_keys},
};

/// Whether both are quantized, to the same bytes.
fn are_one_quantized(own: &Store, other: &Store) -> bool {
    let quantization = own.form().quantization;
    if quantization.is_none() || quantization != other.form().quantization {
        return false;
    }
    let both = Tensor::snapshots_of(&[own, other], true);
    let is_shared = both[0].storage().is_ok_and(|own| {
        both[1]
            .storage()
            .is_ok_and(|other| Arc::ptr_eq(&own, &other))
    });
    is_shared
        || both[0]
            .with_bytes(|own| both[1].with_bytes(|other| Ok(own == other)))
            .unwrap_or(true)
}

#[track_caller]
pub(super) fn lerp(mut members: Vec<Member>, others: Vec<Member>, target: State, weight: f64) {
    let context = Context::here();
    let shapes = members
        .iter()
        .map(|member| (member.name.as_str(), &*member.store.shape));
    if let Err(error) = require_own_names(&members).and_then(|()| target.require(shapes)) {
        panic!("lerp_from at {}: {error}", context.site);
    }
    let others = FxHashMap::from_iter(others.iter().map(|other| (&other.name, &other.store)));
    members.retain(|member| !are_one_quantized(&member.store, others[&member.name]));
    let is_coarse = members
        .iter()
        .any(|member| member.store.dtype() == DType::Bf16);
    let [mut key] = if is_coarse { random_keys() } else { [0] };
    let core = Core::new(false, context.site);
    let recorded = members.iter().try_for_each(|member| {
        let inputs: [Input; 1] = [target[&member.name].input()];
        core.assign(
            context,
            &member.store,
            StoreRole::Buffer,
            &inputs,
            &mut |own, other| {
                if own.dtype() == DType::Bf16 {
                    let wide = own.widened();
                    key = key.wrapping_add(1);
                    ops::lerp(wide, other[0].cast(DType::F32), wide.number(weight))
                        .rounded_at_random(own.recorder.random_key(key))
                } else if own.dtype().is_float() {
                    ops::lerp(own, other[0], own.number(weight))
                } else {
                    other[0]
                }
            },
        )
    });
    let failure = recorded
        .err()
        .inspect(|_| core.discard())
        .or_else(|| core.finish());
    if let Some((error, member)) = failure.zip(members.first()) {
        let note = format_args!("`lerp_from` at {} has changed nothing.", context.site);
        Device::at(member.store.place()).park(error.noting(note));
    }
}
