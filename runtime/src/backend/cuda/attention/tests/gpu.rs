//! The GPU against the CPU.

use super::case::{Case, Layout};
use crate::{
    backend::cuda::tests::{
        cudnn_runs, in_process_with,
        machine::{Machine, Mode},
        value::{Random, Value},
    },
    dtype::DType::{Bf16, F32, F64},
    kernel::Role,
};

/// Whether the error is small both overall and in each element. Infinities must match, and a NaN
/// never does. No element counts as having a square below `floor`.
fn agree(actual: &[f64], expected: &[f64], tolerance: f64, floor: f64) -> bool {
    let pairs = actual.iter().zip(expected).filter(|(a, e)| a != e);
    let errors: Vec<_> = pairs.map(|(a, e)| (a - e).abs()).collect();
    let finite = || expected.iter().copied().filter(|e| e.is_finite());
    let largest = finite().fold(floor.sqrt().max(1.0), |largest, e| e.abs().max(largest));
    let energy: f64 = finite().map(|e| e * e + floor).sum();
    errors
        .iter()
        .all(|&error| error <= 2.0 * tolerance * largest)
        && errors.iter().map(|error| error * error).sum::<f64>() <= tolerance * tolerance * energy
}

#[test]
fn the_comparison_rejects_what_it_should() {
    let expected = [1.0, f64::INFINITY];
    assert!(agree(&[1.001, f64::INFINITY], &expected, 0.01, 1e-3));
    for wrong in [[1.1, f64::INFINITY], [f64::NAN, f64::INFINITY], [1.0, 0.0]] {
        assert!(!agree(&wrong, &expected, 0.01, 1e-3));
    }
}

struct Pair {
    gpu: Machine,
    cpu: Machine,
    /// Kept to the end, so that one run shows them all.
    failures: Vec<String>,
}

impl Pair {
    fn with(test: impl FnOnce(&mut Pair)) {
        let mut pair = Pair {
            gpu: Machine::gpu(),
            cpu: Machine::cpu(),
            failures: Vec::new(),
        };
        test(&mut pair);
        assert!(pair.failures.is_empty(), "{}", pair.failures.join("\n"));
    }

    /// Checks the forward pass, then the backward pass from the GPU's results, and gives them all.
    fn check_modes(&mut self, case: Case, modes: [Mode; 2]) -> Vec<Value> {
        let calls = case.calls();
        let (forward, mut inputs) = (&calls[0], case.inputs(&calls[0]));
        if let (Some(call), Some(at)) = (case.spans_call(), forward.kernel.input(Role::Spans)) {
            let masks = &inputs[at - call.inputs.len()..at];
            let spans = self.cpu.run(&call, masks, Mode::Launch);
            if self.gpu.run(&call, masks, Mode::Launch) != spans {
                self.failures.push(format!("the spans differ for {case:?}"));
            }
            inputs[at] = spans[0].clone();
        }
        let mut actual = self.gpu.run(forward, &inputs, modes[0]);
        let mut expected = self.cpu.run(forward, &inputs, Mode::Launch);
        inputs.extend(actual.iter().cloned());
        inputs.push(case.fill(&forward.outputs[0], 0));
        for backward in &calls[1..] {
            actual.extend(self.gpu.run(backward, &inputs, modes[1]));
            expected.extend(self.cpu.run(backward, &inputs, Mode::Launch));
        }

        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let tolerance = match actual.dtype {
                Bf16 => 6e-3,
                F32 if case.tf32 => 2e-3,
                F32 => 3e-5,
                _ => 1e-12,
            };
            // With one key, a gradient is only what rounding leaves of two sums that cancel.
            let has_one_key = case.keys == 1
                || case.window == Some(1)
                || (case.queries, case.causal) == (1, Some(0));
            let floor = if has_one_key && index >= 2 {
                25.0
            } else {
                1e-3
            };
            if !agree(&actual.numbers(), &expected.numbers(), tolerance, floor) {
                self.failures
                    .push(format!("result {index} differs for {modes:?} {case:?}"));
            }
        }
        actual
    }

    fn check(&mut self, case: Case) -> Vec<Value> {
        self.check_modes(case, [Mode::Launch; 2])
    }

    /// Seeded masks for each kind, at lengths on both sides of the tiles' edges.
    fn sweep(&mut self, kinds: &[Case], count: usize) {
        // Capturing compiles them all at once, and runs nothing.
        let calls = Vec::from_iter(kinds.iter().flat_map(Case::calls));
        // SAFETY: the capture is never replayed.
        drop(unsafe { self.gpu.backend.capture(&calls) }.unwrap());
        let lengths = [
            (17, 17),
            (1, 70),
            (64, 64),
            (197, 197),
            (65, 31),
            (1, 1100),
            (37, 650),
            (300, 300),
            (1, 1),
        ];
        let mut random = Random(5);
        for kind in kinds {
            for (queries, keys) in lengths.into_iter().cycle().take(count) {
                let causal =
                    [None, Some(0), Some(keys - queries.min(keys)), Some(9)][random.below(4)];
                self.check(Case {
                    queries,
                    keys,
                    causal,
                    window: causal.and([None, None, Some(1), Some(70)][random.below(4)]),
                    padded: random.below(3) == 0,
                    documents: queries <= keys && random.below(3) == 0,
                    heads: [2, 6][random.below(2)],
                    layout: [kind.layout, Layout::HeadsFirst]
                        [random.below(2) * usize::from(kind.layout == Layout::Packed)],
                    ..*kind
                });
            }
        }
    }
}

