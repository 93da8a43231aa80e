//! The GPU against the CPU back end. Each suite is a list of calls, which NVRTC alone can compile.

mod cancel;
mod device;
mod experts;
mod fp8;
mod images;
mod indexing;
pub(super) mod machine;
mod map;
mod matmul;
mod rows;
mod summaries;
pub(super) mod value;

use std::{env, process::Command, thread};

use rustc_hash::FxHashSet;

use self::{
    machine::{Machine, Mode},
    value::Value,
};
use super::{card::Card, commands::Commands, entry, kernels, nvrtc::Compiler};
use crate::{
    backend::{
        Arg, Call, Cancelled, Start,
        testing::{kernel_for, take_report},
    },
    dtype::DType::{self, Bf16, Bool, F32, F64, I32, I64, U8},
    graph::Primitive,
    kernel::{Combine, Foreign, Kernel},
    settings::DETERMINISTIC,
    shape::Meta,
};

const FLOATS: [DType; 3] = [Bf16, F32, F64];
const TYPES: [DType; 7] = [Bool, U8, I32, I64, Bf16, F32, F64];

/// Every instance of every kernel is compiled for these.
const IN_FULL: [u32; 6] = [70, 80, 86, 89, 90, 120];

/// Cards to compile one instance of each template for, and no more, as with an old NVRTC.
const SAMPLE_VARIABLE: &str = "STEPSCOPE_TEST_SAMPLE";

/// One of each generation, and of each size of shared memory.
pub(super) fn architectures() -> Vec<u32> {
    match env::var(SAMPLE_VARIABLE) {
        Ok(list) => Vec::from_iter(list.split(',').map(|arch| arch.parse().unwrap())),
        Err(_) => [&IN_FULL[..], &[75, 100]].concat(),
    }
}

pub(super) fn card(arch: u32) -> Card {
    Card {
        arch,
        multiprocessors: 100,
        shared_memory: match arch {
            70 => 96 << 10,
            75 => 64 << 10,
            80 => 163 << 10,
            90 | 100 => 227 << 10,
            _ => 99 << 10,
        },
        parameter_bytes: 4096,
        launches_early: false,
    }
}

