//! Seeded random programs whose right result is a count: on several threads, with steps of any
//! length and faults of each kind, every piece of state goes up by one for each good step.

use std::thread;

use super::dice::Dice;
use crate::prelude::*;

const STEPS: usize = 24;

/// Shared by the threads.
#[derive(Module)]
struct Counters {
    /// Its first row is trained.
    table: Param,
    assigned: Param,
    buffer: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    HostIndex,
    DeviceIndex,
    NonFinite,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Update,
    Assign,
    Count,
    Accumulate,
    Read,
    Nest,
    /// So many ops that the runtime cuts the step.
    Work(usize),
    Lookup,
}

/// One thread's own.
struct Worker<'a> {
    counters: &'a Counters,
    /// Out of range, and no other thread's.
    bad_index: i64,
    opt: Sgd,
    mean: Mean,
    sum: GradSum,
}

#[eval_step]
fn unrelated(device: &Device) -> Result<f32> {
    step.input(Tensor::ones([2]).to(device)?).sum().item()
}

impl Worker<'_> {
    fn loss<'s>(&self, step: &'s Step, fault: Option<Fault>) -> Var<'s> {
        let slope = if fault == Some(Fault::NonFinite) {
            f32::NAN
        } else {
            -1.0
        };
        (step.param(&self.counters.table).narrow(0, 0, 1) * Tensor::scalar(slope)).sum()
    }

    #[train_step(call)]
    fn step(&mut self, actions: &[Action], fault: Option<Fault>) -> Result<Vec<Tensor>> {
        let (
            Counters {
                table,
                assigned,
                buffer,
            },
            mut kept,
        ) = (self.counters, Vec::new());
        for action in actions {
            match action {
                Action::Update => self.opt.step(self.loss(step, fault).backward())?,
                Action::Assign => {
                    step.assign(assigned, step.param(assigned) + 1);
                    step.assign(buffer, step.buffer(buffer) + 1);
                }
                Action::Count => self.mean += step.scalar(1.0),
                Action::Accumulate => self.sum.add(self.loss(step, None).backward(), 1)?,
                Action::Read => drop(step.buffer(buffer).sin().item()?),
                Action::Nest => drop(unrelated(&table.device())?),
                Action::Work(ops) => {
                    let start = step.buffer(buffer);
                    kept.push((0..*ops).fold(start, |x, _| x.sin()).detach());
                }
                Action::Lookup => {
                    let index = |index| step.input(Tensor::from_vec(vec![index], [1]));
                    let index = match fault {
                        Some(Fault::HostIndex) => index(self.bad_index),
                        Some(Fault::DeviceIndex) => index(self.bad_index - 1) + 1,
                        _ => index(0) + 1,
                    };
                    kept.push(step.ones([2]).index_select(0, index).detach());
                }
            }
        }
        Ok(kept)
    }

    /// Gives how many steps were good.
    fn run(&mut self, mut dice: Dice, is_long: bool) -> Result<usize> {
        let (mut faults, mut errors) = (Vec::new(), Vec::new());
        for _ in 0..STEPS {
            let (actions, fault) = script(&mut dice, is_long);
            faults.extend(fault);
            while let Err(error) = self.step(&actions, fault) {
                let is_conflict = error.kind() == ErrorKind::Conflict;
                let is_own = !is_conflict && !error.to_string().contains("may be made again");
                errors.extend((!is_conflict).then_some(error));
                if is_own {
                    assert!(fault.is_some(), "{actions:?} gave {errors:?}");
                    break;
                }
            }
        }
        let device = self.counters.table.device();
        errors.extend(std::iter::from_fn(|| device.synchronize().err()));
        let own_index = format!("index {} at {}", self.bad_index, file!());
        let (nans, others): (Vec<_>, Vec<_>) = errors
            .iter()
            .partition(|error| error.kind() == ErrorKind::Nan);
        let bad_gradients = faults
            .iter()
            .filter(|fault| **fault == Fault::NonFinite)
            .count();
        assert_eq!(
            (errors.len(), nans.len()),
            (faults.len(), bad_gradients),
            "{faults:?} gave {errors:?}"
        );
        assert!(
            others
                .iter()
                .all(|error| error.to_string().contains(&own_index)),
            "{errors:?}"
        );
        let good = STEPS - faults.len();
        assert_eq!(self.mean.weight()?, good as f64);
        assert_eq!(self.sum.state()["weight"].item()?, good as f32);
        assert_eq!(
            self.opt
                .state()
                .iter()
                .find(|(name, _)| name.ends_with("step"))
                .unwrap()
                .1
                .item()?,
            good as f32
        );
        Ok(good)
    }
}

