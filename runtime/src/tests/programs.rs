//! Seeded random training programs. Their choices never depend on a computed value, so every
//! executor is given the same calls.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    thread,
};

use super::dice::Dice;
use crate::prelude::*;

const WIDTH: usize = 6;
const CLASSES: usize = 5;
const STEPS: usize = 12;

#[derive(Clone, Copy)]
pub struct Options {
    pub dtype: DType,
    /// Whether steps may fail or panic. What is undone then depends on what has already run.
    pub fails: bool,
    /// Whether each action's work is run before the next action.
    pub flushes: bool,
}

#[derive(Module)]
struct Model {
    squares: [Param; 2],
    bias: Param,
    table: Param,
    running: Buffer,
}

struct World {
    options: Options,
    device: Device,
    model: Model,
    adam: AdamW,
    sgd: Sgd,
    accumulated: GradSum,
    mean: Mean,
    /// Perhaps still pending.
    kept: Vec<Tensor>,
    /// A state `[rows, WIDTH]` that goes from step to step.
    carried: Tensor,
    /// All that the program has observed.
    seen: Vec<f64>,
}

enum Exit {
    Continue,
    Return,
}

/// Runs the program with this seed, and gives what it observed.
pub fn run(seed: u64, device: &Device, options: Options) -> Result<Vec<f64>> {
    device.seed(seed);
    let mut dice = Dice(seed);
    let random = |shape: &[usize]| (Tensor::randn(shape) * 0.5).to_dtype(options.dtype);
    let model = Model {
        squares: [(); 2].map(|()| Param::new(random(&[WIDTH, WIDTH]))),
        bias: Param::new(random(&[WIDTH])),
        table: Param::new(random(&[CLASSES, WIDTH])),
        running: Buffer::new(random(&[WIDTH])),
    };
    model.to(device)?;
    let mut world = World {
        options,
        device: device.clone(),
        // A large epsilon keeps rounding in tiny gradients from growing into whole updates.
        adam: AdamW::new(&model, 0.05).eps(0.1).clip_norm(1.0),
        sgd: Sgd::new(&model.squares, 0.05).momentum(0.5),
        model,
        accumulated: GradSum::new(),
        mean: Mean::default(),
        kept: Vec::new(),
        carried: random(&[1 + dice.roll(9), WIDTH]),
        seen: Vec::new(),
    };
    // A few scripts recur, so that plans are reused and steps replayed.
    let scripts = Vec::from_iter((0..=dice.roll(2)).map(|_| dice.fork()));
    for number in 0..STEPS {
        let script = match dice.roll(8) {
            0 => dice.fork(),
            _ => scripts[number % scripts.len()],
        };
        world.adam.set_lr(0.1 / (1 + number) as f64);
        match catch_unwind(AssertUnwindSafe(|| world.steps(script, 0))) {
            Ok(outcome) => world.see(outcome.map(|()| vec![])),
            Err(panic) if panic.is::<Exit>() => {}
            Err(panic) => resume_unwind(panic),
        }
        let drained = device.synchronize();
        world.see(drained.map(|()| vec![]));
    }
    let state = world.model.state();
    let moments = world.adam.state();
    let tensors = state.iter().chain(moments.iter()).map(|(_, t)| t.clone());
    for tensor in std::mem::take(&mut world.kept).into_iter().chain(tensors) {
        world.see(tensor.to_vec());
    }
    world.see(world.mean.value().map(|mean| vec![f64::from(mean)]));
    Ok(world.seen)
}

fn pick<'a, 's>(values: &'a [Var<'s>], dice: &mut Dice) -> &'a Var<'s> {
    // Recent values are likelier, which makes long chains.
    let back = dice.roll(values.len()).min(dice.roll(values.len()));
    &values[values.len() - 1 - back]
}

impl World {
    fn see(&mut self, outcome: Result<Vec<f64>>) {
        match outcome {
            Ok(values) => self.seen.extend(values),
            Err(error) if error.kind() == ErrorKind::BadIndex => self.seen.push(-1e6),
            Err(error) if error.kind() == ErrorKind::Usage => self.seen.push(-2e6),
            Err(error) => panic!("{error}"),
        }
    }

    #[train_step]
    fn steps(&mut self, mut dice: Dice, depth: usize) -> Result<()> {
        let train = dice.roll(5) > 0;
        #[train_step(if train)]
        for _ in 0..=dice.roll(4) / 3 {
            let fresh = Tensor::randn(self.carried.shape()).to_dtype(self.options.dtype);
            let mut values = vec![step.input(fresh).linear(&self.model.squares[0])];
            let mut exit = None;
            for _ in 0..dice.roll(40 >> depth) {
                match dice.roll(3) {
                    0 => exit = self.act(step, &mut values, &mut dice, depth, train)?,
                    _ => values.push(self.compute(&values, &mut dice)),
                }
                if self.options.flushes {
                    step.flush()?;
                }
                if exit.is_some() {
                    break;
                }
            }
            match exit {
                Some(Exit::Continue) => continue,
                Some(Exit::Return) => return Ok(()),
                None if train => self.adam.step(self.loss(&values, &mut dice).backward())?,
                None => self.mean += self.loss(&values, &mut dice),
            }
        }
        Ok(())
    }