/// The plain kind of kernel, and the one with every extra.
fn plain_and_full(case: Case) -> [Case; 2] {
    [
        case,
        Case {
            dropout: 0.3,
            soft_cap: 1.5,
            biased: true,
            ..case
        },
    ]
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_flash_matches_with_each_extra() {
    let case = Case::new(Bf16, 9, 9, 64);
    let kinds = [
        case,
        Case {
            dropout: 0.3,
            ..case
        },
        Case {
            soft_cap: 1.5,
            ..case
        },
        Case {
            biased: true,
            ..case
        },
    ];
    Pair::with(|pair| pair.sweep(&kinds, 45));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_flash_matches_at_each_head_size() {
    let sizes = [24, 80, 96, 100, 128, 160, 256];
    let kinds = sizes.map(|size| plain_and_full(Case::new(Bf16, 9, 9, size)));
    Pair::with(|pair| pair.sweep(kinds.as_flattened(), 9));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_flash_matches_in_tf32() {
    let kind = |size| Case {
        tf32: true,
        ..Case::new(F32, 9, 9, size)
    };
    let kinds = [&plain_and_full(kind(64))[..], &[30, 80, 256].map(kind)].concat();
    Pair::with(|pair| pair.sweep(&kinds, 9));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_portable_matches() {
    let kind = |(dtype, size)| Case {
        layout: Layout::Gapped(3),
        ..Case::new(dtype, 9, 9, size)
    };
    let kinds = [(F32, 40), (F64, 7)].map(kind).map(plain_and_full);
    Pair::with(|pair| pair.sweep(kinds.as_flattened(), 27));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_takes_any_head_size_and_alignment() {
    Pair::with(|pair| {
        for (dtype, head_size) in [(Bf16, 1), (Bf16, 64), (F32, 100), (F32, 300), (F64, 257)] {
            pair.check(Case {
                causal: Some(9),
                padded: true,
                dropout: 0.2,
                kv_heads: 1,
                layout: Layout::Gapped(1),
                ..Case::new(dtype, 70, 83, head_size)
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_view_may_have_its_own_layout() {
    Pair::with(|pair| {
        for (dtype, head_size) in [(Bf16, 64), (F32, 7)] {
            pair.check(Case {
                causal: Some(13),
                heads: 6,
                layout: Layout::Mixed,
                ..Case::new(dtype, 70, 83, head_size)
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_handles_extremes() {
    Pair::with(|pair| {
        for dtype in [Bf16, F64] {
            let case = Case::new(dtype, 33, 70, 32);
            for extreme in [
                Case { batch: 0, ..case },
                Case { queries: 0, ..case },
                Case {
                    keys: 0,
                    padded: true,
                    ..case
                },
                Case {
                    head_size: 0,
                    ..case
                },
                Case {
                    scale: 0.0,
                    causal: Some(0),
                    ..case
                },
                Case {
                    scale: -0.2,
                    padded: true,
                    ..case
                },
                Case {
                    scale: 8.0,
                    causal: Some(2),
                    padded: true,
                    ..case
                },
                Case {
                    causal: Some(1 << 40),
                    ..case
                },
                Case {
                    dropout: 0.999_999,
                    ..case
                },
                Case {
                    dropout: 1e-9,
                    ..case
                },
                Case {
                    batch: 70_000,
                    heads: 1,
                    kv_heads: 1,
                    queries: 1,
                    keys: 2,
                    ..case
                },
            ] {
                pair.check(extreme);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_keeps_the_same_weights() {
    Pair::with(|pair| {
        for (queries, keys, dropout) in
            [(1, 1, 0.5), (37, 150, 0.1), (20, 0, 0.5), (9, 9, 0.999_999)]
        {
            let case = Case {
                dropout,
                ..Case::new(Bf16, queries, keys, 32)
            };
            let call = case.keep_call();
            let key = [case.fill(&call.inputs[0], 7)];
            let actual = pair.gpu.run(&call, &key, Mode::Launch);
            assert!(
                actual == pair.cpu.run(&call, &key, Mode::Launch),
                "{case:?}"
            );
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_the_same_bits_launched_or_replayed() {
    Pair::with(|pair| {
        let case = Case {
            causal: Some(0),
            dropout: 0.1,
            kv_heads: 1,
            ..Case::new(Bf16, 1031, 1031, 64)
        };
        assert!(pair.check(case) == pair.check_modes(case, [Mode::Replay; 2]));
    });
}

fn long_case() -> Case {
    Case {
        causal: Some(0),
        ..Case::new(Bf16, 512, 512, 128)
    }
}

#[test]
#[ignore = "needs a GPU and cuDNN"]
fn gpu_cudnn_takes_captured_calls_and_mixes_with_ours() {
    use Mode::{Launch, Replay};
    Pair::with(|pair| {
        for case in [
            long_case(),
            Case {
                layout: Layout::Gapped(8),
                causal: Some(0),
                ..Case::new(Bf16, 515, 515, 32)
            },
            Case {
                layout: Layout::HeadsFirst,
                heads: 6,
                ..Case::new(Bf16, 530, 601, 128)
            },
            Case {
                layout: Layout::Mixed,
                heads: 6,
                ..long_case()
            },
            Case {
                batch: 1,
                heads: 6,
                ..long_case()
            },
        ] {
            for modes in [
                [Launch, Launch],
                [Replay, Launch],
                [Launch, Replay],
                [Replay, Replay],
            ] {
                cudnn_runs();
                pair.check_modes(case, modes);
                let [forward, backward] = modes.map(|mode| usize::from(mode == Replay));
                // Not every cuDNN offers a backward pass for a partial tile of keys.
                let least = forward + backward * usize::from(case.keys % 128 == 0);
                let runs = cudnn_runs();
                if !(least..=forward + backward).contains(&runs) {
                    pair.failures
                        .push(format!("cuDNN ran {runs} times for {modes:?} {case:?}"));
                }
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replays_partial_tiles_with_more_blocks_than_the_card_holds() {
    Pair::with(|pair| {
        for length in [257, 325] {
            let case = Case {
                batch: 32,
                heads: 12,
                kv_heads: 12,
                ..Case::new(Bf16, length, length, 64)
            };
            pair.check_modes(case, [Mode::Replay; 2]);
        }
    });
}

#[test]
#[ignore = "needs a GPU and cuDNN"]
fn gpu_cudnn_works_again_after_the_device_is_closed() {
    cudnn_runs();
    for _ in 0..2 {
        Pair::with(|pair| drop(pair.check_modes(long_case(), [Mode::Replay; 2])));
        assert_eq!(cudnn_runs(), 2);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_deterministic_switch_keeps_cudnn_out() {
    if !in_process_with("STEPSCOPE_DETERMINISTIC", "1") {
        return;
    }
    cudnn_runs();
    Pair::with(|pair| {
        assert!(pair.check(long_case()) == pair.check_modes(long_case(), [Mode::Replay; 2]));
        assert_eq!(cudnn_runs(), 0);
    });
}
