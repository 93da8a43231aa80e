//! The honest neighbour of each warning, and of each refusal of a sum or a habit.
use std::collections::HashMap;
use stepscope::prelude::*;

type Net = nn::Linear;

#[train_step]
pub fn gan(maker: &Net, critic: &Net, opts: &mut [Sgd; 2], data: &[Tensor]) -> Result<f32> {
    let (mut maker_loss, mut critic_loss) = (0.0_f32, 0.0_f32);
    for real in data {
        let fake = maker.forward(&step.randn(real.shape()));
        let gap = critic.forward(&fake.stop_grad()) - critic.forward(&step.input(real));
        let loss = gap.mean() + gap.mse(fake.detach());
        opts[0].step(loss.backward())?;
        critic_loss += loss;
        let loss = -critic.forward(&fake).mean();
        opts[1].step(loss.backward())?;
        maker_loss += loss;
    }
    Ok(maker_loss + critic_loss)
}

fn update(opt: &mut Sgd, loss: &Var) -> Result<()> {
    opt.step(loss.backward())
}

#[train_step]
pub fn two_phases(w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for x in data {
        opt.step(step.param(w).mse(x).backward())?;
    }
    for x in data {
        update(opt, &step.param(w).mse(x))?;
    }
    #[eval_step]
    for x in data {
        println!("{}", step.param(w).mse(x));
    }
    Ok(())
}

#[train_step(if train)]
pub fn guarded_marks(w: &Param, opt: &mut Sgd, data: &[Tensor], train: bool) -> Result<()> {
    let mut sum = GradSum::new();
    #[train_step(if true)]
    for x in data {
        sum.add(step.param(w).mse(x).backward(), 1)?;
    }
    if train && !sum.is_empty() {
        #[train_step]
        {
            opt.step(sum.take(step))?;
        }
    }
    if !train {
        return Ok(());
    }
    #[train_step]
    {
        opt.step(step.param(w).sqr().backward())
    }
}

#[eval_step]
pub fn loops_over_one_batch(nets: &[Net], x: &Tensor, picks: &[Tensor]) -> Result<f32> {
    let (x, mut kept, mut numbers) = (step.input(x), Vec::new(), Vec::new());
    let mut state = step.scalar(0.0);
    for window in x.split(2, 0) {
        state = nets[0].forward(&(window + &state));
        kept.push(state.mean());
    }
    for part in x.split(2, 1).into_iter().chain(x.chunk(2, 0)) {
        kept.push(part.mean());
    }
    for expert in 0..nets.len() {
        let rows = x.index_select(0, &picks[expert]);
        kept.push(nets[expert].forward(&rows).mean());
    }
    for batch in x.split(8, 0) {
        numbers.push(batch.mean().item()?);
    }
    Ok(Var::stack(&kept, 0).sum().item()? + numbers[0])
}

#[derive(Default)]
pub struct Run {
    total: f32,
    scale: f32,
    by_name: HashMap<&'static str, f32>,
}

impl Run {
    #[train_step]
    pub fn constants(&mut self, w: &Param, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
        let (mut baseline, mut said, mut hits, mut tokens) = (0.0_f32, 0.0, 0.0_f32, 1_u64);
        let mut mean = Mean::default();
        for x in data {
            let reward = step.input(x).matmul(w).mean();
            self.total += &reward;
            *self.by_name.entry("reward").or_default() += &reward;
            baseline += reward.item()?;
            said += reward.stop_grad() * 0.1;
            hits += reward.gt(0.0).sum();
            tokens += step.input(x).to_dtype(DType::I64).sum();
            mean += &reward;
            let advantage = &reward - baseline - said - mean.value()?;
            let mut loss = advantage * self.scale * self.by_name["weight"] * hits / tokens;
            loss += said;
            loss.grad(&reward);
            opt.step((loss + (reward - self.total).stop_grad()).backward())?;
        }
        #[eval_step]
        for x in data {
            let centred = step.input(x) - self.total;
            println!("{centred}");
        }
        Ok(())
    }
}

#[eval_step]
pub fn local_sums(nets: &[Net], data: &[Tensor]) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    for x in data {
        let x = step.watch(x);
        let (mut error, mut votes, mut by_net) = (0.0, Tensor::scalar(0.0), vec![0.0_f64; 9]);
        let mut sums: Vec<Var> = Vec::new();
        for (i, net) in nets.iter().enumerate() {
            let force = net.forward(&x).sum().grad(&x);
            error += force.abs().mean();
            votes += &force;
            by_net[i] -= force.sum();
            match sums.first_mut() {
                Some(sum) => *sum += force,
                None => sums.push(force),
            }
        }
        results.extend([error, votes.sum().item()?, by_net[0] as f32]);
    }
    Ok(results)
}

#[derive(Module)]
pub struct OwnHabits(Net);

impl OwnHabits {
    fn train(&mut self) {}

    fn forward(&self, x: &[Tensor]) -> usize {
        x.len()
    }
}

trait Evaluate {
    fn eval(&self) {}
    fn zero_grad(self)
    where
        Self: Sized,
    {
    }
}

impl Evaluate for &Net {}
impl Evaluate for OwnHabits {}

fn number(y: &Var) -> f32 {
    y.item().unwrap()
}

fn tensor(_: &Tensor, _: impl AsRef<Tensor>) {}

