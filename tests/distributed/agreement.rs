//! Whatever happens on one rank, all make the same updates.

use std::panic::{AssertUnwindSafe, catch_unwind};

use stepscope::prelude::*;

use crate::{
    common::weights,
    job::assert_fails,
    net::{self, Net, ROWS, TOKENS, assert_equal_everywhere, assert_matches, batch, own_rows},
};

fn is_last(world: &World) -> bool {
    world.rank() + 1 == world.size()
}

/// Runs `mishap` as the step between batches 1 and 2, and checks that it leaves no trace.
fn survive(world: &World, mishap: impl Fn(&Net, &mut Sgd)) -> Result<()> {
    let (alone, mut opt) = net::reference(world)?;
    alone.train(&mut opt, 0..4, 0..ROWS)?;
    for replicate in [Sgd::replicate, Sgd::replicate_sharded] {
        let net = Net::new(world.rank(), &world.device())?;
        let mut opt = net::sgd(&net);
        replicate(&mut opt, &net, world)?;
        net.train(&mut opt, 0..2, own_rows(world))?;
        let before = weights(&net);
        mishap(&net, &mut opt);
        assert_eq!(weights(&net), before);
        net.train(&mut opt, 2..4, own_rows(world))?;
        assert_matches(world, &net, &alone)?;
    }
    Ok(())
}

pub fn uneven_batches_are_all_used(world: &World) -> Result<()> {
    // Rank `r` has `r + 1` batches, so rank 0 is the first to run out.
    let (alone, mut opt) = net::reference(world)?;
    for number in 0..world.size() {
        alone.train(
            &mut opt,
            number..number + 1,
            number * ROWS / world.size()..ROWS,
        )?;
    }
    for sharded in [false, true] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        net.train(&mut opt, 0..world.rank() + 1, own_rows(world))?;
        assert_matches(world, &net, &alone)?;
    }
    Ok(())
}

pub fn a_skipped_batch_keeps_the_rate_equal(world: &World) -> Result<()> {
    #[train_step]
    fn train(world: &World, net: &Net, opt: &mut Sgd) -> Result<f32> {
        let mut total = Mean::new();
        for number in 0..5 {
            opt.set_lr(0.1 / (number + 1) as f64);
            let loss = net.loss(step, &batch(number, own_rows(world)));
            if number == 1 && is_last(world) {
                continue;
            }
            opt.step(loss.backward())?;
            total += &loss;
        }
        world.mean(&total)
    }
    for sharded in [false, true] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        assert!(train(world, &net, &mut opt)? > 0.0);
        assert_equal_everywhere(world, &net)?;
        assert_eq!(opt.state()["out.bias.step"].item()?, 5.0);
        world.barrier()?;
    }
    Ok(())
}

pub fn two_optimizers_out_of_step(world: &World) -> Result<()> {
    #[train_step]
    fn train(world: &World, nets: [&Net; 2], opts: [&mut Sgd; 2]) -> Result<()> {
        for number in 0..3 {
            let batch = batch(number, own_rows(world));
            if !(number == 1 && is_last(world)) {
                opts[0].step(nets[0].loss(step, &batch).backward())?;
            }
            let both = nets[0].loss(step, &batch) * nets[1].loss(step, &batch);
            opts[1].step(both.backward())?;
        }
        Ok(())
    }
    let (first, mut first_opt) = net::replicated(world, false)?;
    let (second, mut second_opt) = net::replicated(world, true)?;
    train(world, [&first, &second], [&mut first_opt, &mut second_opt])?;
    assert_equal_everywhere(world, &(first, second))?;
    for opt in [first_opt, second_opt] {
        assert_eq!(opt.state()["out.bias.step"].item()?, 3.0);
        world.barrier()?;
    }
    Ok(())
}

pub fn one_rank_out_of_memory_fails_the_step_for_all(world: &World) -> Result<()> {
    survive(world, |net, opt| {
        let device = world.device();
        let rows = if is_last(world) { 0..1 << 19 } else { 0..4 };
        let batch = batch(9, rows);
        device.set_memory_limit(Some(device.memory().reserved + (8 << 20)));
        // A sort needs all its rows at once, so no tiling makes this fit.
        let outcome = update(net, opt, &batch, |tokens| tokens.sort(0, false).0);
        device.set_memory_limit(None);
        let part = match is_last(world) {
            true => "out of memory on".to_owned(),
            false => format!("on rank {}: out of memory on", world.size() - 1),
        };
        assert_fails(outcome, ErrorKind::OutOfMemory, &part);
    })
}

#[train_step]
fn update(
    net: &Net,
    opt: &mut Sgd,
    batch: &net::Batch,
    change: impl for<'s> Fn(Var<'s>) -> Var<'s>,
) -> Result<()> {
    let loss = net
        .predict(&change(step.input(&batch.tokens)))
        .mse(&batch.targets);
    opt.step(loss.backward())?;
    step.flush()
}