/// Whether the variable has this value. If not, this runs the current test again in a process where
/// it does, which must pass.
pub(super) fn in_process_with(variable: &str, value: &str) -> bool {
    if env::var(variable).as_deref() == Ok(value) {
        return true;
    }
    let output = Command::new(env::current_exe().unwrap())
        .args([
            "--include-ignored",
            "--exact",
            thread::current().name().unwrap(),
        ])
        .env(variable, value)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

#[derive(Clone)]
struct Case {
    call: Call,
    inputs: Vec<Value>,
    /// A float may be off by its type's error, relative to its size plus this. If `None`, not at all.
    scale: Option<f64>,
    /// How many terms an f32 or f64 result adds up. Its error grows with their square root.
    terms: usize,
}

impl Case {
    fn exact(kernel: Kernel, inputs: Vec<Value>, outputs: Vec<Arg>) -> Case {
        let call = Call {
            kernel,
            inputs: inputs.iter().map(Value::arg).collect(),
            outputs,
            workspace: 0,
            tag: 7,
        };
        Case {
            call,
            inputs,
            scale: None,
            terms: 1,
        }
    }

    /// For the kernel that does one primitive's work.
    fn of(primitive: Primitive, inputs: &[&Value], output: Arg) -> Case {
        let meta = |arg: Arg| Meta::new(&arg.shape, arg.dtype);
        let metas = Vec::from_iter(inputs.iter().map(|input| meta(input.arg())));
        let (kernel, taken) = kernel_for(primitive, &metas, meta(output));
        let inputs = taken.into_iter().map(|input| inputs[input].clone());
        Case::exact(kernel, inputs.collect(), vec![output])
    }

    fn within(self, scale: f64) -> Case {
        Case {
            scale: Some(scale),
            ..self
        }
    }

    fn summing(self, terms: usize) -> Case {
        Case { terms, ..self }
    }

    /// The pairs that must share an address, and then those with one more that may.
    fn placements(&self) -> Vec<Vec<(usize, usize)>> {
        let Call {
            kernel,
            inputs,
            outputs,
            ..
        } = &self.call;
        let sizes = |arg: &Arg| (arg.shape.numel(), arg.dtype.size());
        let fits = |&input: &usize| {
            kernel.signature().may_overwrite(input, 0)
                && sizes(&inputs[input]) == sizes(&outputs[0])
        };
        let optional = (0..inputs.len()).filter(fits).map(|input| vec![(input, 0)]);
        [Vec::from_iter(kernel.signature().in_place())]
            .into_iter()
            .chain(optional)
            .collect()
    }

    /// Where the results first differ by more than is allowed.
    fn difference(&self, actual: &Value, expected: &Value) -> Option<String> {
        let relative = match (actual.dtype, self.scale) {
            (Bf16, Some(_)) => 8e-3,
            (F32, Some(_)) => 4e-6,
            (F64, Some(_)) => 2e-14,
            _ => 0.0,
        };
        let pairs = actual.numbers().into_iter().zip(expected.numbers());
        let terms = if actual.dtype == Bf16 { 1 } else { self.terms };
        let scale = self.scale.unwrap_or(0.0) * (terms as f64).sqrt();
        let allowed = |expected: f64| relative * (expected.abs() + scale);
        match pairs
            .enumerate()
            .find(|&(_, (a, e))| !close(a, e, allowed(e)))
        {
            Some((at, (a, e))) => Some(format!("element {at} is {a:e}, not {e:e}")),
            None => (actual.dtype == I64 && actual != expected).then(|| "low bits differ".into()),
        }
    }
}

fn close(actual: f64, expected: f64, allowed: f64) -> bool {
    match expected.is_finite() {
        true => (actual - expected).abs() <= allowed,
        false => actual == expected || actual.is_nan() && expected.is_nan(),
    }
}

#[test]
fn the_comparison_rejects_nan_on_either_side() {
    assert!(!close(f64::NAN, 1.0, 1e9) && !close(1.0, f64::NAN, 1e9));
    assert!(!close(1.0, f64::INFINITY, f64::INFINITY) && close(f64::NAN, f64::NAN, 0.0));
}

/// Runs each case in each placement, and again as a graph, which must give the same bits.
fn compare(cases: Vec<Case>) {
    let (mut gpu, mut cpu) = (Machine::gpu(), Machine::cpu());
    // Capturing compiles them all at once, and runs nothing.
    let calls: Vec<_> = cases.iter().map(|case| case.call.clone()).collect();
    let ours = calls
        .iter()
        .filter(|call| !matches!(call.kernel, Kernel::Matmul(_) | Kernel::Convolution(_)));
    // SAFETY: the capture is never replayed.
    drop(unsafe { gpu.backend.capture(&Vec::from_iter(ours.cloned())) }.unwrap());
    let mut failures = Vec::new();
    for case in &cases {
        let (call, inputs, placements) = (&case.call, &case.inputs, case.placements());
        let expected = cpu.run_in_place(call, inputs, &placements[0], Mode::Launch);
        let fault = take_report(&mut *cpu.backend);
        let mut fail = |what: String| {
            let types =
                Vec::from_iter(call.inputs.iter().take(6).map(|arg| (arg.dtype, arg.shape)));
            failures.push(format!(
                "{what}: {types:?} {:.400}",
                format!("{:?}", call.kernel)
            ));
        };
        let mut first = None;
        for shared in &placements {
            let actual = gpu.run_in_place(call, inputs, shared, Mode::Launch);
            for (output, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                if let Some(difference) = case.difference(actual, expected) {
                    fail(format!(
                        "in output {output}, sharing {}, {difference}",
                        shared.len()
                    ));
                }
            }
            if take_report(&mut *gpu.backend) != fault {
                fail(format!("the fault is not {fault:?}"));
            }
            first.get_or_insert(actual);
        }
        let replayed = gpu.run_in_place(call, inputs, &placements[0], Mode::Replay);
        let differs = match repeats(&call.kernel) {
            true => (Some(replayed) != first).then(|| "its bits differ".into()),
            false => case.difference(&replayed[0], &expected[0]),
        };
        if take_report(&mut *gpu.backend) != fault || differs.is_some() {
            fail(format!("a replay differs: {differs:?}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn repeats(kernel: &Kernel) -> bool {
    let varies = matches!(kernel, Kernel::ScatterAdd(lookup) if lookup.per_element)
        || matches!(
            kernel,
            Kernel::ScatterReduce(Combine::Product, _) | Kernel::Convolution(_)
        );
    !varies || *DETERMINISTIC
}

macro_rules! suites {
    ($($test:ident: $cases:path,)*) => {
        const SUITES: &[fn() -> Vec<Case>] = &[$($cases),*];
        $(
            #[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                compare($cases());
            }
        )*
    };
}

suites! {
    gpu_scalar_operations_match: map::operations,
    gpu_casts_match: map::casts,
    gpu_broadcasts_and_random_numbers_match: map::broadcasts,
    gpu_maps_that_share_a_launch_match: map::shared_launches,
    gpu_reductions_match: rows::reductions,
    gpu_cross_entropies_match: rows::cross_entropies,
    gpu_running_sums_match: rows::running_sums,
    gpu_norms_match: rows::norms,
    gpu_windows_match: indexing::windows,
    gpu_gathers_match: indexing::gathers,
    gpu_scatters_match: indexing::scatters,
    gpu_sorts_match: indexing::sorts,
    gpu_products_match: matmul::products,
    gpu_products_of_views_match: matmul::views,
    gpu_long_thin_products_match: matmul::long_and_thin,
    gpu_grouped_products_match: experts::grouped_products,
    gpu_fp8_roundings_match: fp8::roundings,
    gpu_convolutions_match: images::convolutions,
    gpu_checks_match: cancel::checks,
    gpu_measures_match: summaries::measures,
    gpu_square_sums_match: summaries::square_sums,
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_deterministic_switch_orders_scatters() {
    if in_process_with("STEPSCOPE_DETERMINISTIC", "1") {
        compare(indexing::scatters());
    }
}

#[test]
#[ignore = "needs a GPU and cuDNN"]
fn gpu_cudnn_takes_most_replayed_convolutions() {
    let cases = images::convolutions();
    let (count, _) = (cases.len(), cudnn_runs());
    compare(cases);
    let runs = cudnn_runs();
    assert!(2 * runs > count, "{runs} of {count}");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_deterministic_switch_repeats_convolutions() {
    if in_process_with("STEPSCOPE_DETERMINISTIC", "1") {
        compare(images::convolutions());
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_a_foreign_kernel_or_names_its_mistake() {
    let compile = |source, name| {
        let kernel = Foreign {
            source,
            name,
            blocks: [1; 3],
            threads: 1,
            arguments: Vec::new(),
        };
        let mut plan = Commands::new(card(90));
        kernels::plan(
            &mut plan,
            &Case::exact(Kernel::Foreign(kernel.into()), Vec::new(), Vec::new()).call,
        );
        let entries = Vec::from_iter(plan.launches().map(|(entry, _)| entry));
        entry::compile(&Compiler::find(13, 90).unwrap(), &entries).map(|modules| modules.len())
    };
    let template =
        "template <class T> __global__ void twice(T* x) { *x = narrow<T>(2 * widen(*x)); }";
    assert_eq!(compile(template, "twice<bf16>").unwrap(), 1);
    assert_eq!(
        compile("extern \"C\" __global__ void idle() {}", "idle").unwrap(),
        1
    );
    let error = compile("\n__global__ void broken() { oops; }", "broken")
        .unwrap_err()
        .to_string();
    assert!(error.contains("(2)") && error.contains("oops"), "{error}");
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel() {
    let calls = SUITES
        .iter()
        .flat_map(|suite| suite())
        .map(|case| case.call);
    let calls: Vec<_> = calls.collect();
    for arch in architectures() {
        let card = Card {
            parameter_bytes: if arch >= 90 { 32764 } else { 4096 },
            ..card(arch)
        };
        let mut plan = Commands::new(card);
        let is_offered = |call: &&Call| arch >= 89 || !matches!(call.kernel, Kernel::Quantize(..));
        (calls.iter().filter(is_offered)).for_each(|call| kernels::plan(&mut plan, call));
        assert!((plan.launches()).all(|(_, shared)| shared <= card.shared_memory));
        kernels::delay::plan(&mut plan, 1);
        for dtype in FLOATS {
            plan.preload(kernels::matmul::sum_entry(dtype));
        }
        kernels::cancel::start_report(&mut plan, 0, Start::Known(Cancelled::No), |_| 0);
        let entries: FxHashSet<_> = plan.launches().map(|(entry, _)| entry).collect();
        assert!(entries.iter().all(|entry| entry.awaits_previous_kernel()));
        assert_compile(arch, entries);
    }
}

pub(super) fn assert_compile<'a>(arch: u32, entries: impl IntoIterator<Item = &'a entry::Entry>) {
    let mut entries = Vec::from_iter(entries);
    if !IN_FULL.contains(&arch) || env::var_os(SAMPLE_VARIABLE).is_some() {
        // The code for bf16 differs most between cards.
        entries.sort_by_cached_key(|entry| {
            let text = entry.own_text();
            (entry.template(), !text.contains("bf16"), text)
        });
        entries.dedup_by_key(|entry| entry.template());
    }
    let modules = entry::compile(&Compiler::find(13, arch).unwrap(), &entries).unwrap();
    let compiled: usize = modules.iter().map(|module| module.kernels.len()).sum();
    assert!(compiled > 0 && compiled == entries.len());
}

/// How many calls this thread has handed to cuDNN since it last asked, by the log.
pub(super) fn cudnn_runs() -> usize {
    thread_local!(static RUNS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    struct Counter;
    impl log::Log for Counter {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            RUNS.set(RUNS.get() + usize::from(record.args().to_string().starts_with("cuDNN runs")));
        }

        fn flush(&self) {}
    }
    let _ = log::set_logger(&Counter);
    log::set_max_level(log::LevelFilter::Trace);
    RUNS.take()
}
