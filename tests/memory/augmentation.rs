//! A batch's random numbers are its own, whichever thread makes it.

use stepscope::{data::Loader, prelude::*};

use crate::common::{self, values, weights};

fn noise() -> Loader<Vec<f64>> {
    Loader::new(12, 2, |_| values(&Tensor::rand([3]))).shuffle(1)
}

/// Two epochs, with the loop's own draws between the batches. It sets the seed again partway.
fn run(seed: u64, loader: Loader<Vec<f64>>) -> (Vec<Vec<f64>>, Vec<Vec<f64>>) {
    Device::cpu().seed(seed);
    let batches = loader.cycle().take(12).enumerate();
    let with_own = batches.map(|(number, batch)| {
        if number == 7 {
            Device::cpu().seed(seed + 100);
        }
        (batch, values(&Tensor::rand([3])))
    });
    with_own.unzip()
}

#[test]
fn draws_do_not_depend_on_the_threads() {
    let _alone = common::alone();
    let (batches, own) = run(1, noise().workers(0));
    for loader in [noise(), noise().workers(3), noise().workers(2).prefetch(5)] {
        assert_eq!(run(1, loader), (batches.clone(), own.clone()));
    }
    assert_eq!(run(1, Loader::new(12, 2, |_| Vec::new())).1, own);

    let others = [run(2, noise()).0, run(1, noise().shuffle(2)).0];
    let mut all = [batches, own, others.concat()].concat();
    all.sort_by(|a, b| a.partial_cmp(b).unwrap());
    all.dedup();
    assert_eq!(all.len(), 48);
}

#[test]
fn a_batch_is_the_same_on_any_number_of_ranks() {
    let _alone = common::alone();
    let whole = Vec::from_iter(noise().cycle().take(12));
    for (rank, ranks) in [(1, 2), (0, 3), (2, 3)] {
        let own = Vec::from_iter(noise().shard(rank, ranks).cycle().take(12 / ranks));
        assert!(own.iter().eq(whole[rank..].iter().step_by(ranks)));
    }
}

#[test]
fn a_seed_set_for_a_batch_stays_in_it() {
    let _alone = common::alone();
    let seeded = Loader::new(12, 2, |rows| {
        Device::cpu().seed(rows[0] as u64);
        values(&Tensor::rand([3]))
    });
    let (batches, own) = run(1, seeded);
    assert_eq!(own, run(1, noise()).1);
    Device::cpu().seed(2);
    assert_eq!(batches[1], values(&Tensor::rand([3])));
}

#[test]
fn a_resumed_run_draws_what_the_unbroken_one_does() -> Result<()> {
    #[train_step]
    fn update(model: &nn::Linear, opt: &mut AdamW, x: &Tensor) -> Result<()> {
        opt.step(model.forward(&step.input(x)).dropout(0.3).mse(x).backward())
    }
    let _alone = common::alone();
    let start = |workers| {
        let model = nn::Linear::new(4, 4);
        let loader = Loader::new(10, 2, |rows| Tensor::randn([rows.len(), 4]));
        (AdamW::new(&model, 0.1), model, loader.workers(workers))
    };
    let ((mut opt, model, loader), mut saved) = (start(2), Vec::new());
    for x in loader.cycle().take(8) {
        update(&model, &mut opt, &x)?;
        saved.push(Checkpoint::new(&model, &opt).with("loader", loader.position()));
    }
    for (done, saved) in (1..).zip(saved) {
        Device::cpu().seed(done as u64);
        let (mut opt, resumed, mut loader) = start(done % 3);
        saved.restore(&resumed, &mut opt)?;
        loader.seek(saved.get("loader")?);
        for x in loader.cycle().take(8 - done) {
            update(&resumed, &mut opt, &x)?;
        }
        assert_eq!(weights(&resumed), weights(&model));
    }
    Ok(())
}
