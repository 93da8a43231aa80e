//! Between text and tokens.

use std::path::Path;

use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, models::bpe::BPE, pre_tokenizers::byte_level::ByteLevel};

use crate::{
    common::{self, Outcome},
    repository::Repository,
};

const END_OF_TEXT: &str = "<|endoftext|>";

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// From `tokenizer.json`, or the older `vocab.json` and `merges.txt`.
    pub fn load(repository: &Repository) -> Outcome<Self> {
        let path = repository.first(&["tokenizer.json", "vocab.json"])?;
        let (text, unreadable) = (common::read_text(&path)?, |cause| {
            format!("cannot read the tokenizer {path:?}: {cause}")
        });
        if path.ends_with("vocab.json") {
            let merges = common::read_text(&repository.first(&["merges.txt"])?)?;
            return Ok(Tokenizer::from_merges(&text, &merges).map_err(unreadable)?);
        }
        let mut tokenizer: tokenizers::Tokenizer = text.parse().map_err(unreadable)?;
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(Tokenizer(tokenizer))
    }

    fn from_merges(vocabulary: &str, merges: &str) -> Outcome<Self> {
        let merges = merges.lines().filter(|line| !line.starts_with("#version"));
        let merges = merges.filter_map(|line| line.split_once(' '));
        let merges = merges.map(|(left, right)| (left.to_owned(), right.to_owned()));
        let vocabulary: tokenizers::models::bpe::Vocab = serde_json::from_str(vocabulary)?;
        let model = BPE::builder().vocab_and_merges(vocabulary, merges.collect());
        let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);
        let bytes = Some(ByteLevel::default().add_prefix_space(false));
        tokenizer.with_pre_tokenizer(bytes).with_decoder(bytes);
        if tokenizer.token_to_id(END_OF_TEXT).is_some() {
            tokenizer.add_special_tokens(&[AddedToken::from(END_OF_TEXT, true)]);
        }
        Ok(Tokenizer(tokenizer))
    }

    /// A token for each of the 256 bytes, and then one that ends a text.
    pub fn of_bytes() -> Outcome<Self> {
        let mut tokens = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
        tokens.sort();
        tokens.push(END_OF_TEXT.to_owned());
        let vocabulary = Map::from_iter(tokens.into_iter().zip((0..).map(|id| json!(id))));
        Tokenizer::from_merges(&Value::from(vocabulary).to_string(), "")
    }

    pub fn save(&self, folder: &Path) -> Outcome<()> {
        let path = folder.join("tokenizer.json");
        common::write_text(&path, &self.0.to_string(false)?)
    }

    pub fn encode(&self, text: &str) -> Outcome<Vec<i64>> {
        let encoding = self.0.encode_fast(text, false)?;
        Ok(encoding.get_ids().iter().map(|id| i64::from(*id)).collect())
    }

    /// The first `count` tokens, or all if there are fewer. It reads little more than it needs.
    pub fn encode_start(&self, text: &str, count: usize) -> Outcome<Vec<i64>> {
        // Cutting a word changes its tokens, so those near the cut are not trusted.
        const MARGIN: usize = 64;
        let mut length = 4 * (count + MARGIN);
        loop {
            let end = (length..text.len()).find(|end| text.is_char_boundary(*end));
            let mut tokens = self.encode(&text[..end.unwrap_or(text.len())])?;
            if end.is_none() || tokens.len() >= count + MARGIN {
                tokens.truncate(count);
                return Ok(tokens);
            }
            length *= 2;
        }
    }

    pub fn decode(&self, tokens: &[i64]) -> Outcome<String> {
        let ids = Vec::from_iter(tokens.iter().map(|token| *token as u32));
        self.0.decode(&ids, false)
    }
}
