//! Ranks that keep in step train as one rank would on all their data.

use std::sync::Mutex;

use stepscope::prelude::*;

use crate::{
    common::weights,
    job::assert_fails,
    net::{self, Net, ROWS, assert_equal_everywhere, assert_matches, batch, own_rows},
};

pub fn sgd_matches_one_rank_on_the_whole_batch(world: &World) -> Result<()> {
    let (alone, mut opt) = net::reference(world)?;
    let start = weights(&alone);
    alone.train(&mut opt, 0..20, 0..ROWS)?;
    assert!(net::distance(&start, &weights(&alone)) > 0.05);
    for sharded in [false, true] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        assert_eq!(weights(&net), start);
        net.train(&mut opt, 0..20, own_rows(world))?;
        let distance = assert_matches(world, &net, &alone)?;
        println!("sharded {sharded}: {distance:e} from one rank");
    }
    Ok(())
}

pub fn clipped_adamw_matches_one_rank(world: &World) -> Result<()> {
    let alone = Net::new(0, &world.device())?;
    alone.train(&mut net::adamw(&alone), 0..6, 0..ROWS)?;
    for replicate in [AdamW::replicate, AdamW::replicate_sharded] {
        let net = Net::new(world.rank(), &world.device())?;
        let mut opt = net::adamw(&net);
        replicate(&mut opt, &net, world)?;
        net.train(&mut opt, 0..6, own_rows(world))?;
        assert_matches(world, &net, &alone)?;
    }
    Ok(())
}

/// A reduction of gradients, from the library's log.
struct Reduction {
    bytes: usize,
    /// Where it starts among its program's kernels.
    position: usize,
    /// Whether the device waited for collectives between the last reduction and this one.
    follows_a_wait: bool,
}

fn reductions(work: impl FnOnce() -> Result<()>) -> Result<Vec<Reduction>> {
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    struct Recorder;
    impl log::Log for Recorder {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            LINES.lock().unwrap().push(record.args().to_string());
        }

        fn flush(&self) {}
    }
    let _ = log::set_logger(&Recorder);
    log::set_max_level(log::LevelFilter::Trace);
    work()?;
    log::set_max_level(log::LevelFilter::Off);
    let (mut found, mut waited) = (Vec::new(), false);
    for line in LINES.lock().unwrap().drain(..) {
        waited |= line.starts_with("waiting");
        if line.starts_with("starting Mean") {
            let numbers = Vec::from_iter(line.split(' ').flat_map(str::parse));
            found.push(Reduction {
                bytes: numbers[0],
                position: numbers[2],
                follows_a_wait: std::mem::take(&mut waited),
            });
        }
    }
    Ok(found)
}

/// Checks that `found` reduces each weight once, in buckets with other kernels between them.
#[track_caller]
fn assert_overlapped(found: &[Reduction]) {
    let sizes = Vec::from_iter(found.iter().map(|reduction| reduction.bytes / 4));
    assert_eq!(sizes, [12 + 12 + 1, 13 * 12, 13, 7 * 13, 11 * 7]);
    assert!(found[1..].iter().all(|reduction| !reduction.follows_a_wait));
    assert!(found[4].position >= found[0].position + 4 + 4);
}

pub fn buckets_start_during_the_backward_pass(world: &World) -> Result<()> {
    for sharded in [false, true] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        assert_overlapped(&reductions(|| net.train(&mut opt, 0..1, own_rows(world)))?);
    }
    Ok(())
}

