//! The table of cases. Each row has inputs, our expression and the same in PyTorch.

use stepscope::prelude::*;

use crate::inputs::Inputs;

pub struct Case {
    pub source: &'static str,
    pub operands: &'static [&'static str],
    pub run: for<'s> fn(&[Var<'s>]) -> Var<'s>,
    pub pytorch: &'static str,
    pub inputs: Vec<Inputs>,
}

/// `inputs, |operands| ours => "PyTorch's";` for each row.
macro_rules! cases {
    ($($inputs:expr, |$($operand:ident),+| $ours:expr => $pytorch:literal;)*) => {
        pub fn cases() -> Vec<super::Case> {
            vec![$(super::Case {
                source: stringify!($ours),
                operands: &[$(stringify!($operand)),+],
                run: |operands| {
                    let [$($operand),+] = operands else { panic!("wrong operands for {}", stringify!($ours)) };
                    $ours
                },
                pytorch: $pytorch,
                inputs: $inputs.into(),
            }),*]
        }
    };
}

pub mod elementwise;
pub mod indices;
pub mod layers;
pub mod losses;
pub mod reductions;
pub mod shapes;
pub mod spatial;
pub mod types;

pub fn all() -> impl Iterator<Item = Case> {
    let families = [
        elementwise::cases,
        indices::cases,
        layers::cases,
        losses::cases,
        reductions::cases,
        shapes::cases,
        spatial::cases,
        types::cases,
    ];
    families.into_iter().flat_map(|cases| cases())
}

impl Case {
    pub fn describe(&self, inputs: &Inputs) -> String {
        let operands = inputs
            .tensors
            .iter()
            .map(|x| format!("{} {:?}", x.dtype(), x.shape()));
        format!("{} of {}", self.source, Vec::from_iter(operands).join(", "))
    }
}

/// All elements of several results, so that one case checks them together.
pub fn joined<'s>(parts: impl IntoIterator<Item = Var<'s>>) -> Var<'s> {
    Var::cat(
        &Vec::from_iter(parts.into_iter().map(|part| part.flatten())),
        0,
    )
}

/// Fixed weights of this shape, none of them zero and each exact in bf16.
pub fn weights(shape: &[usize], salt: usize) -> Tensor {
    let weight = |i: usize| ((i * i * 7 + i * 11 + salt * 5) % 23) as f64 / 8.0 - 1.3125;
    Tensor::from_vec((0..shape.iter().product()).map(weight).collect(), shape)
}

/// Each operand as a parameter on `device`.
pub fn as_params(tensors: &[Tensor], device: &Device) -> Result<Vec<Param>> {
    tensors
        .iter()
        .map(|tensor| Ok(Param::new(tensor.to(device)?)))
        .collect()
}

/// A case's result, and the gradients that `backward` gives of its sum under [`weights`].
pub struct Outcome {
    pub result: Tensor,
    pub gradients: Vec<Option<Tensor>>,
}

impl Case {
    pub fn apply<'s>(&self, step: &'s Step, params: &[Param]) -> Var<'s> {
        (self.run)(&Vec::from_iter(
            params.iter().map(|param| step.param(param)),
        ))
    }

    pub fn outcome(&self, step: &Step, params: &[Param]) -> Outcome {
        let result = self.apply(step, params);
        let grads = (result.to_dtype(DType::F64) * weights(result.shape(), 0))
            .sum()
            .backward();
        Outcome {
            result: result.detach(),
            gradients: params
                .iter()
                .map(|param| grads.of(param).map(|grad| grad.detach()))
                .collect(),
        }
    }
}
