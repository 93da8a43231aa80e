//! Gated recurrent units.

use super::{
    gates::{Gates, Recurrence},
    stack::{Options, Stack, recurrent_layer},
};
use crate::{
    nn::{Copier, DeepCopy, Module, Visitor},
    ops::Ops,
    step::{Operand, Var},
    tensor::Tensor,
};

/// One time step of a GRU. Its parameters are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`,
/// each with the reset, update and new gates in that order.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step(call)]
/// fn encode(cell: &nn::GruCell, sequence: &[Tensor]) -> Tensor {
///     let mut hidden = step.input(cell.zero_state(4));
///     for x in sequence {
///         hidden = cell.forward(&step.input(x), &hidden);
///     }
///     hidden.detach()
/// }
/// let sequence = vec![Tensor::ones([4, 3]); 5];
/// assert_eq!(encode(&nn::GruCell::new(3, 8), &sequence).shape(), [4, 8]);
/// ```
#[derive(Debug)]
pub struct GruCell(Gates);

/// A GRU over whole sequences. Its parameters are those of a [`GruCell`] for each layer, named
/// `weight_ih_l0` and so on, with `_reverse` added for the second direction.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn listen(gru: &nn::Gru, windows: &[Tensor]) -> Tensor {
///     let mut hidden = gru.zero_state(4);
///     for x in windows {
///         let (_output, next) = gru.forward_from(&step.input(x), &hidden);
///         hidden = next.detach();
///     }
///     hidden
/// }
/// let gru = nn::Gru::new(3, 8).batch_first();
/// assert_eq!(listen(&gru, &[Tensor::randn([4, 10, 3])]).shape(), [1, 4, 8]);
/// ```
#[derive(Debug)]
pub struct Gru(Stack);

recurrent_layer!(Gru, GruCell);

impl Recurrence for GruCell {
    const NAME: &str = "gru";
    const GATES: usize = 3;
    const PARTS: usize = 1;

    fn advance<'s>(from_input: &Var<'s>, from_hidden: &Var<'s>, state: &[Var<'s>]) -> Vec<Var<'s>> {
        let x = from_input.chunk(Self::GATES, -1);
        let h = from_hidden.chunk(Self::GATES, -1);
        let (reset, update) = ((&x[0] + &h[0]).sigmoid(), (&x[1] + &h[1]).sigmoid());
        let new = (&x[2] + reset * &h[2]).tanh();
        vec![update * (&state[0] - &new) + new]
    }
}

impl GruCell {
    /// Zeros of shape `[batch, hidden]`.
    #[track_caller]
    pub fn zero_state(&self, batch: usize) -> Tensor {
        Tensor::zeros([batch, self.0.hidden()])
    }

    /// The state after `x`, which is `[batch, inputs]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>, hidden: impl Operand<Var<'s>>) -> Var<'s> {
        let state = [x.step().admit(Self::NAME, hidden.argument())];
        self.0.advance::<Self>(x, &state).remove(0)
    }
}

impl Gru {
    /// Zeros of shape `[layers * directions, batch, hidden]`.
    #[track_caller]
    pub fn zero_state(&self, batch: usize) -> Tensor {
        Tensor::zeros(self.0.state_shape(&[batch]))
    }

    /// From `[time, batch, inputs]` to `[time, batch, directions * hidden]` and the last state,
    /// starting from zeros. One sequence needs no batch dimension.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> (Var<'s>, Var<'s>) {
        let (output, mut state) = self.0.forward::<GruCell>(x, &[]);
        (output, state.remove(0))
    }

    /// As [`Gru::forward`], starting from the state `hidden`.
    #[track_caller]
    pub fn forward_from<'s>(
        &self,
        x: &Var<'s>,
        hidden: impl Operand<Var<'s>>,
    ) -> (Var<'s>, Var<'s>) {
        let state = [x.step().admit(GruCell::NAME, hidden.argument())];
        let (output, mut state) = self.0.forward::<GruCell>(x, &state);
        (output, state.remove(0))
    }
}
