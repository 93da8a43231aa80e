//! Random steps of all kinds of ops, whose results must not depend on where the step is cut by reads,
//! on checkpoints, or on the memory limit. The reference reads every value as it is made.

use stepscope::prelude::*;

use crate::{
    common::{are_close, values},
    naive::with,
    programs::{Dice, tensor},
};

on_both_devices!(results_do_not_depend_on_how_a_step_is_cut);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    OpByOp,
    Whole,
    WithReads,
    Checkpointed,
    Limited,
    /// A bad index must leave all state as it was.
    Spoilt,
}

struct Maker<'s> {
    step: &'s Step,
    dice: Dice,
    params: &'s [Param],
    buffers: &'s [Buffer],
    values: Vec<Var<'s>>,
    most_elements: usize,
}

impl<'s> Maker<'s> {
    fn indices(&mut self, shape: &[usize], bound: usize) -> Var<'s> {
        let all = self.step.arange(shape.iter().product());
        let scattered = all * (1 + self.dice.below(3) as i64) + self.dice.below(2) as i64;
        scattered.remainder(bound.max(1) as i64).reshape(shape)
    }

    /// An earlier value, cut or repeated to this shape.
    fn shaped(&mut self, shape: &[usize]) -> Var<'s> {
        let alike = Vec::from_iter(self.values.iter().filter(|x| x.shape() == shape));
        if !alike.is_empty() && self.dice.below(4) > 0 {
            return self.dice.pick(&alike).clone();
        }
        let filled = Vec::from_iter(self.values.iter().filter(|x| x.numel() > 0));
        let (x, len) = (self.dice.pick(&filled), shape.iter().product::<usize>());
        let flat = x.flatten().repeat([len.div_ceil(x.numel()).max(1)]);
        let part = flat.narrow(0, self.dice.pick(&[0, flat.numel() - len]), len);
        match (shape, self.dice.below(2)) {
            ([rows, columns], 0) => part.reshape([*columns, *rows]).t(),
            _ => part.reshape(shape),
        }
    }

    /// `x` with a few rows changed.
    fn written(&mut self, x: &Var<'s>, dim: usize) -> Var<'s> {
        let size = x.shape()[dim];
        let len = self.dice.below(3).min(size);
        let part = self.shaped(&with(x.shape(), dim, len));
        match self.dice.below(3) {
            0 => x.slice_scatter(part, dim, self.dice.below(size - len + 1)),
            1 => x.index_add(dim, self.indices(&[len], size), part),
            _ => x.index_copy(dim, self.indices(&[len], size), part),
        }
    }

    fn next(&mut self) -> Var<'s> {
        let (step, count) = (self.step, self.values.len());
        let back = [0, 0, self.dice.below(count)][self.dice.below(3)];
        let x = self.values[count - 1 - back].clone();
        let shape = x.shape().to_vec();
        let (rank, dice) = (shape.len(), &mut self.dice);
        let (dim, other) = (dice.below(rank), dice.below(rank));
        let (size, width, is_filled) = (shape[dim], shape[rank - 1], x.numel() > 0);
        let (small, has_room) = (dice.pick(&[1, 2, 3, 8]), x.numel() <= self.most_elements);
        let is_narrow = is_filled && width <= 64 && x.numel() / width * 8 <= 4 * self.most_elements;
        match dice.below(40) {
            0 => x.tanh(),
            1 => x.sigmoid() * 2.0 - 1.0,
            2 => x * 0.5,
            3..=5 => x + self.shaped(&shape),
            6 | 7 => x.sin() * self.shaped(&with(&shape, dim, 1)),
            8 => x.dropout(0.5),
            9 => x.where_(self.shaped(&shape).gt(0.1234), self.shaped(&shape)),
            10 => {
                let whole = (&x * 3.1234 + 0.4321).to_dtype(DType::I32);
                x + whole
                    .floor_divide(&whole * 2 + 1)
                    .to_dtype(DType::U8)
                    .remainder(3)
            }
            11 | 12 => {
                let start = dice.below(size + 1);
                let len = dice.pick(&[size - start, (size - start).div_ceil(2)]);
                x.narrow(dim, start, len)
            }
            13 | 14 => x.transpose(dim, other),
            15 => x.flip(dim),
            16 if has_room => {
                let parts = (0..1 + small).map(|len| self.shaped(&with(&shape, dim, len % 3)));
                Var::cat(&Vec::from_iter(parts.chain([x])), dim)
            }
            17 if has_room && rank < 7 => Var::stack(&[self.shaped(&shape), x], dim),
            18 if is_filled => {
                let mut parts = x.chunk(small, dim);
                parts.rotate_left(dice.below(2));
                parts[0] = parts[0].tanh();
                Var::cat(&parts, dim)
            }
            19 => x.sum_dim(dim, true) / size.max(1) as f64,
            20 if is_filled => &x - x.amax(dim, true),
            21 if is_filled => x.log_softmax(dim),
            22 => x.index_select(dim, self.indices(&[small.min(size)], size)),
            23 => x.gather(dim, self.indices(&shape, size)),
            24 => self.written(&x, dim),
            25 | 26 if width <= 64 && has_room => {
                let weight = self.shaped(&[small, width]);
                (x.affine(weight, self.shaped(&[small])) * 0.25).tanh()
            }
            27 if is_narrow && rank > 1 => {
                let mut other = with(&shape, rank - 2, small);
                other[0] = if rank > 2 {
                    dice.pick(&[1, shape[0]])
                } else {
                    small
                };
                let product = x.matmul(self.shaped(&other).transpose(-1, -2));
                self.shaped(product.shape()) + product
            }
            28 if is_narrow => {
                let (weight, bias) = (self.shaped(&[width, width]), self.shaped(&[width]));
                (0..5).fold(x, |state, _| (state.affine(&weight, &bias) * 0.1).tanh())
            }
            29 if is_filled => {
                let (weight, bias) = (self.shaped(&[width]), self.shaped(&[width]));
                (&x + &bias).layer_norm(weight, bias, 0.1) + x
            }
            30 if is_filled => {
                let targets = self.indices(&[x.numel() / width], width);
                x.reshape([x.numel() / width, width]).cross_entropy(targets) * 0.1 + x
            }
            31 => {
                let packed = self.shaped(&[2, 5, 3, small, 4]);
                let picks = self
                    .dice
                    .pick(&[[0, 1, 2], [2, 0, 1], [0, 0, 1], [1, 1, 1]]);
                let [q, k, v] = picks.map(|i| packed.select(2, i).transpose(1, 2));
                q.attention(k, v, Mask::causal()).transpose(1, 2)
            }
            32 if is_filled && size < 64 => x.cumsum(dim) * 0.25,
            33 if is_filled && rank == 3 && has_room => match dice.below(3) {
                0 => x.avg_pool1d(Pool::new(3).stride(2).padding(1)),
                1 => x.pad([1, 2], 0.5).roll(1, dim),
                _ if shape[1] > 16 => x.pad_with([1, 1], Padding::Replicate),
                _ => (x.conv1d(self.shaped(&[2, shape[1], 3]), Conv::new().padding(1))).tanh(),
            },
            34 if dim > 0 => {
                let mut joined = with(&shape, dim, size * shape[dim - 1]);
                joined.remove(dim - 1);
                x.reshape(joined)
            }
            35 => step.param(&self.params[dice.below(self.params.len())]) * 1.0,
            36 => {
                let buffer = &self.buffers[dice.below(self.buffers.len())];
                let mut new = step.buffer(buffer);
                for _ in 0..small.min(3) {
                    let dim = self.dice.below(new.ndim());
                    new = self.written(&new, dim);
                }
                step.assign(buffer, &new);
                if self.dice.below(2) == 0 {
                    new.tanh()
                } else {
                    x
                }
            }
            37 => {
                let [to, from] = [(); 2].map(|()| &self.buffers[dice.below(self.buffers.len())]);
                let (old, source) = (step.buffer(to), step.buffer(from));
                let new = match self.dice.below(4) {
                    0 => source,
                    1 => source.flip(0),
                    2 => source.transpose(0, -1).reshape(old.shape()) + &old,
                    _ => source * 0.5 + self.shaped(old.shape()),
                };
                step.assign(to, new);
                old
            }
            38 if has_room && rank < 7 => {
                let x = x.unsqueeze(dim);
                x.expand(with(x.shape(), dim, 2))
            }
            _ => x.cos(),
        }
    }
}