    fn loss<'s>(&self, values: &[Var<'s>], dice: &mut Dice) -> Var<'s> {
        let x = pick(values, dice).linear(&self.model.squares[1]) + &values[values.len() - 1];
        match dice.roll(2) {
            0 => x.sqr().mean(),
            _ => (x.linear(&self.model.table))
                .cross_entropy(Tensor::randint(0..CLASSES as i64, [x.size(0)])),
        }
    }

    /// A new value of the common shape, and of a size that stays near 1.
    fn compute<'s>(&self, values: &[Var<'s>], dice: &mut Dice) -> Var<'s> {
        let (x, y) = (pick(values, dice), pick(values, dice));
        let (step, rows, model) = (x.step(), x.size(0), &self.model);
        let square = &model.squares[dice.roll(2)];
        match dice.roll(22) {
            0 => x.tanh(),
            1 => x.gelu_tanh(),
            2 => (x + y) * 0.5,
            3 => x.sigmoid() * y,
            4 => x.affine(square, &model.bias).tanh(),
            5 => (x.linear(square) + y) * 0.5,
            6 => x.layer_norm(&model.bias, &model.running, 0.1),
            7 => x.softmax(dice.roll(2)),
            8 => x.dropout(0.25),
            9 => x + step.randn([rows, WIDTH]) * 0.1,
            10 => x - y.mean_dim(dice.roll(2), true),
            11 => Var::cat(&[x.narrow(1, 2, WIDTH - 2), y.narrow(1, 1, 2)], 1),
            12 => x.matmul(x.t().matmul(y).tanh()) / WIDTH,
            13 => {
                let heads = |x: &Var<'s>| x.reshape([1, 2, rows, WIDTH / 2]);
                let mixed = heads(x).attention(heads(y), heads(x), Mask::causal());
                mixed.reshape([rows, WIDTH])
            }
            14 => (step.randint(0..CLASSES as i64, [rows])).embedding(&model.table) + x,
            15 => (x + step.input(&self.carried)) * 0.5,
            16 => x.stop_grad() * y.cos(),
            17 => step.checkpoint(|| x.linear(square).gelu().dropout(0.25).linear(square).sin()),
            18 => {
                let x = x.watched();
                x.linear(square).tanh().sum().grad(&x).tanh()
            }
            19 => x.flip(0) * step.buffer(&model.running).tanh(),
            20 => x.reshape([WIDTH, rows]).t().clone(),
            _ => {
                // The weight's bf16 copy must follow every change to it.
                let (own, copy) = (x.linear(square), x.linear(step.param(square) * 1.0));
                (&own - copy).abs().max() * 1e12 + own.tanh()
            }
        }
    }

    fn act<'s>(
        &mut self,
        step: &'s Step,
        values: &mut Vec<Var<'s>>,
        dice: &mut Dice,
        depth: usize,
        train: bool,
    ) -> Result<Option<Exit>> {
        let x = pick(values, dice).clone();
        let square = self.model.squares[dice.roll(2)].share();
        match dice.roll(44) {
            0..3 => self.seen.push(x.mean().item()?.into()),
            3..5 => self.seen.extend(x.to_vec::<f64>()?),
            5..7 => self.kept.push(x.detach()),
            7 => self.kept.push(x.narrow(0, 0, 1).detach()),
            8..10 => self.kept.push(square.snapshot()),
            10..12 => self.mean += &x,
            12 => self.carried = x.detach(),
            13 => step.flush()?,
            14..17 if values.len() > 1 => drop(values.remove(dice.roll(values.len()))),
            17..19 => step.assign(&self.model.running, x.mean_dim(0, false)),
            19 if train => step.assign(&square, step.param(&square) * 0.9),
            20 => square.set(square.snapshot().t()),
            21..23 => {
                let tensor = self.kept.pop().unwrap_or_else(|| x.detach());
                // Another thread sees only what has been committed.
                square.snapshot();
                let outcome = thread::scope(|scope| {
                    let read = || (tensor.to_vec(), square.snapshot().to_vec());
                    scope.spawn(read).join().unwrap()
                });
                self.see(outcome.0);
                self.see(outcome.1);
            }
            23 => self.see((x.detach() * 2.0).sum().to_vec()),
            24..26 if depth < 2 => self.steps(dice.fork(), depth + 1)?,
            26 if depth < 2 => {
                step.flush()?;
                thread::scope(|scope| {
                    let nested = scope.spawn(|| self.steps(dice.fork(), depth + 1));
                    nested.join().unwrap_or_else(|panic| resume_unwind(panic))
                })?;
                // What was read before is no longer the present value.
                return Ok(Some(Exit::Continue));
            }
            27..34 if train => {
                self.learn(step, self.loss(values, dice).backward(), dice)?;
                *values = values.iter().map(Var::stop_grad).collect();
            }
            34 => self.see(self.mean.weight().map(|weight| vec![weight])),
            35 => self.device.empty_cache(),
            36 => return Ok(Some(Exit::Continue)),
            37 => return Ok(Some(Exit::Return)),
            38 if self.options.fails => resume_unwind(Box::new(Exit::Return)),
            39 if self.options.fails => {
                let bad = Tensor::full([x.size(0)], CLASSES).to_dtype(DType::I64);
                // A computed index is checked by the device, and a given one by the host.
                let indices = match dice.roll(2) {
                    0 => step.input(bad),
                    _ => step.input(bad) + 1,
                };
                let rows = indices.embedding(&self.model.table);
                step.assign(&self.model.running, rows.mean_dim(0, false));
                self.see(step.flush().map(|()| vec![]));
                return Ok(Some(Exit::Continue));
            }
            _ => {}
        }
        Ok(None)
    }

    fn learn<'s>(&mut self, step: &'s Step, grads: Grads<'s>, dice: &mut Dice) -> Result<()> {
        match dice.roll(6) {
            0 => self.sgd.step(grads),
            1 => self.sgd.step(grads.clone()).and(self.adam.step(grads)),
            2 => self.accumulated.add(grads, 2.0),
            3 => {
                self.accumulated.add(grads, 1.0)?;
                self.adam.step(self.accumulated.take(step))
            }
            4 => {
                self.kept.push(grads.norm().detach());
                Ok(())
            }
            _ => self.adam.step(grads),
        }
    }
}
