//! Telling a header from a pair. Both are words, so it takes knowing what columns are called.

use stepscope::data::Row;
use unicode_normalization::UnicodeNormalization;

use super::{ColumnFlags, Fault, layout::is_reference};
use crate::common::columns::{is_numbered, name, names_ids};

/// A header is looked for in this many rows.
const MAX_ROWS: usize = 10;

const SOURCES: &str = "source src original input from";
const TARGETS: &str = "target tgt trg translation translated output to";
const TEXTS: &str = "sentence sentences text phrase word words language lang column col";
const LANGUAGES: &str = "en eng english arabic bengali catalan chinese czech danish dutch esperanto \
    finnish french german greek hebrew hindi hungarian indonesian italian japanese korean norwegian \
    persian polish portuguese romanian russian spanish swahili swedish tamil thai turkish ukrainian \
    urdu vietnamese deutsch español français italiano português";
/// Many are words too, so one alone says nothing.
const CODES: &str = "ar bn ca cs da de el eo es fa fi fr he hi hu it ja ko nl no pl pt ro ru sv sw ta \
    th tr uk ur vi zh ara cat cmn deu epo fra hin ita jpn kor nld por rus spa tur zho us gb br cn";

fn words(name: &str) -> Vec<String> {
    let words = name.split([' ', '_', '-', '.', '/', '(', ')']);
    let stems = words.map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()));
    Vec::from_iter(
        stems
            .filter(|stem| !stem.is_empty())
            .map(|stem| stem.nfc().collect()),
    )
}

fn has_word_of(name: &str, lists: &[&str]) -> bool {
    words(name).iter().any(|word| is_among(word, lists))
}

fn is_among(word: &str, lists: &[&str]) -> bool {
    lists
        .iter()
        .any(|list| list.split(' ').any(|known| known == word))
}

/// Whether it is the name of a column of sentences.
pub fn names_text(name: &str) -> bool {
    let (words, lists) = (words(name), [SOURCES, TARGETS, TEXTS, LANGUAGES, CODES]);
    !words.is_empty() && !name.ends_with('.') && words.iter().all(|word| is_among(word, &lists))
}

pub fn names_source(name: &str) -> bool {
    names_text(name) && has_word_of(name, &[SOURCES])
}

pub fn names_target(name: &str) -> bool {
    names_text(name) && has_word_of(name, &[TARGETS])
}

#[derive(PartialEq)]
enum Kind {
    Header,
    Doubtful,
    Record,
}

fn kind(row: &Row, next: Option<&Row>) -> Kind {
    if is_numbered(&row.cells) {
        return Kind::Header;
    }
    let names = Vec::from_iter(row.cells.iter().map(|cell| name(cell)));
    let is_value = |name: &String| name.parse::<u64>().is_ok() || name.ends_with(['.', '?', '!']);
    if names.iter().any(is_value) {
        return Kind::Record;
    }
    // A column of language tags has such a name in every row.
    let is_tag =
        |column: usize| next.and_then(|next| next.cells.get(column)) == row.cells.get(column);
    let names = (0..names.len())
        .filter(|column| !is_tag(*column))
        .map(|column| &names[column]);
    let texts = Vec::from_iter(names.clone().filter(|name| names_text(name)));
    let has_ids = names
        .clone()
        .any(|name| names_ids(name) && !name.is_empty());
    let is_telling = |name: &&String| has_word_of(name, &[SOURCES, TARGETS, TEXTS, LANGUAGES]);
    let is_terse = |name: &String| name.len() <= 3 && name.bytes().all(|c| c.is_ascii_lowercase());
    // Whatever its language, a word above a column of numbers is that column's name.
    let heads_numbers = next.is_some_and(|next| {
        let mut columns = row.cells.iter().zip(&next.cells);
        row.cells.len() > 2
            && columns.any(|(cell, below)| is_reference(below) && !is_reference(cell))
    });
    match texts[..] {
        [one, other, ..] if one != other || has_ids => Kind::Header,
        [_] if has_ids && row.cells.len() > 2 => Kind::Header,
        _ if texts.iter().any(is_telling)
            || has_ids
            || heads_numbers
            || row.cells[0].is_empty() && row.cells.len() > 2 =>
        {
            Kind::Doubtful
        }
        [_] if names.clone().all(is_terse) => Kind::Doubtful,
        _ => Kind::Record,
    }
}

/// Which of the rows is the header, if any is.
pub fn find(rows: &[Row], flags: &ColumnFlags) -> Result<Option<usize>, Fault> {
    match flags.header_line {
        Some(0) => return Ok(None),
        Some(line) => {
            let found = rows.iter().position(|row| row.line == line);
            let cause = "--header-line gives this line, but no row of several columns starts here";
            return found.map(Some).ok_or((line, cause.into()));
        }
        None => {}
    }
    let head = &rows[..rows.len().min(MAX_ROWS)];
    if let Some(chosen) = &flags.columns
        && let Some(found) = head.iter().position(|row| chosen.is_named_by(&row.cells))
    {
        return Ok(Some(found));
    }
    let kinds = Vec::from_iter((0..head.len()).map(|row| kind(&rows[row], rows.get(row + 1))));
    let doubtful = match kinds.iter().position(|kind| *kind == Kind::Header) {
        Some(found) => {
            let is_title = |row: &Row| {
                row.cells.len() < rows[found].cells.len() || row.cells[0].starts_with('#')
            };
            if rows[..found].iter().all(is_title) {
                return Ok(Some(found));
            }
            &rows[found]
        }
        None if kinds[0] == Kind::Doubtful => &rows[0],
        None => return Ok(None),
    };
    let line = doubtful.line;
    let cause = format!(
        "this could be a header or a pair. Give --header-line {line}, or --header-line 0 if there is no header"
    );
    Err((line, cause))
}
