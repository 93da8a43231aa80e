//! LSTMs and GRUs, as cells for one time step and as layers for whole sequences.

mod gates;
mod gru;
mod lstm;
mod stack;

pub use gru::{Gru, GruCell};
pub use lstm::{Lstm, LstmCell, LstmState};
