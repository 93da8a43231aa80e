//! Seeded random training steps, with reads, under limits from their floors to their peaks.

use super::{dice::Dice, gpu, in_own_process, in_process_with, program_count};
use crate::{Plan, Saving, prelude::*};

const WIDTH: usize = 32;
const STEPS: usize = 3;

#[derive(Module)]
struct Block {
    up: nn::Linear,
    down: nn::Linear,
    square: nn::Linear,
    norm: nn::LayerNorm,
}

#[derive(Module)]
struct Net {
    table: nn::Embedding,
    blocks: Vec<Block>,
    head: nn::Linear,
}

struct Trainer {
    net: Net,
    body: AdamW,
    head: Sgd,
    script: Dice,
    /// Of the batch.
    shape: [usize; 2],
    seen: Vec<f32>,
}

impl Trainer {
    fn new(seed: u64, device: &Device) -> Result<Self> {
        device.seed(seed);
        let mut dice = Dice(seed);
        // A real GPU's pages are far larger.
        let rows = if *device == Device::cpu() || *device == Device::fake() {
            1
        } else {
            256
        };
        let (hidden, classes) = (WIDTH << dice.roll(4), 5 + dice.roll(600));
        let block = |_| Block {
            up: nn::Linear::new(WIDTH, hidden),
            down: nn::Linear::new(hidden, WIDTH),
            square: nn::Linear::new(WIDTH, WIDTH),
            norm: nn::LayerNorm::new(WIDTH),
        };
        let net = Net {
            table: nn::Embedding::new(classes, WIDTH),
            blocks: (0..2 + dice.roll(7)).map(block).collect(),
            head: nn::Linear::new(WIDTH, classes),
        };
        net.to(device)?;
        Ok(Trainer {
            // A large epsilon keeps rounding in tiny gradients from growing into whole updates.
            body: AdamW::new(&(&net.table, &net.blocks), 0.05)
                .eps(0.1)
                .clip_norm(1.0),
            head: Sgd::new(&net.head, 0.1).momentum(0.5),
            net,
            shape: [rows * (1 + dice.roll(6)), 9 + dice.roll(80)],
            script: dice.fork(),
            seen: Vec::new(),
        })
    }

    #[train_step(call)]
    fn step(&mut self) -> Result<()> {
        let (mut dice, net, mut seen) = (self.script, &self.net, Vec::new());
        let classes = net.head.weight.shape()[0];
        let tokens = step.randint(0..classes as i64, self.shape);
        let (mut x, mut earlier, reads) = (net.table.forward(&tokens), Vec::new(), dice.roll(3));
        for block in &net.blocks {
            x = match dice.roll(7) {
                0 => block.square.forward(&x).tanh(),
                1 => {
                    &x + block
                        .down
                        .forward(&block.up.forward(&block.norm.forward(&x)).gelu())
                }
                2 => {
                    let heads = |x: &Var<'_>| [x.size(0), x.size(1), 2, WIDTH / 2];
                    let (q, k) = (
                        block.square.forward(&x).reshape(heads(&x)),
                        x.reshape(heads(&x)),
                    );
                    let (q, k) = (q.transpose(1, 2), k.transpose(1, 2));
                    &x + q
                        .attention(&k, &k, Mask::causal())
                        .transpose(1, 2)
                        .flatten_from(2)
                }
                3 => step.checkpoint(|| {
                    &x + block
                        .down
                        .forward(&block.up.forward(&x).silu().dropout(0.2))
                }),
                4 => block.norm.forward(&(&x + earlier.first().unwrap_or(&x))),
                5 => {
                    let wide = block.up.forward(&x);
                    &x + block.down.forward(&(wide.sigmoid() * &wide).dropout(0.1))
                }
                _ => x.matmul(x.t().matmul(&x).tanh()).softmax(-1) + block.square.forward(&x),
            };
            match dice.roll(8) {
                0 | 1 if reads > 1 => seen.push(x.mean().item()?),
                2 if reads > 1 => seen.push(block.up.forward(&x).gelu().mean().item()?),
                3 => earlier.push(x.clone()),
                _ => {}
            }
        }
        let logits = net.head.forward(&x);
        let loss = match dice.roll(3) {
            0 => logits.cross_entropy(&tokens),
            1 => (logits.log_softmax(-1) * logits.sigmoid()).mean() * -1.0,
            _ => (logits.sqr().mean() + 1.0).log(),
        };
        let order = if reads > 0 { dice.roll(5) } else { 5 };
        if order == 0 {
            seen.push(loss.item()?);
        }
        let grads = loss.backward();
        if order == 1 {
            seen.push(grads.norm().item()?);
        }
        self.head.step(grads.clone())?;
        self.body.step(grads)?;
        match order {
            2 => seen.push(loss.item()?),
            3 => seen.extend([loss.item()?, logits.to_vec::<f32>()?[1]]),
            4 => seen.extend(
                earlier
                    .iter()
                    .map(|old| old.max().item())
                    .collect::<Result<Vec<_>>>()?,
            ),
            _ => {}
        }
        self.seen.extend(seen);
        Ok(())
    }

    fn state(&self) -> Result<Vec<f32>> {
        self.net.head.weight.device().set_memory_limit(None);
        let mut all = self.seen.clone();
        for (_, tensor) in self.net.state().iter().chain(self.body.state().iter()) {
            all.extend(tensor.to_vec::<f32>()?);
        }
        Ok(all)
    }
}

fn steps(trainer: &mut Trainer, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| trainer.step())
}

