//! Sharded optimizer state.

use stepscope::prelude::*;

use crate::{
    common::values,
    net::{self, Net, ROWS, assert_matches, own_rows},
};

pub fn each_rank_keeps_a_share(world: &World) -> Result<()> {
    const BYTES: usize = 1_200_000;
    #[train_step]
    fn shrink(weight: &Param, opt: &mut AdamW) -> Result<()> {
        opt.step(step.param(weight).sqr().sum().backward())
    }
    let device = world.device();
    let weight = Param::new(Tensor::ones([BYTES / 4]).to(&device)?);
    let mut opt = AdamW::new(&weight, 0.1);
    let before = device.memory().allocated;
    opt.replicate_sharded(&weight, world)?;
    shrink(&weight, &mut opt)?;
    let (grown, share) = (device.memory().allocated - before, 2 * BYTES / world.size());
    assert!((share..share + BYTES / 100).contains(&grown), "{grown}");
    Ok(())
}

#[track_caller]
fn assert_same_state(actual: &State, expected: &State) {
    let layout = |state: &State| {
        Vec::from_iter(
            state
                .iter()
                .map(|(name, one)| (name.clone(), one.shape().to_vec())),
        )
    };
    assert_eq!(layout(actual), layout(expected));
    for (name, tensor) in expected {
        let distance = net::distance(&values(&actual[name]), &values(tensor));
        assert!(distance < 1e-4, "{name} is {distance:e} apart");
    }
}

pub fn state_is_whole_whoever_asks(world: &World) -> Result<()> {
    let (alone, mut expected) = net::reference(world)?;
    let (net, mut opt) = net::replicated(world, true)?;
    assert_eq!(
        values(&opt.state()["out.weight.momentum_buffer"]),
        [0.0; 12]
    );
    // One rank asks while the others have gone on to their next update, and then all ask.
    for (number, asks) in [(0, world.rank() == 1), (1, true)] {
        alone.train(&mut expected, number..number + 1, 0..ROWS)?;
        net.train(&mut opt, number..number + 1, own_rows(world))?;
        if asks {
            assert_same_state(&opt.state(), &expected.state());
        }
    }
    assert_matches(world, &net, &alone).map(drop)
}

pub fn state_moves_between_layouts(world: &World) -> Result<()> {
    let alone = Net::new(0, &world.device())?;
    let mut expected = net::adamw(&alone);
    alone.train(&mut expected, 0..2, 0..ROWS)?;
    let saved = Checkpoint::new(&alone, &expected);
    alone.train(&mut expected, 2..4, 0..ROWS)?;
    for restores_first in [true, false] {
        let net = Net::new(1, &world.device())?;
        let mut opt = net::adamw(&net);
        // Before `replicate`, only rank 0 needs the checkpoint.
        if restores_first && world.rank() == 0 {
            saved.restore(&net, &mut opt)?;
        }
        opt.replicate_sharded(&net, world)?;
        if !restores_first {
            saved.restore(&net, &mut opt)?;
        }
        net.train(&mut opt, 2..4, own_rows(world))?;
        assert_same_state(&opt.state(), &expected.state());
        assert_matches(world, &net, &alone)?;
    }
    Ok(())
}
