//! Reading sentence pairs from a table.

mod header;
mod layout;
#[cfg(test)]
mod tests;

use std::path::Path;

use stepscope::data::{Row, Table, TextFile};
use unicode_normalization::UnicodeNormalization;

use crate::{
    common::{
        Outcome, all_rows,
        columns::{ColumnPair, describe},
    },
    sentences::Sentences,
};

#[derive(clap::Args)]
pub struct ColumnFlags {
    /// The columns of the sentence and its translation, by name or by number from 1
    #[arg(long, value_name = "SOURCE,TARGET", requires = "data")]
    columns: Option<ColumnPair>,
    /// The line that names the columns, or 0 if none does [default: found by its names]
    #[arg(long, value_name = "N", requires = "data")]
    header_line: Option<usize>,
}

/// What is wrong, and on which line.
type Fault = (usize, String);

const NO_PAIR: &str = "expected a sentence, a tab and its translation";

pub fn read(path: &Path, flags: &ColumnFlags) -> Outcome<Vec<Sentences>> {
    let mut file = TextFile::open(path)?;
    // Sentences are full of the other separators, which must not outvote tabs.
    let lines = file.peek()?.split(|byte| *byte == b'\n');
    let lines = lines.filter(|line| !line.trim_ascii().is_empty());
    let has_tabs = lines.clone().filter(|line| line.contains(&b'\t')).count() * 2 >= lines.count();
    let mut table = Table::new(file, if has_tabs { b"\t" } else { Table::SEPARATORS })?;
    let rows = all_rows(&mut table)?;
    if rows.is_empty() {
        return Err(format!("{path:?} is empty").into());
    }
    let pairs = pairs(&rows, has_tabs, flags).map_err(|(line, cause)| table.fault(line, cause))?;
    for row in rows.iter().take_while(|row| row.line < pairs[0].line) {
        eprintln!(
            "{path:?}, line {}: skipped as a title or a header",
            row.line
        );
    }
    Ok(pairs)
}

/// There is at least one.
fn pairs(rows: &[Row], has_tabs: bool, flags: &ColumnFlags) -> Result<Vec<Sentences>, Fault> {
    let Some(titles) = rows.iter().position(|row| row.cells.len() > 1) else {
        let lone = rows.iter().find(|row| !row.cells[0].contains('\t'));
        return Err((lone.unwrap_or(&rows[0]).line, NO_PAIR.into()));
    };
    let (header, records) = match header::find(&rows[titles..], flags)? {
        Some(found) => (&rows[titles + found].cells[..], &rows[titles + found..]),
        None => (&[][..], &rows[titles..]),
    };
    let top = &records[0];
    // Files that were joined repeat their header.
    let records = Vec::from_iter(records.iter().filter(|row| row.cells != header));
    if records.is_empty() {
        return Err((top.line, "no pair follows this header".into()));
    }
    // A separator in a sentence that is not quoted would cut it short.
    let width = top.cells.len();
    let is_cut = |row: &&&Row| match header {
        [] => !has_tabs && row.cells.len() != width && row.cells.len() > 1,
        _ => row.cells.len() > width,
    };
    if let Some(row) = records.iter().find(is_cut) {
        let (count, line) = (row.cells.len(), top.line);
        let cause = format!(
            "it has {count} columns, and line {line} has {width}. Quote any sentence that holds the separator"
        );
        return Err((row.line, cause));
    }
    let places = match &flags.columns {
        Some(chosen) => chosen.find(header, width),
        None => layout::sentence_columns(header, width, &records),
    };
    let [source, target] = places.map_err(|cause| (top.line, cause))?;
    let pair = |row: &&Row| {
        let text = |column: usize, what: &str| match row.cells.get(column).map(String::as_str) {
            None | Some("") => Err((
                row.line,
                format!("the {what} is missing from column {}", column + 1),
            )),
            // An accent is the same letter whether it was typed as one character or two.
            Some(cell) => Ok(cell.nfc().collect()),
        };
        Ok(Sentences {
            line: row.line,
            source: text(source, "sentence")?,
            target: text(target, "translation")?,
        })
    };
    let pairs = records.iter().map(pair).collect::<Result<_, _>>()?;
    let (from, to) = (describe(header, source), describe(header, target));
    eprintln!("reading sentences from {from}, and their translations from {to}");
    Ok(pairs)
}
