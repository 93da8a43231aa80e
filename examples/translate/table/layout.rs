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
    // Real sentences can look like remarks, so only those after a plain pair are passed over.
    let is_remark = |column: usize| {
        let is_named_text = header
            .get(column)
            .is_some_and(|cell| names_text(&name(cell)));
        !is_named_text && holds_remarks(records, column)
    };
    let doubt = match texts[..] {
        [source, target] => return Ok([source, target]),
        [source, target, ref rest @ ..]
            if !is_remark(source) && !is_remark(target) && rest.iter().all(|it| is_remark(*it)) =>
        {
            return Ok([source, target]);
        }
        [_, _, ..] => "more than two columns hold text",
        _ => "fewer than two columns hold sentences, as against ids or tags",
    };
    Err(format!(
        "{doubt}. Say which are the sentence and its translation with --columns, such as --columns 1,2"
    ))
}

/// The cells of a column that are not empty, and how many rows were looked at.
fn sample<'a>(records: &[&'a Row], column: usize) -> (Vec<&'a str>, usize) {
    let rows = records.iter().step_by(records.len().div_ceil(SAMPLE));
    let cells = rows.clone().filter_map(|row| row.cells.get(column));
    let cells = cells.map(String::as_str).filter(|cell| !cell.is_empty());
    (cells.collect(), rows.count())
}

fn mostly(cells: &[&str], is: fn(&str) -> bool) -> bool {
    cells.iter().filter(|cell| is(cell)).count() * 5 >= cells.len() * 4
}

fn are_few_kinds(cells: &[&str]) -> bool {
    cells.len() > 1 && HashSet::<&&str>::from_iter(cells).len() <= cells.len().div_ceil(10)
}

fn holds_text(records: &[&Row], column: usize, width: usize) -> bool {
    let cells = sample(records, column).0;
    // Such as `eng`, or `train` and `test`.
    let are_tags =
        width > 2 && cells.iter().all(|cell| !cell.contains(' ')) && are_few_kinds(&cells);
    !mostly(&cells, is_id) && !are_tags
}

/// Topics, credits, or notes on a few of the rows.
fn holds_remarks(records: &[&Row], column: usize) -> bool {
    let (cells, rows) = sample(records, column);
    cells.len() * 4 <= rows || are_few_kinds(&cells) || mostly(&cells, is_reference)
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