pub fn a_window_is_reduced_once_by_its_weights(world: &World) -> Result<()> {
    // Rank `r` has `r + 1` rows, which it takes one at a time.
    #[train_step]
    fn window(net: &Net, opt: &mut Sgd, number: usize, rank: usize) -> Result<()> {
        let (first, mut sum) = (rank * (rank + 1) / 2, GradSum::new());
        for row in first..=first + rank {
            sum.add(net.loss(step, &batch(number, row..row + 1)).backward(), 1)?;
            if row == first + rank {
                opt.step(sum.take(step))?;
            }
        }
        Ok(())
    }
    let (alone, mut opt) = net::reference(world)?;
    alone.train(&mut opt, 0..3, 0..world.size() * (world.size() + 1) / 2)?;
    for sharded in [false, true] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        for number in 0..3 {
            assert_overlapped(&reductions(|| {
                window(&net, &mut opt, number, world.rank())
            })?);
        }
        assert_matches(world, &net, &alone)?;
    }
    Ok(())
}

pub fn ranks_may_lack_gradients(world: &World) -> Result<()> {
    // Each rank has a head of its own, and the last head has no rank.
    #[train_step]
    fn train(model: &(Net, Vec<Param>), opt: &mut AdamW, ranks: &[usize]) -> Result<()> {
        for number in 0..3 {
            let loss = |rank: &usize| {
                let loss = model.0.loss(step, &batch(number, *rank..rank + 2));
                loss * step.param(&model.1[*rank]).sum() / ranks.len() as f64
            };
            let total = ranks.iter().map(loss).reduce(|a, b| a + b).unwrap();
            opt.step(total.backward())?;
        }
        Ok(())
    }
    let model = || -> Result<_> {
        let heads = Vec::from_iter((0..=world.size()).map(|_| Param::new(Tensor::ones([5]))));
        heads.to(&world.device())?;
        Ok((Net::new(0, &world.device())?, heads))
    };
    let optimizer = |model: &_| AdamW::new(model, 0.01).eps(1e-3).weight_decay(0.5);
    let alone = model()?;
    train(
        &alone,
        &mut optimizer(&alone),
        &Vec::from_iter(0..world.size()),
    )?;
    for replicate in [AdamW::replicate, AdamW::replicate_sharded] {
        let model = model()?;
        let mut opt = optimizer(&model);
        replicate(&mut opt, &model, world)?;
        train(&model, &mut opt, &[world.rank()])?;
        assert_matches(world, &model, &alone)?;
        assert_eq!(weights(&model.1[world.size()]), [1.0; 5]);
    }
    Ok(())
}

/// On a GPU, rank 0 replays its step while the others launch theirs.
pub fn ranks_may_differ_in_shapes_and_reads(world: &World) -> Result<()> {
    #[train_step]
    fn train(net: &Net, opt: &mut Sgd, rank: usize) -> Result<()> {
        for number in 0..8 {
            let loss = net.loss(step, &batch(number, 0..2 + rank * number));
            if rank == 1 && number % 3 == 0 {
                loss.item()?;
            }
            opt.step(loss.backward())?;
            if rank == 1 && number % 3 == 1 {
                step.param(&net.out.weight).sum().item()?;
            }
        }
        Ok(())
    }
    world.device().set_precision(Precision::Bf16);
    let mut results = Vec::new();
    for sharded in [false, true] {
        let (net, mut opt) = net::replicated(world, sharded)?;
        train(&net, &mut opt, world.rank())?;
        assert_equal_everywhere(world, &net)?;
        results.push(weights(&net));
    }
    world.device().set_precision(Precision::F32);
    assert!(net::distance(&results[1], &results[0]) < 1e-3);
    Ok(())
}

pub fn means_and_first_buffers(world: &World) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut mean = Mean::new();
    assert_fails(world.mean(&mean), ErrorKind::Usage, "empty on every rank");
    // Rank 0 adds nothing.
    mean.add(Tensor::scalar(rank as f32).to(&world.device())?, rank);
    assert_eq!(world.mean(&mean)?, (2 * size - 1) as f32 / 3.0);

    let statistics = Buffer::new(Tensor::full([3], rank as f32).to(&world.device())?);
    let model = (Net::new(rank, &world.device())?, statistics);
    net::sgd(&model).replicate(&model, world)?;
    assert_eq!(weights(&model.1), [0.0; 3]);
    Ok(())
}
