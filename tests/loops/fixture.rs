//! The weights and data that `reference.py` also uses, and what PyTorch made of them.

use std::collections::BTreeMap;

use stepscope::prelude::*;

use crate::common::{are_close, values};

pub type Batch = (Tensor, Tensor);

/// Irregular values that any language can compute.
pub fn pattern(shape: impl AsRef<[usize]>, seed: usize) -> Tensor {
    let value = |i: f64| 0.8 * (0.37 * i * i + 1.3 * i + 2.1 * seed as f64 + 0.5).sin();
    let count = shape.as_ref().iter().product::<usize>();
    Tensor::from_vec((0..count).map(|i| value(i as f64) as f32).collect(), shape)
}

/// The module on `device`, with patterns for weights.
pub fn filled<M: Module>(module: M, seed: usize, device: &Device) -> Result<M> {
    for (position, (_, param)) in module.named_params().iter().enumerate() {
        param.set(pattern(param.shape(), seed + position));
    }
    module.to(device)?;
    Ok(module)
}

pub fn shaped_batches(count: usize, x: &[usize], y: &[usize]) -> Vec<Batch> {
    (0..count)
        .map(|i| (pattern(x, 100 + i), pattern(y, 200 + i)))
        .collect()
}

pub fn batches(count: usize) -> Vec<Batch> {
    shaped_batches(count, &[5, 3], &[5, 2])
}

pub fn scalar_param(value: f32, device: &Device) -> Result<Param> {
    Ok(Param::new(Tensor::scalar(value).to(device)?))
}

#[derive(Module)]
pub struct Mlp {
    pub hidden: nn::Linear,
    pub out: nn::Linear,
}

impl Mlp {
    pub fn new(inputs: usize, outputs: usize) -> Self {
        Mlp {
            hidden: nn::Linear::new(inputs, 4),
            out: nn::Linear::new(4, outputs),
        }
    }

    pub fn forward<'s>(&self, x: &Var<'s>) -> Var<'s> {
        self.out.forward(&self.hidden.forward(x).tanh())
    }
}

/// The plainest training loop.
#[train_step]
pub fn regress(model: &Mlp, opt: &mut dyn Optimizer, data: &[Batch]) -> Result<()> {
    for (x, y) in data {
        opt.step(model.forward(&step.input(x)).mse(y).backward())?;
    }
    Ok(())
}

/// Checks that `state` has the names and values that PyTorch ended this case with.
#[track_caller]
pub fn assert_as_pytorch(case: &str, state: &State) {
    type Cases = BTreeMap<String, BTreeMap<String, Vec<f64>>>;
    let cases: Cases = serde_json::from_str(include_str!("reference.json")).unwrap();
    let names = Vec::from_iter(state.iter().map(|(name, _)| name));
    assert_eq!(names, Vec::from_iter(cases[case].keys()));
    for (name, expected) in &cases[case] {
        let actual = values(&state[name]);
        assert!(
            are_close(&actual, expected, 2e-5),
            "{case}, {name}:\n  actual {actual:?}\nexpected {expected:?}"
        );
    }
}
