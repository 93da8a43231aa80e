//! Recording ops into the graph, each with its gradient rule.
//!
//! A rule is written once, in these same ops, so its result can be differentiated again. Each file
//! below `recorder` holds a family of primitives: their shape checks, what their gradients save,
//! and their rules.

mod attention;
mod channel_norm;
mod convolution;
mod custom;
mod elementwise;
mod grouped;
mod index;
mod layout;
mod loss;
mod matmul;
mod norm;
mod pullback;
mod recorder;
mod reduce;
mod repeats;
mod resample;
mod rounding;
mod sliding;
mod tape;
mod walk;

pub(crate) use attention::{AttentionInputs, AttentionSettings};
pub(crate) use channel_norm::Population;
pub(crate) use elementwise::common_dtype;
pub(crate) use layout::band;
pub(crate) use recorder::{Expr, Node, Recorder};
pub(crate) use resample::Stencil;
pub(crate) use rounding::{TO_NEIGHBOUR, round_at_random};
pub(crate) use tape::{Leaf, TapeId};
pub(crate) use walk::{Maker, Walk};
