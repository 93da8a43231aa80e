//! Long short-term memory.

use super::{
    gates::{Gates, Recurrence},
    stack::{Options, Stack, recurrent_layer},
};
use crate::{
    nn::{Copier, DeepCopy, Module, Visitor},
    ops::Ops,
    step::{Operand, Step, Var},
    tensor::Tensor,
};

/// What an LSTM remembers: [`Var`]s inside a step, and [`Tensor`]s from one step to the next.
///
/// ```
/// use stepscope::prelude::*;
///
/// let state: nn::LstmState<Tensor> = nn::Lstm::new(3, 8).num_layers(2).zero_state(4);
/// assert_eq!(state.hidden.shape(), [2, 4, 8]);
/// ```
#[derive(Clone, Debug)]
pub struct LstmState<T = Tensor> {
    /// PyTorch's `h`, which is also the output.
    pub hidden: T,
    /// PyTorch's `c`.
    pub cell: T,
}

impl LstmState<Var<'_>> {
    /// The values alone, to carry into the next step.
    #[track_caller]
    pub fn detach(&self) -> LstmState {
        LstmState {
            hidden: self.hidden.detach(),
            cell: self.cell.detach(),
        }
    }
}

impl LstmState {
    /// Brings both tensors into `step`, to start a time loop from.
    #[track_caller]
    pub fn input<'s>(&self, step: &'s Step) -> LstmState<Var<'s>> {
        LstmState::from_parts(self.parts(step).into())
    }

    #[track_caller]
    fn zeros(shape: &[usize]) -> Self {
        let hidden = Tensor::zeros(shape);
        let cell = hidden.clone();
        LstmState { hidden, cell }
    }
}

impl<T> LstmState<T> {
    fn from_parts(mut parts: Vec<T>) -> Self {
        let (hidden, cell) = (parts.remove(0), parts.remove(0));
        LstmState { hidden, cell }
    }

    #[track_caller]
    fn parts<'s>(&self, step: &'s Step) -> [Var<'s>; 2]
    where
        T: Operand<Var<'s>>,
    {
        [
            step.admit(LstmCell::NAME, self.hidden.argument()),
            step.admit(LstmCell::NAME, self.cell.argument()),
        ]
    }
}

/// One time step of an LSTM. Its parameters are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`,
/// each with the input, forget, cell and output gates in that order.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step(call)]
/// fn encode(cell: &nn::LstmCell, sequence: &[Tensor]) -> Tensor {
///     let mut state = cell.zero_state(4).input(step);
///     for x in sequence {
///         state = cell.forward(&step.input(x), &state);
///     }
///     state.hidden.detach()
/// }
/// let sequence = vec![Tensor::ones([4, 3]); 5];
/// assert_eq!(encode(&nn::LstmCell::new(3, 8), &sequence).shape(), [4, 8]);
/// ```
#[derive(Debug)]
pub struct LstmCell(Gates);

/// An LSTM over whole sequences. Its parameters are those of an [`LstmCell`] for each layer, named
/// `weight_ih_l0` and so on, with `_reverse` added for the second direction.
///
/// ```
/// use stepscope::prelude::*;
///
/// // Truncated backpropagation through time: each window is a step.
/// #[train_step]
/// fn fit(lstm: &nn::Lstm, opt: &mut AdamW, windows: &[(Tensor, Tensor)]) -> Result<()> {
///     let mut state = lstm.zero_state(4);
///     for (x, y) in windows {
///         let (output, next) = lstm.forward_from(&step.input(x), &state);
///         opt.step(output.mse(y).backward())?;
///         state = next.detach();
///     }
///     Ok(())
/// }
///
/// let lstm = nn::Lstm::new(3, 8).num_layers(2);
/// let windows = vec![(Tensor::randn([10, 4, 3]), Tensor::zeros([10, 4, 8])); 2];
/// fit(&lstm, &mut AdamW::new(&lstm, 1e-3), &windows)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Lstm(Stack);

recurrent_layer!(Lstm, LstmCell);

impl Recurrence for LstmCell {
    const NAME: &str = "lstm";
    const GATES: usize = 4;
    const PARTS: usize = 2;

    fn advance<'s>(from_input: &Var<'s>, from_hidden: &Var<'s>, state: &[Var<'s>]) -> Vec<Var<'s>> {
        let gates = (from_input + from_hidden).chunk(Self::GATES, -1);
        let (input, forget, output) = (gates[0].sigmoid(), gates[1].sigmoid(), gates[3].sigmoid());
        let cell = forget * &state[1] + input * gates[2].tanh();
        vec![output * cell.tanh(), cell]
    }
}

impl LstmCell {
    /// Zeros of shape `[batch, hidden]`.
    #[track_caller]
    pub fn zero_state(&self, batch: usize) -> LstmState {
        LstmState::zeros(&[batch, self.0.hidden()])
    }

    /// The state after `x`, which is `[batch, inputs]`.
    #[track_caller]
    pub fn forward<'s>(
        &self,
        x: &Var<'s>,
        state: &LstmState<impl Operand<Var<'s>>>,
    ) -> LstmState<Var<'s>> {
        LstmState::from_parts(self.0.advance::<Self>(x, &state.parts(x.step())))
    }
}

impl Lstm {
    /// Zeros of shape `[layers * directions, batch, hidden]`.
    #[track_caller]
    pub fn zero_state(&self, batch: usize) -> LstmState {
        LstmState::zeros(&self.0.state_shape(&[batch]))
    }

    /// From `[time, batch, inputs]` to `[time, batch, directions * hidden]` and the last state,
    /// starting from zeros. One sequence needs no batch dimension.
    #[track_caller]
    pub fn forward<'s>(&self, x: &Var<'s>) -> (Var<'s>, LstmState<Var<'s>>) {
        let (output, state) = self.0.forward::<LstmCell>(x, &[]);
        (output, LstmState::from_parts(state))
    }

    /// As [`Lstm::forward`], starting from `state`.
    #[track_caller]
    pub fn forward_from<'s>(
        &self,
        x: &Var<'s>,
        state: &LstmState<impl Operand<Var<'s>>>,
    ) -> (Var<'s>, LstmState<Var<'s>>) {
        let (output, state) = self.0.forward::<LstmCell>(x, &state.parts(x.step()));
        (output, LstmState::from_parts(state))
    }
}
