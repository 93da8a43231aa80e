//! Which random numbers the ranks share.

use stepscope::{data::Loader, prelude::*};

use crate::{
    common::{values, weights},
    job::{Job, Place, is_rank, shared_file, succeed},
    net,
};

fn draw() -> Vec<f64> {
    values(&Tensor::rand([4]))
}

fn is_rank_0s(world: &World, own: &[f64]) -> Result<bool> {
    let first = Param::new(Tensor::from_slice(own, [own.len()]).to(&world.device())?);
    world.broadcast(&first)?;
    Ok(own == weights(&first))
}

#[eval_step]
fn draw_in_a_step() -> Vec<f64> {
    values(&step.rand([4]).detach())
}

pub fn draws_agree_from_a_seed_until_a_step(world: &World) -> Result<()> {
    let _replicated = net::replicated(world, false)?;
    let noise = |loader: Loader<Vec<f64>>| loader.iter().next().unwrap();
    for _ in 0..2 {
        world.device().seed(5);
        assert!(is_rank_0s(world, &draw())?);
        world
            .device()
            .plan(|| Ok::<_, Error>(draw_in_a_step()))
            .unwrap();
        assert!(is_rank_0s(world, &draw())?);
        let unsharded = noise(Loader::new(4, 2, |_| draw()));
        for own in [unsharded, draw_in_a_step(), draw()] {
            assert_eq!(is_rank_0s(world, &own)?, world.rank() == 0);
        }
    }
    Ok(())
}

pub fn every_rank_resumes_its_own_draws(world: &World) -> Result<()> {
    let path = shared_file("draws.checkpoint");
    let (net, mut opt) = net::replicated(world, false)?;
    // The ranks may be alike or apart, and differ in their seeds and in how much they have drawn.
    for (seed, steps) in [(3, 0), (3, 1 + world.rank()), (world.rank() as u64, 1)] {
        world.device().seed(seed);
        (0..steps).for_each(|_| drop(draw_in_a_step()));
        world.once(|| Checkpoint::new(&net, &opt).save(&path))?;
        let unbroken = [draw(), draw_in_a_step()];

        world.device().seed(99);
        Checkpoint::load(&path)?.restore(&net, &mut opt)?;
        assert_eq!([draw(), draw_in_a_step()], unbroken);
        world.once(|| Checkpoint::load(&path)?.restore(&net, &mut opt))?;
        assert_eq!([draw(), draw_in_a_step()], unbroken);

        let (net, mut opt) = net::reference(world)?;
        if world.rank() == 0 {
            Checkpoint::load(&path)?.restore(&net, &mut opt)?;
        }
        opt.replicate(&net, world)?;
        assert_eq!([draw(), draw_in_a_step()], unbroken);
    }
    world.once(|| Ok(std::fs::remove_file(&path)?))
}

#[test]
fn jobs_without_a_seed_differ_but_their_ranks_agree() {
    let name = "seeds::jobs_without_a_seed_differ_but_their_ranks_agree";
    if is_rank() {
        let _world = Job::new(name, Place::Cpu).join().unwrap();
        return println!("<{:?}>", draw());
    }
    let drawn = |output: &String| output.split(['<', '>']).nth(1).unwrap().to_owned();
    let [first, second] = [(); 2].map(|()| {
        let outputs = succeed(Job::new(name, Place::Cpu).start_all(2));
        Vec::from_iter(outputs.iter().map(drawn))
    });
    assert_eq!((&first[0], &second[0]), (&first[1], &second[1]));
    assert_ne!(first[0], second[0]);
}
