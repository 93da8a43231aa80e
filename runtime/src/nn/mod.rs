//! Modules and layers. Their parameters have PyTorch's names, layouts and initial distributions.

mod attention;
mod average;
mod basic;
mod batch_norm;
mod containers;
mod conv;
mod copy;
mod fill;
mod forms;
mod gated;
mod grouped_attention;
pub mod init;
mod lora;
mod matching;
mod module;
mod norm;
mod picking;
mod recurrent;
mod rotary;
mod sequential;
mod state;
mod summary;
mod transformer;
mod visitor;
mod weights;

pub use attention::MultiheadAttention;
pub use basic::{ChannelDropout, Dropout, Embedding, Gelu, Linear, Prelu};
pub use batch_norm::BatchNorm;
pub use conv::{
    Conv1d, Conv2d, Conv3d, ConvNd, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d,
    ConvTransposeNd,
};
pub use copy::{Copier, DeepCopy};
pub(crate) use fill::{WeightSource, fill};
pub use gated::SwiGlu;
pub use grouped_attention::GroupedQueryAttention;
pub use lora::Lora;
pub use matching::LoadReport;
pub use module::Module;
pub use norm::{GroupNorm, LayerNorm, RmsNorm};
pub(crate) use picking::{listed, notice_nothing_picked};
pub use recurrent::{Gru, GruCell, Lstm, LstmCell, LstmState};
pub use rotary::Rotary;
pub use sequential::{Layer, Sequential};
pub use state::State;
pub(crate) use state::require_distinct;
pub use transformer::{TransformerDecoderLayer, TransformerEncoderLayer};
pub use visitor::Visitor;
pub(crate) use visitor::{Member, members, state_of};
pub use weights::Weights;
pub(crate) use weights::{CHECKPOINT_MODEL, CHECKPOINT_NOTE};
