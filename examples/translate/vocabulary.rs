//! Tokens for any script: the commonest words whole, and the rest spelled out.

use std::{cmp::Reverse, collections::HashMap};

pub const PADDING: i64 = 0;
pub const START: i64 = 1;
pub const END: i64 = 2;
const UNKNOWN: i64 = 3;

pub struct Vocabulary {
    pieces: Vec<String>,
    tokens: HashMap<String, i64>,
}

/// The words of a sentence, each with a space before it, and their punctuation apart.
fn words(sentence: &str) -> impl Iterator<Item = String> {
    sentence.split_whitespace().flat_map(|word| {
        let stem = word.trim_end_matches(|c: char| c.is_ascii_punctuation() || c == '।');
        let marks = word[stem.len()..].chars().map(String::from);
        std::iter::once(format!(" {stem}")).chain(marks)
    })
}

impl Vocabulary {
    /// At most `size` tokens. Characters come first, so that any word can be spelled.
    pub fn learn<'a>(sentences: impl Iterator<Item = &'a str>, size: usize) -> Self {
        let mut counts = HashMap::<String, usize>::new();
        for word in sentences.flat_map(words) {
            *counts.entry(word).or_default() += 1;
        }
        let mut letters = HashMap::<char, usize>::new();
        for (word, count) in &counts {
            word.chars()
                .for_each(|letter| *letters.entry(letter).or_default() += count);
        }
        let letters = letters
            .into_iter()
            .map(|(letter, count)| (false, Reverse(count), letter.into()));
        let words = counts
            .into_iter()
            .filter(|(word, count)| *count > 1 && word.chars().count() > 1);
        let mut ranked =
            Vec::from_iter(letters.chain(words.map(|(word, count)| (true, Reverse(count), word))));
        ranked.sort();
        let special = ["", "", "", "\u{fffd}"].map(String::from);
        let pieces = Vec::from_iter(
            special
                .into_iter()
                .chain(ranked.into_iter().map(|(.., piece)| piece))
                .take(size),
        );
        let tokens = pieces.iter().cloned().zip(0..).collect();
        Vocabulary { pieces, tokens }
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    /// The sentence between `START` and `END`.
    pub fn encode(&self, sentence: &str) -> Vec<i64> {
        let mut tokens = vec![START];
        let letter = |letter: char| {
            self.tokens
                .get(&letter.to_string())
                .copied()
                .unwrap_or(UNKNOWN)
        };
        for word in words(sentence) {
            match self.tokens.get(&word) {
                Some(token) => tokens.push(*token),
                None => tokens.extend(word.chars().map(letter)),
            }
        }
        tokens.push(END);
        tokens
    }

    /// Without the control characters that a terminal would obey.
    pub fn decode(&self, tokens: &[i64]) -> String {
        let pieces = tokens
            .iter()
            .filter_map(|token| self.pieces.get(*token as usize));
        String::from_iter(pieces.map(String::as_str))
            .replace(char::is_control, " ")
            .trim()
            .to_owned()
    }
}