/// Each change once and some other actions, in any order.
fn script(dice: &mut Dice, is_long: bool) -> (Vec<Action>, Option<Fault>) {
    let mut actions = vec![
        Action::Update,
        Action::Assign,
        Action::Count,
        Action::Lookup,
    ];
    actions.extend((0..dice.roll(3)).map(|_| [Action::Read, Action::Nest][dice.roll(2)]));
    if is_long && dice.roll(4) == 0 {
        actions.push(Action::Work(16_500));
    }
    for position in 1..actions.len() {
        actions.swap(position, dice.roll(position + 1));
    }
    // The gradient of a weight that has just been updated would be another.
    let update = actions
        .iter()
        .position(|action| matches!(action, Action::Update));
    actions.insert(dice.roll(update.unwrap() + 1), Action::Accumulate);
    let faults = [Fault::HostIndex, Fault::DeviceIndex, Fault::NonFinite];
    (actions, faults.get(dice.roll(10)).copied())
}

fn counts(counters: &Counters) -> Result<Vec<f32>> {
    let state = counters.state();
    state
        .iter()
        .map(|(_, tensor)| Ok(tensor.to_vec::<f32>()?[0]))
        .collect()
}

fn count(device: &Device, seed: u64, threads: usize, is_long: bool) -> Result<()> {
    let counters = Counters {
        table: Param::new(Tensor::zeros([2, 1])),
        assigned: Param::new(Tensor::zeros([1])),
        buffer: Buffer::new(Tensor::zeros([1])),
    };
    counters.to(device)?;
    let (counters, mut dice) = (&counters, Dice(seed));
    let good = thread::scope(|scope| -> Result<usize> {
        let workers = Vec::from_iter((0..threads).map(|number| {
            let (opt, dice) = (Sgd::new(&counters.table, 1.0), dice.fork());
            let mut worker = Worker {
                counters,
                bad_index: 100 + number as i64,
                opt,
                mean: Mean::new(),
                sum: GradSum::new(),
            };
            scope.spawn(move || worker.run(dice, is_long))
        }));
        // With one thread and no reader, faults stay unseen for as long as they can.
        while threads > 1 && !workers.iter().all(|worker| worker.is_finished()) {
            let seen = counts(counters)?;
            assert!(
                seen.iter().all(|count| *count == seen[0]),
                "program {seed} showed {seen:?}"
            );
            thread::yield_now();
        }
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .sum()
    })?;
    assert_eq!(counts(counters)?, [good as f32; 3], "in program {seed}");
    Ok(())
}

fn count_on(device: &Device) -> Result<()> {
    (0..super::program_count(24))
        .try_for_each(|seed| count(device, seed, 1 + seed as usize % 3, seed % 8 < 2))
}

#[test]
fn random_steps_all_count_once_on_the_cpu() -> Result<()> {
    count_on(&Device::cpu())
}

#[test]
fn random_steps_all_count_once_on_a_device_that_queues() -> Result<()> {
    count_on(&Device::fake())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_steps_all_count_once() -> Result<()> {
    count_on(&Device::cuda(0)?)
}
