//! The weights of one recurrent cell.

use std::fmt::Display;

use crate::{
    error::{blame, mistake},
    nn::{Copier, DeepCopy, Linear, Visitor, init},
    step::Var,
    tensor::Param,
};

/// One kind of cell.
pub(super) trait Recurrence {
    const NAME: &str;
    const GATES: usize;
    /// How many values make its state. The first is its output.
    const PARTS: usize;

    /// The next state, from the two halves of the gates.
    #[track_caller]
    fn advance<'s>(from_input: &Var<'s>, from_hidden: &Var<'s>, state: &[Var<'s>]) -> Vec<Var<'s>>;
}

/// All of a cell's gates side by side, as a sum of two linear maps.
#[derive(Debug)]
pub(super) struct Gates {
    pub from_input: Linear,
    pub from_hidden: Linear,
}

impl Gates {
    /// Uniform within `1 / sqrt(hidden)`.
    #[track_caller]
    pub fn new(gates: usize, inputs: usize, hidden: usize) -> Self {
        let (rows, bound) = (gates * hidden, (hidden.max(1) as f64).sqrt().recip());
        Gates {
            from_input: Linear::from_params(
                Param::new(init::uniform([rows, inputs], bound)),
                Some(Param::new(init::uniform([rows], bound))),
            ),
            from_hidden: Linear::from_params(
                Param::new(init::uniform([rows, hidden], bound)),
                Some(Param::new(init::uniform([rows], bound))),
            ),
        }
    }

    pub fn inputs(&self) -> usize {
        self.from_input.weight.shape()[1]
    }

    pub fn hidden(&self) -> usize {
        self.from_hidden.weight.shape()[1]
    }

    /// Under PyTorch's names, in its order.
    pub fn visit(&self, suffix: impl Display, visitor: &mut Visitor<'_>) {
        visitor.child(format_args!("weight_ih{suffix}"), &self.from_input.weight);
        visitor.child(format_args!("weight_hh{suffix}"), &self.from_hidden.weight);
        visitor.child(format_args!("bias_ih{suffix}"), &self.from_input.bias);
        visitor.child(format_args!("bias_hh{suffix}"), &self.from_hidden.bias);
    }

    /// One time step.
    #[track_caller]
    pub fn advance<'s, R: Recurrence>(&self, x: &Var<'s>, state: &[Var<'s>]) -> Vec<Var<'s>> {
        blame(R::NAME, || match x.shape().split_last() {
            Some((inputs, batch)) if *inputs == self.inputs() => {
                check_state(x, state, &[batch, &[self.hidden()]].concat());
            }
            _ => mistake!(
                "an input of shape {:?} does not fit a cell that takes [batch, {}]",
                x.shape(),
                self.inputs()
            ),
        });
        let from_input = self.from_input.forward(x);
        R::advance(&from_input, &self.from_hidden.forward(&state[0]), state)
    }
}

/// A state must not broadcast, or one left over from a batch of another size could pass unnoticed.
pub(super) fn check_state(x: &Var, state: &[Var], expected: &[usize]) {
    if let Some(part) = state.iter().find(|part| part.shape() != expected) {
        mistake!(
            "an input of shape {:?} needs a state of shape {expected:?}, not {:?}",
            x.shape(),
            part.shape()
        );
    }
}

impl DeepCopy for Gates {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        Gates {
            from_input: self.from_input.copy_with(copier),
            from_hidden: self.from_hidden.copy_with(copier),
        }
    }
}
