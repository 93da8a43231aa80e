//! Text as it is written.

use std::{collections::VecDeque, fmt};

use stepscope::prelude::*;

use super::{choice, session::Session};
use crate::{model::Model, task::Task, text::Tokenizer};

/// Turns one row's tokens into text. A token's text depends on the one before it, and a character may take several.
pub struct Speller {
    tokens: Vec<i64>,
    /// How many of them have been given as text.
    spelled: usize,
}

impl Speller {
    pub fn new(model: &Model, prompt: &[i64]) -> Self {
        let before = if model.task() == Task::CausalLm {
            &prompt[prompt.len().saturating_sub(4)..]
        } else {
            &[]
        };
        Speller {
            tokens: before.to_vec(),
            spelled: before.len(),
        }
    }

    pub fn add(&mut self, tokenizer: &Tokenizer, tokens: &[i64], is_last: bool) -> Result<String> {
        self.tokens.extend(tokens);
        let (old, all) = (
            tokenizer.decode(&self.tokens[..self.spelled])?,
            tokenizer.decode(&self.tokens)?,
        );
        let known = crate::text::common_bytes(old.chars(), all.chars());
        if known == all.len() || all.ends_with(char::REPLACEMENT_CHARACTER) && !is_last {
            return Ok(String::new());
        }
        self.tokens.drain(..self.spelled);
        self.spelled = self.tokens.len();
        Ok(all[known..].to_owned())
    }
}

/// One new token of one prompt's text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The prompt's position.
    pub row: usize,
    /// It may be a stop token.
    pub token: i64,
    /// What it adds, which is nothing for a stop token or a part of a character.
    pub text: String,
    /// Whether the row ends here.
    pub is_last: bool,
}

/// The [pieces](Piece) of [`Model::stream`], which are computed as they are asked for. An error ends it.
pub struct Stream<'m> {
    session: Session<'m>,
    tokenizer: Tokenizer,
    spellers: Vec<Speller>,
    ready: VecDeque<Piece>,
}

impl<'m> Stream<'m> {
    pub(super) fn new(session: Session<'m>, prompts: &[Vec<i64>]) -> Result<Self> {
        let spellers = prompts
            .iter()
            .map(|prompt| Speller::new(session.model, prompt))
            .collect();
        Ok(Stream {
            tokenizer: session.model.tokenizer()?,
            session,
            spellers,
            ready: VecDeque::new(),
        })
    }

    fn write(&mut self) -> Result<()> {
        for (row, token, is_last) in choice::next_tokens(&mut self.session)? {
            let shown = if self.session.stops.contains(&token) {
                &[][..]
            } else {
                &[token]
            };
            let text = self.spellers[row].add(&self.tokenizer, shown, is_last)?;
            self.ready.push_back(Piece {
                row,
                token,
                text,
                is_last,
            });
        }
        Ok(())
    }
}

impl Iterator for Stream<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        if self.ready.is_empty()
            && !self.session.is_over()
            && let Err(error) = self.write()
        {
            self.session.rows.clear();
            return Some(Err(error));
        }
        self.ready.pop_front().map(Ok)
    }
}

impl fmt::Debug for Stream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Stream({} tokens so far)", self.session.written)
    }
}
