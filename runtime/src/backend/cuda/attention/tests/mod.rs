mod case;
mod gpu;

use rustc_hash::FxHashSet;

use self::case::{Case, Layout};
use super::{plan_ours, workspace};
use crate::{
    backend::{
        Call,
        cuda::{
            card::Card,
            commands::Commands,
            entry::Entry,
            tests::{architectures, assert_compile, card},
        },
    },
    dtype::DType,
};

/// The kernels that a call launches, having checked that the card and the workspace hold them.
fn entries(card: Card, call: &Call) -> Vec<Entry> {
    let mut plan = Commands::new(card);
    plan_ours(&mut plan, call);
    assert!(plan.scratch_used() <= workspace(&card, call));
    assert!(
        plan.launches()
            .all(|(_, shared)| shared <= card.shared_memory)
    );
    plan.launches().map(|(entry, _)| entry.clone()).collect()
}

fn kernels(arch: u32, case: Case) -> Vec<Entry> {
    let calls = case.calls();
    calls
        .iter()
        .flat_map(|call| entries(card(arch), call))
        .collect()
}

#[test]
fn lengths_and_masks_do_not_choose_the_kernels() {
    for dtype in [DType::Bf16, DType::F32] {
        let other = Case {
            causal: Some(3),
            window: Some(100),
            padded: true,
            documents: true,
            kv_heads: 1,
            ..Case::new(dtype, 5000, 5003, 64)
        };
        assert_eq!(kernels(90, Case::new(dtype, 1, 1, 64)), kernels(90, other));
    }
}

#[test]
fn tensor_cores_take_only_what_they_can() {
    let is_flash = |arch, case| kernels(arch, case)[0].own_text().starts_with("flash");
    let case = Case::new(DType::Bf16, 9, 9, 64);
    for head_size in [1, 48, 80, 96, 100, 256] {
        assert!(
            is_flash(80, Case { head_size, ..case }) && is_flash(90, Case { head_size, ..case })
        );
    }
    let single = Case {
        dtype: DType::F32,
        ..case
    };
    assert!(is_flash(
        80,
        Case {
            layout: Layout::Gapped(3),
            ..case
        }
    ));
    assert!(is_flash(
        80,
        Case {
            tf32: true,
            ..single
        }
    ));
    assert!(!is_flash(75, case) && !is_flash(80, single));
    assert!(!is_flash(
        80,
        Case {
            head_size: 264,
            ..case
        }
    ));
}

#[test]
fn the_workspace_is_linear_in_length() {
    let bytes = |length| {
        workspace(
            &card(90),
            &Case::new(DType::Bf16, length, length, 64).calls()[1],
        )
    };
    assert!(bytes(1 << 16) <= 16 * bytes(1 << 12));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_variant() {
    use DType::*;
    let heads = [32, 64, 80, 100, 192, 256].map(|size| (Bf16, size));
    let kinds = [&heads[..], &[(F32, 64), (F32, 300), (F64, 8)]].concat();
    for arch in architectures() {
        let mut variants = FxHashSet::default();
        for &(dtype, head_size) in &kinds {
            let plain = Case {
                tf32: dtype == F32,
                padded: true,
                ..Case::new(dtype, 9, 9, head_size)
            };
            let full = Case {
                dropout: 0.1,
                biased: true,
                ..plain
            };
            variants.extend(
                [plain, full]
                    .into_iter()
                    .flat_map(|case| kernels(arch, case)),
            );
            for call in plain.spans_call().into_iter().chain([full.keep_call()]) {
                variants.extend(entries(card(arch), &call));
            }
        }
        assert!(variants.iter().all(Entry::awaits_previous_kernel));
        assert_compile(arch, &variants);
    }
}