/// The user's own methods, comparisons and closures mean what they did.
#[eval_step]
pub fn own_habits(model: &mut OwnHabits, net: &Net, data: Vec<Tensor>) -> Result<usize> {
    let (read, mut count) = (|y: &Var| y.item(), 0);
    let scaled: for<'s> fn(&Var<'s>) -> Var<'s> = |y| y * 2.0;
    for (i, x) in data.iter().enumerate() {
        model.train();
        model.eval();
        net.zero_grad();
        let y = scaled(&step.input(x));
        let shifted = |by: &Var| &y + by.detach();
        tensor(&y.detach(), shifted(&y).detach());
        assert!(number(&y) < 1e9);
        if number(&y) > read(&y)? || y.size(0) == [i][0] || number(&y).ge(&0.0) {
            count += model.forward(&data);
        }
        for k in 0..y.size(0) {
            count += k;
        }
    }
    Ok(count)
}

#[eval_step]
pub fn teacher<'s>(net: &Net, x: &Var<'s>) -> Var<'s> {
    net.forward(x)
}

#[eval_step]
pub fn teacher_with_steps<'s>(net: &Net, x: &Var<'s>, data: &[Tensor]) -> Var<'s> {
    let mut scale = 0.0_f32;
    for y in data {
        scale += step.input(y).mean();
    }
    net.forward(x) * scale
}

#[eval_step]
pub fn without_history<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// Inner loops that feed an update, average the weights or only report them.
#[train_step]
pub fn loops_in_a_step(
    net: &Net,
    pairs: &[(Param, Param)],
    opt: &mut Sgd,
    data: &[Tensor],
) -> Result<f32> {
    let mut seen = 0.0_f32;
    #[train_step]
    for (i, x) in data.iter().enumerate() {
        let mut state = step.input(x);
        if i % 2 == 0 {
            for y in data {
                state = net.forward(&(state + step.input(y)));
            }
        }
        update(opt, &state.sum())?;
        for y in data {
            state = net.forward(&(state + step.input(y)));
        }
        update(opt, &state.sum())?;
        for (slow, fast) in pairs {
            step.assign(slow, step.param(slow) * 0.9 + step.param(fast) * 0.1);
        }
        for (_, fast) in pairs {
            println!("{}", number(&step.param(fast).sqr().sum()));
        }
        for y in data {
            seen += step.input(y).mean();
        }
    }
    Ok(seen)
}

#[train_step]
fn learn(net: &Net, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    for x in data {
        update(opt, &net.forward(&step.input(x)).sum())?;
    }
    Ok(())
}

pub struct Trainer(Sgd);

impl Trainer {
    fn update(&mut self, loss: &Var) -> Result<()> {
        update(&mut self.0, loss)
    }
}

#[train_step]
pub fn hidden_update(
    net: &Net,
    opt: &mut Sgd,
    trainer: &mut Trainer,
    data: &[Tensor],
) -> Result<()> {
    learn(net, opt, data)?;
    for x in data {
        trainer.update(&net.forward(&step.input(x)).sum())?;
    }
    Ok(())
}

#[train_step]
pub fn acts_then_learns(net: &Net, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for x in data {
        update(opt, &net.forward(&step.input(x)).sum())?;
    }
    for x in data {
        let action = net.forward(&step.input(x)).sum().item()?;
        learn(net, opt, &[x * action])?;
    }
    Ok(())
}

/// Sums that no one means to learn through.
#[train_step]
pub fn baselines(
    net: &Net,
    teacher: &Net,
    opt: &mut Sgd,
    data: &[Tensor],
    rate: f32,
) -> Result<()> {
    let (mut base, mut slow, mut decayed, mut said) = (0.0_f32, 0.0_f32, 0.0_f32, 0.0_f32);
    let mut centre = Tensor::scalar(0.0);
    for x in data {
        let x = step.input(x);
        let reward = net.forward(&x).mean();
        let target = #[eval_step]
        {
            teacher.forward(&x)
        };
        let advantage = &reward - base;
        let mut gap = reward.clone();
        gap -= slow;
        let loss = &advantage * &gap + (&reward - decayed - said) * (&target - &centre).mean();
        update(opt, &loss)?;
        base += advantage * 0.1;
        let scaled = gap * rate;
        slow += scaled.mean();
        decayed *= 0.9;
        decayed += &reward * 0.1;
        centre += target.mean() * rate;
        let mut constant = reward.stop_grad();
        constant = constant * 0.5 + 1.0;
        said += &constant;
    }
    Ok(())
}

fn noted<'s>(loss: Var<'s>, total: &mut f32) -> Var<'s> {
    *total *= 0.5;
    loss
}

fn show(loss: &Var, total: f32) {
    println!("{loss} {total}");
}

/// A sum that is only near a loss, or whose name is another value's.
#[train_step]
pub fn beside_a_sum(w: &Param, opt: &mut Sgd, data: &[Tensor], rate: Option<f32>) -> Result<()> {
    let mut total = 0.0_f32;
    for x in data {
        let loss = step.param(w).mse(x);
        total += &loss;
        show(&loss, total);
        let both = [total, 1.0];
        let loss = noted(loss, &mut total) * both[1] * rate.map_or(1.0, |total| total * 2.0);
        let loss = loss
            * match rate {
                Some(total) => total + 1.0,
                None => 1.0,
            };
        let loss = loss
            * if let Some(total) = rate {
                total + 1.0
            } else {
                1.0
            };
        update(opt, &loss)?;
    }
    Ok(())
}

fn update_and_log(opt: &mut Sgd, loss: &Var) -> Result<()> {
    println!("{loss}");
    update(opt, loss)
}

fn compare(_: &Var, _: &Var) {}

#[train_step]
pub fn reports_after_update(net: &Net, opt: &mut Sgd, data: &[Tensor]) -> Result<()> {
    #[train_step]
    for x in data {
        let loss = net.forward(&step.input(x)).sum();
        update(opt, &loss)?;
        for weight in std::iter::once(&net.weight) {
            compare(&step.param(weight), &loss);
        }
    }
    for x in data {
        update_and_log(opt, &net.forward(&step.input(x)).sum())?;
    }
    Ok(())
}
