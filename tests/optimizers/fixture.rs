//! The weights, losses and optimizers that `reference.py` also uses, and what PyTorch made of them.

use std::{collections::BTreeMap, ops::Range};

use stepscope::prelude::*;

use crate::common::values;

pub const STEPS: usize = 6;

pub type Make = fn(&[Param]) -> Box<dyn Optimizer>;

/// Clips, and gives the first parameter a group of its own.
macro_rules! set {
    ($opt:expr) => {{
        let own = Group::new().lr_scale(2).weight_decay(0);
        Box::new($opt.clip_norm(1).group(|name, _| name == "0", own))
    }};
}

/// Each rule's defaults come first, and then its other settings.
pub const CASES: &[(&str, Make)] = &[
    ("sgd", |p| Box::new(Sgd::new(p, 0.05))),
    ("sgd_momentum", |p| {
        Box::new(Sgd::new(p, 0.05).momentum(0.9).weight_decay(0.1))
    }),
    ("sgd_nesterov", |p| {
        Box::new(Sgd::new(p, 0.05).nesterov(0.8))
    }),
    ("adam", |p| Box::new(Adam::new(p, 0.05))),
    ("adam_set", |p| {
        set!(
            Adam::new(p, 0.05)
                .betas(0.5, 0.9)
                .eps(0.01)
                .weight_decay(0.1)
        )
    }),
    ("adamw", |p| Box::new(AdamW::new(p, 0.05))),
    ("adamw_set", |p| {
        set!(
            AdamW::new(p, 0.05)
                .betas(0.5, 0.9)
                .eps(0.01)
                .weight_decay(0.1)
        )
    }),
    ("rms_prop", |p| Box::new(RmsProp::new(p, 0.05))),
    ("rms_prop_momentum", |p| {
        Box::new(RmsProp::new(p, 0.05).momentum(0.5))
    }),
    ("rms_prop_set", |p| {
        let opt = RmsProp::new(p, 0.05).alpha(0.8).eps(0.01).momentum(0.5);
        set!(opt.centered().weight_decay(0.1))
    }),
    ("adafactor", |p| Box::new(Adafactor::new(p, 0.05))),
    ("adafactor_set", |p| {
        let opt = Adafactor::new(p, 0.05).beta2_decay(-0.5).eps1(0.05);
        set!(opt.eps2(0.55).d(1.1).weight_decay(0.1))
    }),
    ("muon", |p| Box::new(Muon::new(p, 0.05))),
    ("muon_set", |p| {
        let opt = Muon::new(p, 0.05).momentum(0.5).without_nesterov();
        let opt = opt.ns_coefficients(1.875, -1.25, 0.375).ns_steps(2);
        set!(opt.eps(0.4).match_rms_adamw().weight_decay(0.3))
    }),
];

pub fn make(case: &str, params: &[Param]) -> Box<dyn Optimizer> {
    CASES.iter().find(|(name, _)| *name == case).unwrap().1(params)
}

/// Irregular values that any language can compute.
pub fn pattern(shape: impl AsRef<[usize]>, seed: usize) -> Tensor {
    let value = |i: f64| 0.8 * (0.37 * i * i + 1.3 * i + 2.1 * seed as f64 + 0.5).sin();
    let count = shape.as_ref().iter().product::<usize>();
    Tensor::from_vec((0..count).map(|i| value(i as f64) as f32).collect(), shape)
}

/// They take `dtypes` in turn.
pub fn params(case: &str, dtypes: &[DType], device: &Device) -> Result<Vec<Param>> {
    let shapes: &[&[usize]] = &[&[5, 3], &[3, 6], &[2, 2], &[4], &[2, 3, 2], &[]];
    let shapes = &shapes[..if case.starts_with("muon") { 3 } else { 6 }];
    let param = |(seed, shape): (usize, &&[usize])| {
        let start = pattern(shape, seed).to_dtype(dtypes[seed % dtypes.len()]);
        Ok(Param::new(start.to(device)?))
    };
    shapes.iter().enumerate().map(param).collect()
}

/// The second parameter misses every third update, the first among them.
pub fn loss<'s>(step: &'s Step, params: &[Param], number: usize) -> Var<'s> {
    let used =
        (params.iter().enumerate()).filter(|(seed, _)| *seed != 1 || !number.is_multiple_of(3));
    let terms = used.map(|(seed, param)| {
        let data = pattern(param.shape(), 10 * number + seed + 7);
        (step.param(param) * data).sin().sum()
    });
    terms.reduce(|a, b| a + b).unwrap()
}

#[train_step]
pub fn train(params: &[Param], opt: &mut dyn Optimizer, numbers: Range<usize>) -> Result<()> {
    for number in numbers {
        if number == 4 {
            opt.set_lr(0.025);
        }
        opt.step(loss(step, params, number).backward())?;
    }
    Ok(())
}

/// The weights and the optimizer's state, by name.
pub fn everything(module: &impl Module, opt: &dyn Optimizer) -> BTreeMap<String, Vec<f64>> {
    let states = [module.state(), opt.state()];
    let all = states.iter().flatten();
    all.map(|(name, tensor)| (name.clone(), values(tensor)))
        .collect()
}

pub fn pytorch(case: &str) -> BTreeMap<String, Vec<f64>> {
    let all: serde_json::Value = serde_json::from_str(include_str!("reference.json")).unwrap();
    serde_json::from_value(all[case].clone()).unwrap()
}
