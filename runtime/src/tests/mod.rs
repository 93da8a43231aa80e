//! Every faster way to run a step, against the op-by-op executor.
//!
//! The executor is chosen by the environment and the seed is the process's, so each side of a
//! comparison is a process of its own.

mod counters;
mod dice;
mod fp8;
mod late;
mod limits;
mod programs;
mod side_by_side;
mod turns;

use std::{
    env,
    process::{Command, Stdio},
    sync::atomic::Ordering,
    thread,
};

use self::programs::Options;
use crate::{backend::fake, fit, prelude::*};

const SIDE: &str = "STEPSCOPE_TEST_SIDE";
const MARK: &str = "observed: ";

/// How many programs to compare. `STEPSCOPE_TEST_PROGRAMS` asks for a longer search.
fn program_count(usual: u64) -> u64 {
    env::var("STEPSCOPE_TEST_PROGRAMS").map_or(usual, |count| count.parse().unwrap())
}

/// Runs `body` in a process where no other test uses the devices.
fn in_own_process(body: impl FnOnce() -> Result<()>) -> Result<()> {
    in_process_with("STEPSCOPE_POISON", body)
}

fn in_process_with(switch: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    if env::var(SIDE).is_ok() {
        body()?;
        println!("{MARK}[1]");
    } else {
        assert_eq!(observations("only", switch), [[1.0]]);
    }
    Ok(())
}

/// What this test prints when it is run again with a switch on.
fn observations(side: &str, switch: &str) -> Vec<Vec<f64>> {
    let test = thread::current().name().unwrap().to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--include-ignored", "--nocapture", "--exact", &test])
        .env_remove("STEPSCOPE_EAGER")
        .envs([(SIDE, side), (switch, "1")])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().filter_map(|line| line.split_once(MARK));
    let parse = |line: &str| Vec::from_iter(line.split(", ").map(|n| n.parse().unwrap()));
    let observed = Vec::from_iter(lines.map(|(_, line)| parse(line.trim_matches(['[', ']']))));
    let count = observed.len();
    assert!(
        output.status.success(),
        "the {side} side ended in program {count}"
    );
    observed
}

/// Runs `program(seed, is_reference)` on both sides, and compares what they observe.
fn compare(count: u64, tolerance: f64, program: impl Fn(u64, bool) -> Result<Vec<f64>>) {
    if let Ok(side) = env::var(SIDE) {
        for seed in 0..count {
            println!("{MARK}{:?}", program(seed, side == "reference").unwrap());
        }
        return;
    }
    let expected = observations("reference", "STEPSCOPE_EAGER");
    let actual = observations("planned", "STEPSCOPE_POISON");
    assert_eq!(
        (actual.len(), expected.len()),
        (count as usize, count as usize)
    );
    for (seed, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        for (at, (a, e)) in actual.iter().zip(expected).enumerate() {
            let close = e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0);
            assert!(close, "program {seed} observed {a} at {at}, not {e}");
        }
        assert_eq!(actual.len(), expected.len(), "in program {seed}");
    }
}

/// In f64, so that any difference is a fault.
fn compare_exactly(device: fn() -> Device, count: u64) {
    compare(program_count(count), 1e-6, |seed, is_reference| {
        let fails = seed % 2 == 1;
        let options = Options {
            dtype: DType::F64,
            fails,
            // The reference then has no pending work either.
            flushes: is_reference && !fails,
        };
        programs::run(seed, &device(), options)
    });
}

fn compare_in_f32(device: fn() -> Device, count: u64) {
    compare(program_count(count), 1e-3, |seed, _| {
        let options = Options {
            dtype: DType::F32,
            fails: true,
            flushes: false,
        };
        programs::run(seed, &device(), options)
    });
}

fn gpu() -> Device {
    Device::cuda(0).unwrap()
}

#[test]
fn random_programs_match_on_the_cpu() {
    compare_exactly(Device::cpu, 150);
}

fn compare_at_floors(device: fn() -> Device, count: u64) {
    fit::ALWAYS_AT_FLOOR.store(env::var(SIDE).is_ok(), Ordering::Relaxed);
    compare_exactly(device, count);
}

#[test]
fn random_programs_match_at_their_floors_on_the_cpu() {
    compare_at_floors(Device::cpu, 60);
}

#[test]
fn random_programs_match_at_their_floors_on_a_device_with_a_host() {
    compare_at_floors(Device::fake, 60);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_programs_match_at_their_floors() {
    compare_at_floors(gpu, 1);
}

#[test]
fn random_f32_programs_match_on_the_cpu() {
    compare_in_f32(Device::cpu, 40);
}

#[test]
fn random_programs_match_on_a_device_that_queues_and_replays() {
    compare_exactly(Device::fake, 150);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_programs_match() {
    compare_exactly(gpu, 8);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_f32_programs_match() {
    compare_in_f32(gpu, 8);
}

#[derive(Module)]
struct Net {
    hidden: nn::Linear,
    out: nn::Linear,
}

#[train_step(if train)]
fn pass(net: &Net, opt: &mut AdamW, train: bool) -> Result<Tensor> {
    let x = step.input(Tensor::randn([7, 5]));
    let hidden = net.hidden.forward(&x).gelu().dropout(0.5);
    let loss = net.out.forward(&hidden).mse(&x);
    if train {
        opt.step(loss.backward())?;
    }
    Ok(loss.detach())
}

/// Train and eval steps by turns, each with its own batch, rate and dropout mask.
fn alternate(device: &Device, steps: usize) -> Result<Vec<f64>> {
    device.seed(1);
    let (hidden, out) = (nn::Linear::new(5, 9), nn::Linear::new(9, 5));
    let net = Net { hidden, out };
    net.to(device)?;
    let mut opt = AdamW::new(&net, 0.0);
    let losses = (0..steps).map(|number| {
        opt.set_lr(0.1 / (1 + number) as f64);
        pass(&net, &mut opt, number % 2 == 0)
    });
    let losses = losses.collect::<Result<Vec<_>>>()?;
    losses
        .iter()
        .map(|loss| loss.item().map(f64::from))
        .collect()
}

#[test]
fn new_batches_rates_and_masks_reach_a_replay() {
    const STEPS: usize = 60;
    compare(1, 1e-4, |_, is_reference| {
        let device = if is_reference {
            Device::cpu()
        } else {
            Device::fake()
        };
        let losses = alternate(&device, STEPS)?;
        let [launches, replays] =
            [&fake::LAUNCHES, &fake::REPLAYS].map(|n| n.load(Ordering::Relaxed));
        assert!(
            is_reference || launches <= 6 && replays >= STEPS - 6,
            "{launches} and {replays}"
        );
        Ok(losses)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_new_batches_rates_and_masks_reach_a_replay() {
    compare(1, 1e-4, |_, is_reference| {
        alternate(&if is_reference { Device::cpu() } else { gpu() }, 60)
    });
}

#[test]
fn a_weight_and_its_bf16_copy_change_together() {
    // Fusion changes rounding, so the sides agree only loosely. A stale copy makes values huge.
    compare(program_count(40), 10.0, |seed, _| {
        let device = Device::fake();
        device.set_precision(Precision::Bf16);
        let options = Options {
            dtype: DType::F32,
            fails: true,
            flushes: false,
        };
        let seen = programs::run(seed, &device, options)?;
        assert!(seen.iter().all(|value| value.abs() < 1e7), "program {seed}");
        Ok(seen)
    });
}