#[train_step(call)]
fn run(
    seed: u64,
    way: Way,
    params: &[Param],
    buffers: &[Buffer],
    optimizer: &mut Adam,
) -> Result<Vec<Tensor>> {
    let mut values = Vec::from_iter(buffers.iter().map(|buffer| step.buffer(buffer)));
    values.extend(params.iter().map(|param| step.param(param)));
    let mut maker = Maker {
        step,
        dice: Dice(seed),
        params,
        buffers,
        most_elements: values[0].numel().max(500),
        values,
    };
    let (mut cuts, mut kept) = (Dice(!seed), Vec::new());
    let reads = way == Way::WithReads || way != Way::Whole && cuts.below(2) == 0;
    let mut loss = step.param(&params[0]).mean();
    for _ in 0..2 + maker.dice.below(12) {
        let mut stretch = || {
            for _ in 0..1 + maker.dice.below(4) {
                let value = maker.next().to_dtype(DType::F64);
                if way == Way::OpByOp || reads && cuts.below(5) == 0 {
                    value.to_vec::<f64>()?;
                }
                maker.values.push(value);
            }
            Ok::<_, Error>(())
        };
        match way {
            Way::Checkpointed => step.checkpoint(stretch)?,
            _ => stretch()?,
        }
        // So many ops cut a step, even if nothing needs them.
        if way == Way::WithReads && cuts.below(16) == 0 {
            (0..16_384).for_each(|_| drop(step.zeros([1])));
        }
        let last = maker.values[maker.values.len() - 1].clone();
        kept.extend((maker.dice.below(5) == 0).then(|| last.detach()));
        loss = last.sin().sum() / last.numel().max(1) as f64 + loss;
        if maker.values.len() > 6 {
            drop(maker.values.remove(1 + maker.dice.below(4)));
        }
    }
    drop(maker);
    if seed.is_multiple_of(3) {
        loss = loss.grad(&step.param(&params[0])).tanh().mean() + loss;
    }
    if way == Way::OpByOp || reads && cuts.below(2) == 0 {
        loss.item()?;
    }
    if way == Way::Spoilt {
        let beyond = loss.gt(f64::NEG_INFINITY).to_dtype(DType::I64).flatten();
        kept.push(loss.flatten().index_select(0, beyond).detach());
    }
    kept.push(loss.detach());
    let grads = loss.backward();
    kept.extend(grads.iter().map(|(_, gradient)| gradient.detach()));
    optimizer.step(grads)?;
    step.flush()?;
    Ok(kept)
}

