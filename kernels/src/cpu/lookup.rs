//! Scattering by index. The entry points ask what `Cpu::run` does.

use bytemuck::Pod;

use super::{
    float::Stored,
    simd::vectorized,
    span::Span,
    team::{Team, share},
};
use crate::{
    dtype::{DType, bf16},
    kernel::{Axis, Call, Combine, Lookup, Role},
};

/// The position that an index names, if it is below `len`.
#[inline(always)]
pub(super) fn position(index: i64, len: usize) -> Option<usize> {
    ((index as u64) < len as u64).then_some(index as usize)
}

pub(super) unsafe fn scatter_add(team: &mut Team, at: &Lookup, call: &Call) {
    // SAFETY: passed on from the caller, with the types that the arguments declare.
    unsafe {
        match call[Role::Part].dtype {
            DType::Bf16 => scatter(team, at, call, |sum: f32, part: bf16| sum + part.widen()),
            DType::F32 => scatter(team, at, call, |sum: f32, part: f32| sum + part),
            DType::F64 => scatter(team, at, call, |sum: f64, part: f64| sum + part),
            DType::I64 => scatter(team, at, call, i64::wrapping_add),
            other => unreachable!("scatter_add of {other}"),
        }
    }
}

pub(super) unsafe fn scatter_reduce(team: &mut Team, how: Combine, at: &Lookup, call: &Call) {
    // SAFETY: passed on from the caller, with the types that the arguments declare.
    unsafe {
        match call[Role::Part].dtype {
            DType::F32 => combine(team, how, at, call, |a: f32, b| a * b),
            DType::F64 => combine(team, how, at, call, |a: f64, b| a * b),
            DType::I64 => combine(team, how, at, call, i64::wrapping_mul),
            other => unreachable!("scatter_reduce of {other}"),
        }
    }
}

unsafe fn combine<T: Pod + Send + Sync + PartialOrd>(
    team: &mut Team,
    how: Combine,
    at: &Lookup,
    call: &Call,
    multiply: impl Fn(T, T) -> T + Sync + Copy,
) {
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    let larger = move |old, new| if new > old || is_nan(new) { new } else { old };
    let smaller = move |old, new| if new < old || is_nan(new) { new } else { old };
    // SAFETY: passed on from the caller.
    unsafe {
        match how {
            Combine::Max => scatter(team, at, call, larger),
            Combine::Min => scatter(team, at, call, smaller),
            Combine::Product => scatter(team, at, call, multiply),
        }
    }
}

/// Tasks own bands of destination rows, so each element takes its parts in the order given.
unsafe fn scatter<T: Pod + Send, P: Pod + Sync>(
    team: &mut Team,
    at: &Lookup,
    call: &Call,
    add: impl Fn(T, P) -> T + Sync + Copy,
) {
    let (Axis { outer, len, inner }, picks) = (at.axis, at.picks);
    if outer * len * inner == 0 {
        return;
    }
    // SAFETY: the inputs have these sizes, and nothing writes them.
    let (indices, part) = unsafe {
        let indices = Span::<i64>::of(&call[Role::Indices], at.index_count()).all();
        (
            indices,
            Span::<P>::of(&call[Role::Part], outer * picks * inner).all(),
        )
    };
    let base = Span::<T>::of(&call.outputs[0], outer * len * inner);
    // Every band reads all the indices, which pays only if each stands for a long row.
    let bands = match at.per_element || inner < 32 {
        true => 1,
        false => team.threads().div_ceil(outer).min(len),
    };
    team.split(outer * bands, picks * inner / bands, &|tasks, _| {
        vectorized!(for task in tasks {
            let (slab, band) = (task / bands, share(len, bands, task % bands));
            // SAFETY: each task has its own band.
            let base = unsafe { base.write((slab * len + band.start) * inner, band.len() * inner) };
            for pick in 0..picks {
                let start = (slab * picks + pick) * inner;
                let part = &part[start..][..inner];
                if at.per_element {
                    for (i, (&part, &index)) in part.iter().zip(&indices[start..]).enumerate() {
                        if let Some(row) = position(index, len) {
                            base[row * inner + i] = add(base[row * inner + i], part);
                        }
                    }
                } else if let Some(row) =
                    position(indices[pick], len).filter(|row| band.contains(row))
                {
                    for (sum, &part) in base[(row - band.start) * inner..].iter_mut().zip(part) {
                        *sum = add(*sum, part);
                    }
                }
            }
        })
    });
}