pub fn a_bad_index_cancels_the_update_for_all(world: &World) -> Result<()> {
    let shift = if is_last(world) { TOKENS as i64 } else { 0 };
    // Found on the host, before anything runs.
    survive(world, |net, opt| {
        let mut batch = batch(9, 0..4);
        batch.tokens = &batch.tokens + shift;
        let outcome = update(net, opt, &batch, |tokens| tokens);
        assert_fails(outcome, ErrorKind::BadIndex, "out of range");
    })?;
    // Found by the device, when the other ranks have already started.
    survive(world, |net, opt| {
        let outcome = update(net, opt, &batch(9, 0..4), |tokens| tokens + shift);
        assert_fails(outcome, ErrorKind::BadIndex, "out of range");
    })
}

pub fn a_non_finite_gradient_is_skipped_by_all(world: &World) -> Result<()> {
    // Only one element is spoilt, so with sharding only one rank's share is.
    #[train_step]
    fn spoilt(net: &Net, opt: &mut Sgd, factor: f32) -> Result<()> {
        let extra = step.param(net.out.bias.as_ref().unwrap()).sum() * factor;
        opt.step((net.loss(step, &batch(9, 0..4)) + extra).backward())
    }
    for replicate in [Sgd::replicate, Sgd::replicate_sharded] {
        let net = Net::new(0, &world.device())?;
        let mut opt = net::sgd(&net).skip_non_finite();
        replicate(&mut opt, &net, world)?;
        let before = weights(&net);
        for bad in [f32::NAN, f32::INFINITY] {
            spoilt(&net, &mut opt, if world.rank() == 0 { bad } else { 1.0 })?;
            assert_eq!(weights(&net), before);
        }
        spoilt(&net, &mut opt, 1.0)?;
        assert_ne!(weights(&net), before);
        assert_eq!(opt.skipped()?, 2);
        assert_equal_everywhere(world, &net)?;

        let (mut strict, before) = (net::sgd(&net), weights(&net));
        replicate(&mut strict, &net, world)?;
        let outcome = spoilt(
            &net,
            &mut strict,
            if world.rank() == 0 { f32::NAN } else { 1.0 },
        );
        assert_fails(
            outcome.and(world.device().synchronize()),
            ErrorKind::Nan,
            "not finite",
        );
        assert_eq!(weights(&net), before);
    }
    Ok(())
}

pub fn a_panic_fails_the_step_for_all(world: &World) -> Result<()> {
    #[train_step]
    fn doomed(net: &Net, opt: &mut Sgd, panics: bool) -> Result<()> {
        opt.step(net.loss(step, &batch(9, 0..4)).backward())?;
        assert!(!panics, "this panic is part of the test");
        Ok(())
    }
    survive(world, |net, opt| {
        match catch_unwind(AssertUnwindSafe(|| doomed(net, opt, is_last(world)))) {
            Ok(outcome) => assert_fails(outcome, ErrorKind::Usage, "panicked"),
            Err(_) => assert!(is_last(world)),
        }
    })
}

pub fn ranks_that_disagree_are_told(world: &World) -> Result<()> {
    let (is_first, device) = (world.rank() == 0, world.device());
    let outcome = match is_first {
        true => world.barrier(),
        false => world.mean(&Mean::new()).map(drop),
    };
    assert_fails(
        outcome,
        ErrorKind::Usage,
        "rank 0 is in `barrier`, but rank 1 is in `mean`",
    );

    let layer = nn::Linear::new(3, if is_first { 2 } else { 4 });
    layer.to(&device)?;
    let outcome = net::sgd(&layer).replicate(&layer, world);
    assert_fails(outcome, ErrorKind::Usage, "the model of rank 1 differs");

    let net = Net::new(0, &device)?;
    let outcome = Sgd::new(&net, 0.1)
        .momentum(if is_first { 0.0 } else { 0.9 })
        .replicate(&net, world);
    assert_fails(outcome, ErrorKind::Usage, "the optimizer of rank 1 differs");

    let (net, mut opt) = net::replicated(world, false)?;
    assert_fails(
        opt.replicate(&net, world),
        ErrorKind::Usage,
        "already replicated",
    );
    let other = Net::new(0, &device)?;
    assert_fails(
        other.train(&mut opt, 0..1, 0..4),
        ErrorKind::Usage,
        "would change nothing",
    );

    let mut runs = 0;
    let outcome = world.once(|| {
        runs += 1;
        Err(std::io::Error::other("the disk is full").into())
    });
    assert_fails(outcome, ErrorKind::Io, "the disk is full");
    assert_eq!(runs, usize::from(is_first));

    // None of that has cost the job.
    net.train(&mut opt, 0..1, own_rows(world))?;
    assert_equal_everywhere(world, &net)
}

pub fn a_plan_needs_no_other_rank(world: &World) -> Result<()> {
    survive(world, |net, opt| {
        if is_last(world) {
            let plan = world
                .device()
                .plan(|| net.train(opt, 0..2, 0..4).and(world.barrier()));
            plan.unwrap();
        }
    })
}