/// Memory comes in pages, so only these have a limit to fit.
fn is_large(seed: u64) -> bool {
    seed % 8 == 7
}

/// What leaves the step, and then the state. `None` if it does not fit.
fn results(device: &Device, seed: u64, way: Way) -> Result<Option<Vec<Vec<f64>>>> {
    let mut dice = Dice(seed ^ 0x5555);
    let shape = match is_large(seed) {
        true => dice.pick(&[&[1100, 64][..], &[3, 700, 32]]).to_vec(),
        false => Vec::from_iter((0..1 + dice.below(3)).map(|_| dice.pick(&[1, 2, 3, 4, 7, 8, 16]))),
    };
    let mut new = || tensor(&dice.array(&shape, 1 << 20), DType::F64).to(device);
    let params = vec![Param::new(new()?), Param::new(new()?)];
    let buffers = vec![Buffer::new(new()?), Buffer::new(new()?)];
    let mut optimizer = Adam::new(&params, 0.1).eps(0.1);
    let state = || Vec::from_iter((&params, &buffers).state().iter().map(|(_, x)| values(x)));
    let before = state();
    if way == Way::Limited {
        let plan = device.plan(|| run(seed, way, &params, &buffers, &mut optimizer))?;
        device.set_memory_limit(Some(plan.peak - plan.activations / (4 << dice.below(3))));
    }
    device.seed(seed);
    let outcome = run(seed, way, &params, &buffers, &mut optimizer);
    device.set_memory_limit(None);
    match (outcome, way) {
        (Ok(_), Way::Spoilt) => panic!("step {seed} has missed its bad index"),
        (Ok(kept), _) => Ok(Some(kept.iter().map(values).chain(state()).collect())),
        (Err(error), Way::Limited | Way::Spoilt) => {
            let kinds = [ErrorKind::OutOfMemory, ErrorKind::BadIndex];
            assert_eq!(
                error.kind(),
                kinds[usize::from(way == Way::Spoilt)],
                "{seed}: {error}"
            );
            assert!(
                state() == before,
                "step {seed} has failed, and changed state"
            );
            Ok(None)
        }
        (Err(error), _) => Err(error),
    }
}

/// Says whether the step has fitted its limit.
fn check(device: &Device, seed: u64) -> Result<bool> {
    use Way::*;
    let expected = results(device, seed, OpByOp)?.expect("it has no limit");
    let mut has_fitted = false;
    let limited = is_large(seed).then_some(Limited);
    for way in [Whole, WithReads, Checkpointed, Spoilt]
        .into_iter()
        .chain(limited)
    {
        let Some(actual) = results(device, seed, way)? else {
            continue;
        };
        let mut pairs = actual.iter().zip(&expected);
        let wrong = pairs.position(|(actual, expected)| !are_close(actual, expected, 1e-8));
        assert_eq!(
            (actual.len(), wrong),
            (expected.len(), None),
            "step {seed}, {way:?}"
        );
        has_fitted |= way == Limited;
    }
    Ok(has_fitted)
}

fn results_do_not_depend_on_how_a_step_is_cut(device: &Device) -> Result<()> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().unwrap());
    // A GPU spends most of its time compiling.
    let count = number("STEPSCOPE_TEST_PROGRAMS").unwrap_or(if device.is_cuda() { 4 } else { 48 });
    let first = number("STEPSCOPE_TEST_SEED").unwrap_or(0);
    let mut fitted = 0;
    for seed in first..first + count {
        fitted += u64::from(check(device, seed)?);
    }
    assert!(
        fitted >= count / 48,
        "only {fitted} have fitted their limit"
    );
    Ok(())
}
