mod case;
mod gpu;

use rustc_hash::FxHashSet;

use self::case::{Case, Layout};
use super::{plan_ours, workspace};
use crate::{
    backend::{
        Call,
        cuda::{
            commands::Commands,
            context::Card,
            entry::{self, Entry},
            nvrtc::Compiler,
            tests::card,
        },
    },
    dtype::DType,
    error::{ErrorKind, Result},
};

/// The kernels that a call launches, having checked that the card and the workspace hold them.
fn entries(card: Card, call: &Call) -> Result<Vec<Entry>> {
    let mut plan = Commands::new(card);
    assert!(plan.call(0, |plan| plan_ours(plan, call))? <= workspace(&card, call));
    assert!(
        plan.launches()
            .all(|(_, shared)| shared <= card.shared_memory)
    );
    Ok(plan.launches().map(|(entry, _)| entry.clone()).collect())
}

fn kernels(arch: u32, case: Case) -> Vec<Entry> {
    let calls = case.calls();
    calls
        .iter()
        .flat_map(|call| entries(card(arch), call).unwrap())
        .collect()
}

#[test]
fn lengths_and_masks_do_not_choose_the_kernels() {
    for dtype in [DType::Bf16, DType::F32] {
        let other = Case {
            causal: Some(3),
            padded: true,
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
    assert!(is_flash(80, case));
    assert!(is_flash(
        80,
        Case {
            layout: Layout::Gapped(8),
            ..case
        }
    ));
    assert!(!is_flash(75, case));
    assert!(!is_flash(
        80,
        Case {
            layout: Layout::Gapped(4),
            ..case
        }
    ));
    assert!(!is_flash(
        80,
        Case {
            head_size: 48,
            ..case
        }
    ));
    assert!(!is_flash(
        80,
        Case {
            dtype: DType::F32,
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
fn a_length_that_would_overflow_is_refused() {
    let [forward, _] = Case::new(DType::Bf16, 1, 1 << 30, 64).calls();
    assert_eq!(
        entries(card(90), &forward).unwrap_err().kind(),
        ErrorKind::Usage
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_variant() {
    for (arch, dtypes) in [
        (75, &[DType::Bf16][..]),
        (80, &[DType::Bf16]),
        (90, &[DType::Bf16, DType::F32, DType::F64]),
    ] {
        let mut variants = FxHashSet::default();
        for &dtype in dtypes {
            for head_size in [8, 32, 40, 64, 72, 128, 300] {
                for dropout in [0.0, 0.1] {
                    let case = Case {
                        dropout,
                        ..Case::new(dtype, 9, 9, head_size)
                    };
                    variants.extend(kernels(arch, case));
                    variants.extend(entries(card(arch), &case.keep_call()).unwrap());
                }
            }
        }
        assert!(variants.iter().all(Entry::awaits_previous_kernel));
        let compiler = Compiler::find(13, arch).unwrap();
        let modules = entry::compile(&compiler, &Vec::from_iter(&variants)).unwrap();
        let compiled: usize = modules.iter().map(|module| module.kernels.len()).sum();
        assert_eq!(compiled, variants.len());
    }
}
