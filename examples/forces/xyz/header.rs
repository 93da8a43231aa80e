//! The second line of a frame: its energy, its box, and what the atoms' columns hold.

use super::{fields, number, quote};
use crate::cell::Cell;

/// Which columns of an atom's line hold what.
pub struct Columns {
    pub element: usize,
    pub position: usize,
    pub force: usize,
    pub count: usize,
}

pub struct Header {
    pub energy: f64,
    pub columns: Columns,
    pub cell: Option<Cell>,
}

impl Header {
    pub fn parse(line: &str) -> Result<Header, String> {
        let pairs = pairs(line);
        let value = |key: &str| pairs.iter().find(|it| it.0 == key).map(|it| it.1);
        let energy = match choose(&pairs, "energy", &["energy", "ref_energy", "e"], "energy")? {
            Some(energy) => number(energy)?,
            // Plain XYZ may have the energy alone on this line.
            None => {
                number(line).map_err(|_| format!("there is no `energy=` in {}", quote(line)))?
            }
        };
        let columns = value("properties").unwrap_or("species:S:1:pos:R:3:forces:R:3");
        Ok(Header {
            energy,
            columns: Columns::parse(columns)?,
            cell: value("lattice").map_or(Ok(None), |edges| cell(edges, value("pbc")))?,
        })
    }
}

impl Columns {
    /// From `name:type:width`, once for each property.
    fn parse(properties: &str) -> Result<Columns, String> {
        let malformed = || {
            format!(
                "Properties={} is not a list of name:type:width",
                quote(properties)
            )
        };
        let parts = Vec::from_iter(properties.split(':').map(str::trim));
        let (mut singles, mut vectors, mut count) = (Vec::new(), Vec::new(), 0);
        for property in parts.chunks(3) {
            let [name, _, width] = property else {
                return Err(malformed());
            };
            let width = width.parse::<u16>().map_err(|_| malformed())?;
            match width {
                1 => singles.push((name.to_lowercase(), count)),
                3 => vectors.push((name.to_lowercase(), count)),
                _ => {}
            }
            count += usize::from(width);
        }
        let find = |among, what: &str, usual: &[&str], word: &str| {
            let found = choose(among, what, usual, word)?;
            found.ok_or_else(|| {
                format!(
                    "Properties={} has no `{}` column",
                    quote(properties),
                    usual[0]
                )
            })
        };
        Ok(Columns {
            element: find(
                &singles,
                "element",
                &["species", "z", "numbers", "element"],
                "symbol",
            )?,
            position: find(&vectors, "position", &["pos", "positions"], "coord")?,
            force: find(
                &vectors,
                "force",
                &["forces", "force", "ref_forces"],
                "force",
            )?,
            count,
        })
    }
}

/// The entry with the first of the `usual` names, or else the only one whose name holds `word`.
fn choose<T: Copy>(
    entries: &[(String, T)],
    what: &str,
    usual: &[&str],
    word: &str,
) -> Result<Option<T>, String> {
    let named = |name: &&str| entries.iter().find(|entry| entry.0 == *name);
    if let Some(entry) = usual.iter().find_map(named) {
        return Ok(Some(entry.1));
    }
    let mut alike = entries.iter().filter(|entry| entry.0.contains(word));
    match (alike.next(), alike.next()) {
        (Some(one), Some(other)) => Err(format!(
            "{} and {} could both be the {what}. Rename one to `{}`",
            quote(&one.0),
            quote(&other.0),
            usual[0]
        )),
        (only, _) => Ok(only.map(|entry| entry.1)),
    }
}

/// A lattice with no `pbc` repeats in all three directions.
fn cell(lattice: &str, pbc: Option<&str>) -> Result<Option<Cell>, String> {
    let flags = pbc.unwrap_or("T").replace(['[', ']'], " ");
    let is_true = |flag: &str| flag.starts_with(['T', 't', '1']);
    let periodic = match Vec::from_iter(fields(&flags).map(is_true))[..] {
        [false] | [false, false, false] => return Ok(None),
        [all] => [all; 3],
        [a, b, c] => [a, b, c],
        _ => return Err(format!("pbc={} is not three of T and F", quote(&flags))),
    };
    let numbers = lattice.replace(['[', ']'], " ");
    let numbers = fields(&numbers)
        .map(number)
        .collect::<Result<Vec<_>, _>>()?;
    match numbers.as_chunks() {
        (&[a, b, c], []) => Ok(Cell::new([a, b, c], periodic)),
        _ => Err(format!("Lattice={} is not nine numbers", quote(lattice))),
    }
}

/// Each `key=value`, with the key in lower case. Other words are remarks.
fn pairs(mut line: &str) -> Vec<(String, &str)> {
    let mut pairs = Vec::new();
    while !line.is_empty() {
        let (key, rest) = word(line, |c| c.is_whitespace() || c == '=');
        line = rest;
        if let Some(rest) = rest.strip_prefix('=') {
            let (value, rest) = word(rest.trim_start(), char::is_whitespace);
            pairs.push((
                key.to_lowercase(),
                value.trim().trim_end_matches([',', ';']),
            ));
            line = rest;
        }
    }
    pairs
}

/// The word that `text` starts with, without its quotes or brackets, and the rest from the next word on.
fn word(text: &str, ends: fn(char) -> bool) -> (&str, &str) {
    let closer = match text.as_bytes().first() {
        Some(b'"') => Some(b'"'),
        Some(b'\'') => Some(b'\''),
        Some(b'{') => Some(b'}'),
        Some(b'[') => Some(b']'),
        _ => None,
    };
    let (mut depth, mut escaped) = (1, false);
    let mut closes = |byte: u8, closer: u8| {
        if !escaped {
            depth += i64::from(byte == b'[' && closer == b']') - i64::from(byte == closer);
        }
        escaped = !escaped && byte == b'\\';
        depth == 0
    };
    let Some(closer) = closer else {
        let (word, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        return (word, rest.trim_start());
    };
    match text.bytes().skip(1).position(|byte| closes(byte, closer)) {
        Some(length) => (&text[1..=length], text[length + 2..].trim_start()),
        None => (&text[1..], ""),
    }
}
