//! A gradient norm is that of the update which the ranks make.

use std::ops::Range;

use stepscope::prelude::*;

use crate::{
    common::{assert_close, weights},
    job::assert_fails,
    net::{self, Net, ROWS, TOKENS, assert_matches, batch, own_rows},
};

/// The norms of the steps, if it `asks` for them.
#[train_step]
fn train(
    net: &Net,
    opt: &mut Sgd,
    steps: usize,
    rows: Range<usize>,
    asks: bool,
) -> Result<Vec<f64>> {
    let mut norms = Vec::new();
    for number in 0..steps {
        let grads = net.loss(step, &batch(number, rows.clone())).backward();
        let norm = asks.then(|| grads.norm());
        opt.step(grads)?;
        if let Some(norm) = norm {
            norms.push(f64::from(norm.item()?));
        }
    }
    Ok(norms)
}

pub fn the_norm_is_the_whole_batchs_whoever_asks(world: &World) -> Result<()> {
    let (alone, mut opt) = net::reference(world)?;
    let expected = train(&alone, &mut opt, 3, 0..ROWS, true)?;
    for (sharded, asks) in [(false, true), (true, true), (false, world.rank() == 1)] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        let norms = train(&net, &mut opt, 3, own_rows(world), asks)?;
        assert_close(&norms, if asks { &expected } else { &[] }, 1e-5);
        assert_matches(world, &net, &alone)?;
    }
    Ok(())
}

pub fn ranks_without_a_batch_add_nothing_to_the_norm(world: &World) -> Result<()> {
    let (alone, mut opt) = net::reference(world)?;
    let expected = train(&alone, &mut opt, 2, 0..ROWS, true)?;
    let (net, mut opt) = net::replicated(world, false)?;
    if world.rank() == 1 {
        assert_close(&train(&net, &mut opt, 2, 0..ROWS, true)?, &expected, 1e-5);
    }
    assert_matches(world, &net, &alone).map(drop)
}

pub fn gradients_with_history_are_the_ranks_own(world: &World) -> Result<()> {
    #[train_step]
    fn norm(net: &Net, rows: Range<usize>) -> Result<f32> {
        net.loss(step, &batch(0, rows)).grads(net).norm().item()
    }
    let expected = norm(&net::reference(world)?.0, own_rows(world))?;
    let (net, _opt) = net::replicated(world, false)?;
    assert_eq!(norm(&net, own_rows(world))?, expected);
    world.barrier()
}

pub fn a_windows_norm_follows_its_weights(world: &World) -> Result<()> {
    #[train_step(call)]
    fn norm(net: &Net, rows: Range<usize>) -> Result<f64> {
        let mut sum = GradSum::new();
        sum.add(
            net.loss(step, &batch(0, rows.clone())).backward(),
            rows.len(),
        )?;
        Ok(sum.take(step).norm().item()?.into())
    }
    let rows_before = |rank: usize| rank * (rank + 1) / 2;
    let expected = norm(&net::reference(world)?.0, 0..rows_before(world.size()))?;
    let (net, _opt) = net::replicated(world, false)?;
    let rows = rows_before(world.rank())..rows_before(world.rank() + 1);
    assert_close(&[norm(&net, rows)?], &[expected], 1e-5);
    world.barrier()
}

pub fn a_failure_before_the_norm_fails_the_step_for_all(world: &World) -> Result<()> {
    #[train_step]
    fn update(net: &Net, opt: &mut Sgd, batch: &net::Batch) -> Result<f32> {
        let grads = net.loss(step, batch).backward();
        let norm = grads.norm();
        opt.step(grads)?;
        norm.item()
    }
    let (alone, mut opt) = net::reference(world)?;
    alone.train(&mut opt, 0..1, 0..ROWS)?;
    let (net, mut opt) = net::replicated(world, false)?;
    let (before, mut bad) = (weights(&net), batch(0, 0..4));
    bad.tokens = &bad.tokens + (TOKENS * usize::from(world.rank() == 1)) as i64;
    assert_fails(
        update(&net, &mut opt, &bad),
        ErrorKind::BadIndex,
        "out of range",
    );
    assert_eq!(weights(&net), before);
    update(&net, &mut opt, &batch(0, own_rows(world)))?;
    assert_matches(world, &net, &alone).map(drop)
}
