//! From texts and chats to tokens, and back.

mod message;
mod overrides;
mod sample;
mod template;
mod tokenizer;
mod vocabulary;

pub use message::Message;
pub use sample::Sample;
pub(crate) use template::common_bytes;
pub use tokenizer::Tokenizer;
pub(crate) use vocabulary::FILES;
