//! Modules and layers. Their parameters have PyTorch's names, layouts and initial distributions.

mod attention;
mod basic;
mod batch_norm;
mod containers;
mod copy;
mod fill;
pub mod init;
mod module;
mod norm;
mod recurrent;
mod state;
mod transformer;
mod weights;

pub use attention::MultiheadAttention;
pub use basic::{Dropout, Embedding, Gelu, Linear};
pub use batch_norm::BatchNorm;
pub use copy::{Copier, DeepCopy};
pub(crate) use fill::{Source, fill};
pub(crate) use module::members;
pub use module::{Module, Visitor};
pub use norm::LayerNorm;
pub use recurrent::{Gru, GruCell, Lstm, LstmCell, LstmState};
pub use state::State;
pub use transformer::{TransformerDecoderLayer, TransformerEncoderLayer};
pub(crate) use weights::{CHECKPOINT_MODEL, CHECKPOINT_NOTE};
pub use weights::{LoadReport, Weights};
