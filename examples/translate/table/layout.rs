//! Which columns hold the sentence and its translation.

use std::collections::HashSet;

use stepscope::data::Row;

use super::header::{names_source, names_target, names_text};
use crate::common::columns::{is_numbered, name, names_ids, places};

/// A column is judged by this many of its cells.
const SAMPLE: usize = 1000;

/// The two columns of text, from left to right unless their names say otherwise.
pub fn sentence_columns(
    header: &[String],
    width: usize,
    records: &[&Row],
) -> Result<[usize; 2], String> {
    let mut texts = Vec::from_iter((0..width).filter(|column| holds_text(records, *column, width)));
    if !header.is_empty() && !is_numbered(header) {
        let named = places(header, names_text);
        // Two columns need no more telling apart, and `id` may then be Indonesian.
        if width > 2 {
            texts.retain(|column| !names_ids(&name(&header[*column])));
        }
        if named.len() >= 2 {
            texts.retain(|column| named.contains(column));
        }
        let role = |accepts: fn(&str) -> bool| {
            Vec::from_iter(
                places(header, accepts)
                    .into_iter()
                    .filter(|column| texts.contains(column)),
            )
        };
        match (&role(names_source)[..], &role(names_target)[..], &texts[..]) {
            (&[source], &[target], [_, _]) if source != target => return Ok([source, target]),
            (&[source], [], &[first, second]) if source == second => return Ok([second, first]),
            ([], &[target], &[first, second]) if target == first => return Ok([second, first]),
            _ => {}
        }
    }
    let doubt = match texts[..] {
        [source, target] => return Ok([source, target]),
        [_, _, ..] => "more than two columns hold text",
        _ => "fewer than two columns hold sentences, as against ids or tags",
    };
    Err(format!(
        "{doubt}. Say which are the sentence and its translation with --columns, such as --columns 1,2"
    ))
}

fn holds_text(records: &[&Row], column: usize, width: usize) -> bool {
    let sample = records.iter().step_by(records.len().div_ceil(SAMPLE));
    let cells = sample.filter_map(|row| row.cells.get(column));
    let cells = Vec::from_iter(cells.filter(|cell| !cell.is_empty()));
    let mostly =
        |is: fn(&str) -> bool| cells.iter().filter(|cell| is(cell)).count() * 5 >= cells.len() * 4;
    // Such as `eng`, `small talk`, or `train` and `test`.
    let are_tags =
        cells.len() > 1 && HashSet::<&&String>::from_iter(&cells).len() <= cells.len().div_ceil(10);
    // A remark beside a few of the pairs.
    let is_sparse = cells.len() * 2 <= records.len().min(SAMPLE) / 2;
    !(mostly(is_id) || width > 2 && (are_tags || is_sparse || mostly(is_reference)))
}

/// Such as `Gen 1:2`, `Lesson 4`, or the credit in Tatoeba's pairs.
pub fn is_reference(cell: &str) -> bool {
    cell.ends_with(|c: char| c.is_ascii_digit()) || cell.starts_with("CC-BY")
}

/// Such as `1276`, `s-0042`, `2024-01-31 12:00` or `menu.file_open`.
fn is_id(cell: &str) -> bool {
    let stem = cell.trim_end_matches(|c: char| c.is_ascii_punctuation());
    let is_key = cell.is_ascii()
        && !cell.contains(' ')
        && stem.contains(|c: char| c.is_ascii_digit() || "_./:".contains(c));
    is_key || cell.contains(|c: char| c.is_ascii_digit()) && !cell.contains(char::is_alphabetic)
}
