//! Running cells over a sequence, in layers and in one or both directions.

use super::gates::{Gates, Recurrence, check_state};
use crate::{
    error::{blame, mistake},
    nn::{Copier, DeepCopy, Module, Visitor},
    ops::Ops,
    step::Var,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub inputs: usize,
    pub hidden: usize,
    pub layers: usize,
    pub directions: usize,
    pub batch_first: bool,
    pub dropout: f64,
}

#[derive(Debug)]
pub(super) struct Stack {
    pub options: Options,
    /// By layer, and then by direction.
    cells: Vec<Gates>,
}

impl Options {
    pub fn new(inputs: usize, hidden: usize) -> Self {
        Options {
            inputs,
            hidden,
            layers: 1,
            directions: 1,
            batch_first: false,
            dropout: 0.0,
        }
    }
}

impl Stack {
    #[track_caller]
    pub fn new<R: Recurrence>(options: Options) -> Self {
        assert!(options.layers > 0, "{} needs at least one layer", R::NAME);
        let mut cells = Vec::new();
        for position in 0..options.layers * options.directions {
            let inputs = match position / options.directions {
                0 => options.inputs,
                _ => options.directions * options.hidden,
            };
            cells.push(Gates::new(R::GATES, inputs, options.hidden));
        }
        Stack { options, cells }
    }

    /// The shape of each part of the state, for a batch of no or one dimension.
    pub fn state_shape(&self, batch: &[usize]) -> Vec<usize> {
        [&[self.cells.len()], batch, &[self.options.hidden]].concat()
    }

    /// The dimension of `x` that is time, and the shape of its state.
    fn layout(&self, x: &Var) -> (usize, Vec<usize>) {
        let Options {
            inputs,
            batch_first,
            ..
        } = self.options;
        let (time, batch) = match *x.shape() {
            [(1..), width] if width == inputs => (0, None),
            [batch, (1..), width] if width == inputs && batch_first => (1, Some(batch)),
            [(1..), batch, width] if width == inputs && !batch_first => (0, Some(batch)),
            _ => mistake!(
                "an input of shape {:?} does not fit a layer that takes [{}, {inputs}], with at least one time step",
                x.shape(),
                if batch_first {
                    "batch, time"
                } else {
                    "time, batch"
                }
            ),
        };
        (time, self.state_shape(batch.as_slice()))
    }

    /// The last layer's output at each time, and every cell's last state. No `state` means zeros.
    #[track_caller]
    pub fn forward<'s, R: Recurrence>(
        &self,
        x: &Var<'s>,
        state: &[Var<'s>],
    ) -> (Var<'s>, Vec<Var<'s>>) {
        let (time, shape) = blame(R::NAME, || {
            let (time, shape) = self.layout(x);
            check_state(x, state, &shape);
            (time, shape)
        });
        let (mut x, mut last) = (x.clone(), vec![Vec::new(); R::PARTS]);
        for (layer, cells) in self.cells.chunks(self.options.directions).enumerate() {
            if layer > 0 {
                x = x.dropout(self.options.dropout);
            }
            let mut outputs = Vec::new();
            for (direction, cell) in cells.iter().enumerate() {
                let mut start = Vec::new();
                for part in 0..R::PARTS {
                    start.push(match state.get(part) {
                        Some(part) => part.select(0, layer * cells.len() + direction),
                        None => x.step().zeros(&shape[1..]),
                    });
                }
                let (output, end) = sweep::<R>(cell, &x, time, direction == 1, start);
                outputs.push(output);
                last.iter_mut()
                    .zip(end)
                    .for_each(|(all, own)| all.push(own));
            }
            x = Var::cat(&outputs, -1);
        }
        let mut state = Vec::new();
        for part in last {
            state.push(Var::stack(&part, 0));
        }
        (x, state)
    }
}

/// One cell over a whole sequence: its outputs, and its last state.
#[track_caller]
fn sweep<'s, R: Recurrence>(
    cell: &Gates,
    x: &Var<'s>,
    time: usize,
    reverse: bool,
    mut state: Vec<Var<'s>>,
) -> (Var<'s>, Vec<Var<'s>>) {
    // The input's half of the gates waits for no state, so one product serves all times.
    let from_inputs = cell.from_input.forward(x);
    let (length, mut outputs) = (x.size(time), Vec::new());
    for done in 0..length {
        let now = if reverse { length - 1 - done } else { done };
        let from_hidden = cell.from_hidden.forward(&state[0]);
        state = R::advance(&from_inputs.select(time, now), &from_hidden, &state);
        outputs.push(state[0].clone());
    }
    if reverse {
        outputs.reverse();
    }
    (Var::stack(&outputs, time), state)
}

impl Module for Stack {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (layer, cells) in self.cells.chunks(self.options.directions).enumerate() {
            for (cell, direction) in cells.iter().zip(["", "_reverse"]) {
                cell.visit(format_args!("_l{layer}{direction}"), visitor);
            }
        }
    }
}

impl DeepCopy for Stack {
    fn copy_with(&self, copier: &mut Copier) -> Self {
        Stack {
            options: self.options,
            cells: self.cells.copy_with(copier),
        }
    }
}

/// The constructors and builders of a `$layer(Stack)` and its `$cell(Gates)`, which is their
/// [`Recurrence`].
macro_rules! recurrent_layer {
    ($layer:ident, $cell:ident) => {
        impl $cell {
            /// Weights and biases uniform within `1 / sqrt(hidden)`.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> Self {
                $cell(Gates::new($cell::GATES, inputs, hidden))
            }
        }

        impl $layer {
            /// One layer in one direction, with weights and biases uniform within `1 / sqrt(hidden)`.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> Self {
                $layer(Stack::new::<$cell>(Options::new(inputs, hidden)))
            }

            /// This many layers, each reading the outputs of the one before. All weights are drawn anew.
            #[must_use]
            #[track_caller]
            pub fn num_layers(self, layers: usize) -> Self {
                $layer(Stack::new::<$cell>(Options {
                    layers,
                    ..self.0.options
                }))
            }

            /// Each layer also reads from the end to the start, which doubles the width of its
            /// output. All weights are drawn anew.
            #[must_use]
            #[track_caller]
            pub fn bidirectional(self) -> Self {
                $layer(Stack::new::<$cell>(Options {
                    directions: 2,
                    ..self.0.options
                }))
            }

            /// Inputs and outputs are `[batch, time, ..]`. The state keeps its shape.
            #[must_use]
            pub fn batch_first(mut self) -> Self {
                self.0.options.batch_first = true;
                self
            }

            /// In training mode, drops this share of what passes from one layer to the next.
            #[must_use]
            pub fn dropout(mut self, rate: impl $crate::dtype::Number) -> Self {
                self.0.options.dropout = rate.literal().float();
                self
            }
        }

        impl Module for $cell {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.0.visit("", visitor);
            }
        }

        impl Module for $layer {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.0.visit(visitor);
            }
        }

        impl DeepCopy for $cell {
            fn copy_with(&self, copier: &mut Copier) -> Self {
                $cell(self.0.copy_with(copier))
            }
        }

        impl DeepCopy for $layer {
            fn copy_with(&self, copier: &mut Copier) -> Self {
                $layer(self.0.copy_with(copier))
            }
        }
    };
}
pub(super) use recurrent_layer;
