//! State that one rank changes alone reaches all, or all are told.

use stepscope::prelude::*;

use crate::{
    common::{assert_close, values, weights},
    job::assert_fails,
    net::{self, Net, ROWS, assert_equal_everywhere, assert_matches, own_rows},
};

pub fn a_weight_changed_on_one_rank_is_refused(world: &World) -> Result<()> {
    #[train_step(call)]
    fn assign(net: &Net) {
        step.assign(&net.deeper.weight, step.param(&net.deeper.weight) * 0.5);
    }
    let other = Net::new(7, &world.device())?;
    let changes: [&dyn Fn(&Net); 5] = [
        &|net| net.deeper.weight.set(Tensor::zeros([12, 13])),
        &|net| net.deeper.load_state(other.deeper.state()).unwrap(),
        &|net| net.deeper.lerp_from(&other.deeper, 1e-3),
        &assign,
        &|net| net.train(&mut net::sgd(&net.deeper), 0..1, 0..4).unwrap(),
    ];
    let named = "`deeper.weight` on rank 1 differs from rank 0's";
    for (change, sharded) in changes.into_iter().zip([false, true].into_iter().cycle()) {
        let (net, mut opt) = net::replicated(world, sharded)?;
        net.train(&mut opt, 0..1, own_rows(world))?;
        if world.rank() == 1 {
            change(&net);
        }
        let before = weights(&net);
        let outcome = net.train(&mut opt, 1..2, own_rows(world));
        assert_fails(outcome, ErrorKind::Usage, named);
        assert_fails(world.barrier(), ErrorKind::Usage, named);
        assert_fails(world.mean(&Mean::new()), ErrorKind::Usage, named);
        assert_fails(world.once(|| panic!("it ran")), ErrorKind::Usage, named);
        assert_eq!(weights(&net), before);

        world.broadcast(&net)?;
        change(&net);
        net.train(&mut opt, 1..2, own_rows(world))?;
        assert_equal_everywhere(world, &net)?;
    }
    Ok(())
}

pub fn a_parameter_assigned_in_each_step_is_compared_there(world: &World) -> Result<()> {
    #[train_step]
    fn train(model: &(Param, Param), opt: &mut Sgd, code: usize) -> Result<()> {
        step.assign(&model.1, step.param(&model.1) + code);
        opt.step(step.param(&model.0).sum().backward())
    }
    let model = (
        Param::new(Tensor::zeros([1])),
        Param::new(Tensor::zeros([1])),
    );
    model.to(&world.device())?;
    let mut opt = Sgd::new(&model.0, 1.0);
    opt.replicate(&model, world)?;
    (0..3).try_for_each(|_| train(&model, &mut opt, 2))?;
    let outcome = train(&model, &mut opt, world.rank());
    assert_fails(outcome, ErrorKind::Usage, "`1` on rank 1 differs");
    assert_eq!(weights(&model), [-3.0, 6.0]);
    world.barrier()
}

pub fn a_model_without_its_optimizer_is_each_ranks_own(world: &World) -> Result<()> {
    let (net, opt) = net::replicated(world, false)?;
    // The same NaN on every rank is no difference.
    net.out.weight.set(Tensor::full([1, 12], f32::NAN));
    world.barrier()?;
    drop(opt);
    net::fill(&net, world.rank());
    world.barrier()?;
    let expected = Net::new(world.rank(), &world.device())?;
    assert_eq!(weights(&net), weights(&expected));
    Ok(())
}

pub fn what_once_restores_reaches_all(world: &World) -> Result<()> {
    let (alone, mut opt) = net::reference(world)?;
    alone.train(&mut opt, 0..2, 0..ROWS)?;
    let saved = Checkpoint::new(&alone, &opt);
    alone.train(&mut opt, 2..4, 0..ROWS)?;

    let (net, mut opt) = net::replicated(world, false)?;
    world.once(|| saved.restore(&net, &mut opt))?;
    net.train(&mut opt, 2..4, own_rows(world))?;
    assert_matches(world, &net, &alone)?;
    if world.rank() == 1 {
        let mut state = opt.state();
        state.insert("out.bias.momentum_buffer", Tensor::ones([1]));
        opt.load_state(state)?;
    }
    let named = "optimizer's state for `out.bias` on rank 1";
    assert_fails(world.barrier(), ErrorKind::Usage, named);
    drop(opt);

    let (net, mut opt) = net::replicated(world, true)?;
    let outcome = world.once(|| saved.restore(&net, &mut opt));
    assert_fails(outcome, ErrorKind::Usage, "load it on every rank");
    saved.restore(&net, &mut opt)?;
    net.train(&mut opt, 2..4, own_rows(world))?;
    assert_matches(world, &net, &alone).map(drop)
}

/// Rows whose statistics differ from rank to rank.
fn rows(rank: usize) -> Tensor {
    let values = (0..12).map(|i| (i * i % 7 + 3 * rank) as f32);
    Tensor::from_vec(values.collect(), [4, 3])
}

#[train_step]
fn fit(norm: &nn::BatchNorm, opt: &mut Sgd, x: &Tensor, steps: usize, reads: bool) -> Result<()> {
    for number in 0..steps {
        opt.step(norm.forward(&step.input(x)).mse(0.5).backward())?;
        if reads && number == 0 {
            step.param(&norm.bias).sum().item()?;
        } else if reads {
            step.buffer(&norm.running_mean).sum().item()?;
        }
    }
    Ok(())
}

