//! Files that release 0.1.0 wrote. They are never written again: every later release must read them.

use stepscope::{Plateau, prelude::*};

use crate::{
    common::{alone, assert_close, values, weights},
    support::*,
};

/// Where that release's run ended, after going on from `v1-groups.checkpoint`.
const ENDED_AT: [f64; 8] = [
    0.2132788,
    -0.25563774,
    0.94804645,
    -0.044629887,
    -0.17517148,
    -0.028150775,
    0.7969031,
    -0.67098624,
];

#[test]
fn version_1_still_loads() -> Result<()> {
    let _alone = alone();
    let path = fixture("v1.checkpoint");
    Device::cpu().seed(7);
    let second_draw = [(); 2].map(|()| values(&Tensor::rand([4])))[1].clone();

    let weight = Param::new(Tensor::zeros([2]));
    let (saved, mut opt) = (Checkpoint::load(&path)?, AdamW::new(&weight, 1.0));
    saved.restore(&weight, &mut opt)?;
    assert_eq!(values(&Tensor::rand([4])), second_draw);
    assert_eq!((weights(&weight), opt.lr()), (vec![0.75, -1.75], 0.25));
    assert_eq!(values(&opt.state()["param.exp_avg"]), [1.0, -2.0]);
    assert_eq!(values(&opt.state()["param.exp_avg_sq"]), [1.0, 4.0]);
    assert_eq!(values(&opt.state()["param.step"]), [1.0]);
    assert_eq!(
        (saved.get::<usize>("step")?, saved.get::<f32>("best")?),
        (1, 0.1)
    );
    assert_eq!(saved.state("average")?["param"].item()?, 3.0);

    let model_only = Param::new(Tensor::zeros([2]));
    model_only.load(&path)?;
    assert_eq!(weights(&model_only), [0.75, -1.75]);
    Ok(())
}

#[test]
fn a_run_goes_on_from_version_1_with_the_settings_that_it_is_built_with() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    let (old, copy) = (fixture("v1-groups.checkpoint"), folder.path().join("copy"));
    Checkpoint::load(&old)?.save(&copy)?;
    for path in [old, copy] {
        let (saved, model) = (Checkpoint::load(path)?, nn::Linear::new(3, 2));
        let (mut opt, mut sgd) = (tuned(&model), Sgd::new(&model, 1.0).nesterov(0.5));
        let mut plateau = Plateau::minimize();
        opt.set_lr(1.0);
        saved.restore(&model, &mut opt)?;
        sgd.load_state(saved.state("second/sgd")?)?;
        plateau.load_state(saved.state("plateau")?)?;
        fit(&model, &mut opt, 3)?;
        fit(&model, &mut sgd, 2)?;
        assert_close(&weights(&model), &ENDED_AT, 1e-5);
        assert_eq!(values(&plateau.state()["best"]), [1.5]);
        assert_eq!(values(&plateau.state()["num_bad_epochs"]), [1.0]);
        assert_eq!(saved.get::<usize>("step")?, 3);
    }
    Ok(())
}

#[test]
fn weights_with_no_checksums_still_load() -> Result<()> {
    let _alone = alone();
    for name in ["v1.safetensors", "v1-shards"] {
        let model = nn::Linear::new(3, 2);
        model.load(fixture(name))?;
        assert_close(&weights(&model), &ENDED_AT, 1e-7);
    }
    Ok(())
}