/// The plan, and what training gives.
fn train(seed: u64, device: &Device, limit: Option<usize>) -> Result<(Plan, Vec<f32>)> {
    let mut trainer = Trainer::new(seed, device)?;
    device.empty_cache();
    device.set_memory_limit(limit);
    let plan = device.plan(|| steps(&mut trainer, STEPS))?;
    trainer.seen.clear();
    device.reset_peak();
    steps(&mut trainer, STEPS)?;
    let memory = device.memory();
    device.set_memory_limit(None);
    assert_eq!(
        (memory.peak_allocated, memory.peak_host),
        (plan.peak, plan.host),
        "{seed} under {limit:?}: {plan}"
    );
    assert!(
        memory.peak_reserved <= limit.unwrap_or(usize::MAX),
        "{seed} under {limit:?}"
    );
    Ok((plan, trainer.state()?))
}

fn is_tiled(plan: &Plan) -> bool {
    plan.choices
        .iter()
        .any(|choice| choice.saving == Saving::Tiled)
}

fn assert_alike(actual: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (a, e) in actual.iter().zip(expected) {
        assert!(
            e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0),
            "{case}: {a}, not {e}"
        );
    }
}

fn every_limit_from_the_floor_up_runs(device: &Device, count: u64) -> Result<()> {
    let (mut savings, is_exact) = (
        std::collections::BTreeSet::new(),
        *device == Device::cpu() || *device == Device::fake(),
    );
    for seed in 0..count {
        let (ample, expected) = train(seed, device, None)?;
        let page = device.open()?.pool.allocator().page();
        let top = device.memory().peak_reserved.max(ample.floor);
        for sixteenths in [0, 1, 4, 9, 15] {
            let limit = ample.floor + (top - ample.floor) * sixteenths / 16;
            let case = format!("{seed} under {limit}, from a floor of {}", ample.floor);
            let (plan, actual) =
                train(seed, device, Some(limit)).map_err(|error| error.noting(&case))?;
            assert_alike(
                &actual,
                &expected,
                if is_tiled(&plan) || !is_exact {
                    2e-4
                } else {
                    0.0
                },
                &case,
            );
            savings.extend(plan.choices.iter().map(|choice| choice.saving));
        }
        let below = train(seed, device, Some((ample.floor - 1) / page * page - page));
        device.set_memory_limit(None);
        assert_eq!(
            below.err().map(|error| error.kind()),
            Some(ErrorKind::OutOfMemory),
            "{seed}"
        );
    }
    assert_eq!(
        savings.len(),
        if device.is_cuda() { 4 } else { 2 },
        "{savings:?}"
    );
    Ok(())
}

/// Under a limit that needs much of the planner.
fn squeezed(seed: u64, device: &Device) -> Result<Trainer> {
    device.set_memory_limit(None);
    let mut trainer = Trainer::new(seed, device)?;
    let plan = device.plan(|| steps(&mut trainer, 2))?;
    // Restored state need not lie in the heap as tightly as the state that was planned for.
    let slack = 4 * device.open()?.pool.allocator().page();
    let limit = plan.floor + plan.peak.saturating_sub(plan.floor) / 4 + slack;
    device.set_memory_limit(Some(limit));
    trainer.seen.clear();
    Ok(trainer)
}

fn a_refusal_at_any_request_changes_nothing(device: &Device, count: u64) -> Result<()> {
    for seed in 0..count {
        let expected = squeezed(seed, device)
            .and_then(|mut own| steps(&mut own, 2).and_then(|()| own.state()))?;
        let (mut trainer, mut refusals) = (squeezed(seed, device)?, 0);
        for _ in 0..2 {
            let seen = trainer.seen.len();
            for requests in (0..).map(|number| number + number * number / 8) {
                device.refuse_memory_after(Some(requests))?;
                let outcome = trainer.step();
                device.refuse_memory_after(None)?;
                let Err(error) = outcome else { break };
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                trainer.seen.truncate(seen);
                refusals += 1;
            }
        }
        assert!(refusals > 2);
        assert_alike(
            &trainer.state()?,
            &expected,
            if device.is_cuda() { 2e-4 } else { 0.0 },
            &seed.to_string(),
        );
    }
    Ok(())
}

fn a_resumed_run_ends_with_the_same_bytes(device: &Device, count: u64) -> Result<()> {
    let path = std::env::temp_dir().join(format!(
        "stepscope-limits-{}.checkpoint",
        std::process::id()
    ));
    for seed in 0..count {
        let mut first = squeezed(seed, device)?;
        steps(&mut first, 2)?;
        Checkpoint::new(&first.net, &first.body)
            .with_state("head", first.head.state())
            .save(&path)?;
        first.seen.clear();
        let expected = steps(&mut first, 2).and_then(|()| first.state())?;
        drop(first);
        let (mut second, saved) = (squeezed(seed, device)?, Checkpoint::load(&path)?);
        saved.restore(&second.net, &mut second.body)?;
        second.head.load_state(saved.state("head")?)?;
        steps(&mut second, 2)?;
        assert_alike(&second.state()?, &expected, 0.0, &seed.to_string());
    }
    let _ = std::fs::remove_file(path);
    Ok(())
}

macro_rules! on_each_device {
    ($($name:ident: $count:literal, $on_gpu:literal;)*) => { $(
        mod $name {
            use super::*;

            #[test]
            fn cpu() -> Result<()> {
                in_own_process(|| $name(&Device::cpu(), program_count($count)))
            }

            #[test]
            fn fake() -> Result<()> {
                in_own_process(|| $name(&Device::fake(), program_count($count)))
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> Result<()> {
                in_process_with("STEPSCOPE_DETERMINISTIC", || $name(&super::gpu(), program_count($on_gpu)))
            }
        }
    )* };
}

on_each_device! {
    every_limit_from_the_floor_up_runs: 10, 2;
    a_refusal_at_any_request_changes_nothing: 5, 1;
    a_resumed_run_ends_with_the_same_bytes: 8, 1;
}
