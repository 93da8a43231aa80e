//! Telling a table's columns apart: by a flag, or by what its header calls them.

use std::str::FromStr;

/// A column as a flag gives it.
#[derive(Clone, Debug)]
pub enum Column {
    Named(String),
    /// From 0, though people count from 1.
    At(usize),
    /// A bare number, which a header such as pandas' may also have as a name.
    Number(usize),
}

impl FromStr for Column {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let counted = text.strip_prefix("at:");
        match counted.unwrap_or(text).parse::<usize>() {
            Ok(0) => Err("columns are counted from 1. For one that is named 0, give name:0"),
            Ok(number) if counted.is_some() => Ok(Column::At(number - 1)),
            Ok(number) => Ok(Column::Number(number)),
            Err(_) if text.is_empty() => Err("expected a column's name or number"),
            Err(_) => Ok(Column::Named(name(
                text.strip_prefix("name:").unwrap_or(text),
            ))),
        }
    }
}

impl Column {
    /// Its place among `width` columns. The header may be empty.
    pub fn find(&self, header: &[String], width: usize) -> Result<usize, String> {
        match self {
            Column::Number(number) => {
                let named = places(header, |name| name.parse() == Ok(*number));
                match named.iter().find(|place| **place != number - 1) {
                    Some(other) => Err(format!(
                        "column {} is named {number}. Give name:{number} for it, or at:{number} to count from the left",
                        other + 1
                    )),
                    None => Column::At(number - 1).find(header, width),
                }
            }
            Column::At(place) if *place < width => Ok(*place),
            Column::At(place) => Err(format!(
                "there is no column {}, since the table has {width}",
                place + 1
            )),
            Column::Named(wanted) => match places(header, |name| name == wanted)[..] {
                [place] => Ok(place),
                [] => Err(format!("no header names a column {wanted:?}")),
                _ => Err(format!(
                    "several columns are named {wanted:?}. Give the number of one"
                )),
            },
        }
    }
}

/// The value of `--columns`.
#[derive(Clone, Debug)]
pub struct ColumnPair([Column; 2]);

impl FromStr for ColumnPair {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Vec::from_iter(text.split(','))[..] {
            [first, second] => Ok(ColumnPair([first.parse()?, second.parse()?])),
            _ => Err("expected two names or numbers with a comma between, such as 2,4"),
        }
    }
}

impl ColumnPair {
    pub fn find(&self, header: &[String], width: usize) -> Result<[usize; 2], String> {
        let [first, second] = self.0.each_ref().map(|column| column.find(header, width));
        match [first?, second?] {
            [first, second] if first == second => Err("--columns gives one column twice".into()),
            places => Ok(places),
        }
    }

    /// Whether it has names, and these cells hold them all.
    pub fn is_named_by(&self, cells: &[String]) -> bool {
        let is_named = |column: &&Column| matches!(column, Column::Named(_));
        let mut named = self.0.iter().filter(is_named).peekable();
        named.peek().is_some() && named.all(|column| column.find(cells, cells.len()).is_ok())
    }
}

/// A header's cell in lower case, without the `#` that NumPy puts before the first.
pub fn name(cell: &str) -> String {
    cell.trim_start_matches('#').trim().to_lowercase()
}

/// What a flag needs before a column's number, under this header.
pub fn place_prefix(header: &[String]) -> &'static str {
    match places(header, |name| name.parse::<usize>().is_ok())[..] {
        [] => "",
        _ => "at:",
    }
}

/// Such as `column 3 ("score")`, to tell the user what was taken.
pub fn describe(header: &[String], place: usize) -> String {
    match header.get(place) {
        Some(name) => format!("column {} ({name:?})", place + 1),
        None => format!("column {}", place + 1),
    }
}

/// The columns whose [`name`] is accepted.
pub fn places(header: &[String], accepts: impl Fn(&str) -> bool) -> Vec<usize> {
    Vec::from_iter((0..header.len()).filter(|place| accepts(&name(&header[*place]))))
}

/// Whether a [`name`] is that of ids, or of an index as pandas writes it and reads it back.
pub fn names_ids(name: &str) -> bool {
    let last_word = name.rsplit([' ', '_', '-', '.']).next();
    name.is_empty()
        || name.starts_with("unnamed: ")
        || matches!(last_word, Some("id" | "idx" | "index"))
}

/// Whether these are the 0, 1, 2 that pandas calls columns with no names, after any index.
pub fn is_numbered(cells: &[String]) -> bool {
    let numbers = cells.iter().skip_while(|cell| names_ids(&name(cell)));
    numbers.clone().count() > 1
        && numbers
            .zip(0..)
            .all(|(cell, place)| cell.parse() == Ok(place))
}