#[train_step]
fn observe(norm: &nn::BatchNorm, x: &Tensor) {
    norm.forward(&step.input(x)).detach();
}

#[eval_step]
fn validate(norm: &nn::BatchNorm) -> Mean {
    let mut loss = Mean::new();
    loss += norm.forward(&step.input(rows(5))).mse(0.5).detach();
    loss
}

fn batch_norm(world: &World) -> Result<(nn::BatchNorm, Sgd)> {
    let norm = nn::BatchNorm::new(3);
    norm.to(&world.device())?;
    let opt = net::sgd(&norm);
    Ok((norm, opt))
}

fn statistics(norm: &nn::BatchNorm) -> Vec<f64> {
    weights(&[
        &norm.running_mean,
        &norm.running_var,
        &norm.num_batches_tracked,
    ])
}

pub fn an_update_leaves_the_statistics_equal(world: &World) -> Result<()> {
    // Rank `r` has `r + 3` batches, so each rank leads in its turn.
    let (expected, _) = batch_norm(world)?;
    for leader in [0, 0].into_iter().chain(0..world.size()) {
        observe(&expected, &rows(leader));
    }
    for replicate in [Sgd::replicate, Sgd::replicate_sharded] {
        let ((norm, mut opt), x) = (batch_norm(world)?, rows(world.rank()));
        replicate(&mut opt, &norm, world)?;
        fit(&norm, &mut opt, &x, 2, world.rank() == 1)?;
        let own = validate(&norm);
        assert_eq!(world.mean(&own)?, own.value()?);
        fit(&norm, &mut opt, &x, world.rank() + 1, false)?;
        assert_equal_everywhere(world, &norm)?;
        assert_close(&statistics(&norm), &statistics(&expected), 1e-6);
    }
    Ok(())
}

pub fn buffers_of_every_type_arrive_exactly(world: &World) -> Result<()> {
    #[train_step(call)]
    fn update(model: &(Param, Vec<Buffer>), opt: &mut Sgd, new: &[Tensor]) -> Result<()> {
        (model.1.iter().zip(new)).for_each(|(buffer, new)| step.assign(buffer, new));
        opt.step(step.param(&model.0).sum().backward())
    }
    let large = |rank: usize| vec![i64::MAX - rank as i64, i64::MIN + 1, (1 << 60) + 1];
    let tensors = |rank: usize| {
        let small = Tensor::from_vec(vec![rank as f64 + 1.1, rank as f64, 0.0], [3]);
        let types = [DType::F64, DType::Bf16, DType::I32, DType::U8, DType::Bool];
        let mut all = vec![Tensor::from_vec(large(rank), [3])];
        all.extend(types.map(|dtype| small.to_dtype(dtype)));
        all
    };
    let buffers = Vec::from_iter(tensors(9).iter().map(Buffer::new));
    let model = (Param::new(Tensor::ones([2])), buffers);
    model.to(&world.device())?;
    let mut opt = net::sgd(&model);
    opt.replicate(&model, world)?;
    update(&model, &mut opt, &tensors(world.rank()))?;
    assert_eq!(model.1[0].snapshot().to_vec::<i64>()?, large(0));
    for (buffer, expected) in model.1.iter().zip(tensors(0)) {
        assert_eq!(values(&buffer.snapshot()), values(&expected));
    }
    // These differ by less than an f64 can tell.
    model.1[0].set(&tensors(world.rank() + 1)[0]);
    world.barrier()?;
    assert_eq!(model.1[0].snapshot().to_vec::<i64>()?, large(1));
    Ok(())
}

pub fn a_mean_over_different_statistics_is_refused(world: &World) -> Result<()> {
    let ((norm, mut opt), (expected, _)) = (batch_norm(world)?, batch_norm(world)?);
    opt.replicate(&norm, world)?;
    // A training loss may be reported between updates.
    observe(&norm, &rows(world.rank()));
    observe(&expected, &rows(0));
    world.mean(&validate(&expected))?;
    assert_eq!(statistics(&norm), statistics(&expected));

    observe(&norm, &rows(world.rank()));
    observe(&expected, &rows(0));
    let (mixed, named) = (validate(&norm), "used `running_mean` while it differed");
    assert_fails(world.mean(&mixed), ErrorKind::Usage, named);
    world.barrier()?;
    assert_fails(world.mean(&mixed), ErrorKind::Usage, named);
    assert_eq!(world.mean(&validate(&norm))?, validate(&expected).value()?);
    Ok(())
}

pub fn a_cache_that_eval_steps_fill_is_not_refused(world: &World) -> Result<()> {
    #[eval_step]
    fn generate(cache: &Buffer, rank: usize) -> Mean {
        let mut mean = Mean::new();
        for _ in 0..2 {
            step.assign(cache, step.buffer(cache) + rank as f32);
            mean += step.buffer(cache);
        }
        mean
    }
    let model = (
        Param::new(Tensor::ones([2])),
        Buffer::new(Tensor::zeros([2])),
    );
    model.to(&world.device())?;
    let mut opt = net::sgd(&model);
    opt.replicate(&model, world)?;
    let mean = world.mean(&generate(&model.1, world.rank()))?;
    assert_eq!(mean, 0.75 * (world.size() - 1) as f32);
    Ok(())
}
