//! The second line of a frame: its energy, its box, and what the atoms' columns hold.

use super::{fields, number, quote};
use crate::cell::Cell;

/// Which to learn from, where a file has the results of several methods.
#[derive(clap::Args, Default)]
pub struct Keys {
    /// The key of a frame's energy, such as REF_energy [default: the only one]
    #[arg(long, value_name = "KEY", requires = "data")]
    pub energy_key: Option<String>,
    /// The property that holds the forces, such as REF_forces [default: the only one]
    #[arg(long, value_name = "KEY", requires = "data")]
    pub forces_key: Option<String>,
}

/// Which columns of an atom's line hold what.
pub struct Columns {
    pub element: usize,
    pub position: usize,
    pub force: usize,
    force_key: String,
    pub count: usize,
}

pub struct Header {
    pub energy: f64,
    energy_key: String,
    pub columns: Columns,
    pub cell: Option<Cell>,
}

impl Header {
    pub fn parse(line: &str, keys: &Keys) -> Result<Header, String> {
        let pairs = pairs(line);
        let value = |key: &str| pairs.iter().find(|it| it.0 == key).map(|it| it.1);
        let (energy_key, energy) = match energy(&pairs, keys.energy_key.as_deref())? {
            Some((key, energy)) => (key, number(energy)?),
            // Plain XYZ may have the energy alone on this line.
            None => {
                let missing = |_| format!("there is no `energy=` in {}", quote(line));
                ("energy".to_owned(), number(line).map_err(missing)?)
            }
        };
        let columns = value("properties").unwrap_or("species:S:1:pos:R:3:forces:R:3");
        Ok(Header {
            energy,
            energy_key,
            columns: Columns::parse(columns, keys.forces_key.as_deref())?,
            cell: value("lattice").map_or(Ok(None), |edges| cell(edges, value("pbc")))?,
        })
    }

    /// The names of what is learned.
    pub fn keys(&self) -> String {
        let (energy, forces) = (quote(&self.energy_key), quote(&self.columns.force_key));
        format!("{energy} and {forces}")
    }
}

impl Columns {
    /// From `name:type:width`, once for each property.
    fn parse(properties: &str, forces_key: Option<&str>) -> Result<Columns, String> {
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
        let missing =
            |name: &str| format!("Properties={} has no `{name}` column", quote(properties));
        let element = synonym(&singles, &["species", "z", "numbers", "element"], "symbol")?;
        let position = synonym(&vectors, &["pos", "positions"], "coord")?;
        let is_force = |(name, _): &&(String, usize)| name.contains("force");
        let force = choose(&vectors, is_force, forces_key, "--forces-key")?;
        let (force_key, force) = force.ok_or_else(|| missing("forces"))?;
        Ok(Columns {
            element: element.ok_or_else(|| missing("species"))?,
            position: position.ok_or_else(|| missing("pos"))?,
            force,
            force_key,
            count,
        })
    }
}

fn energy<'a>(
    pairs: &[(String, &'a str)],
    key: Option<&str>,
) -> Result<Option<(String, &'a str)>, String> {
    // ASE writes one calculation's `free_energy` beside its `energy`.
    let has_plain = pairs.iter().any(|(name, _)| name == "energy");
    let is_energy = |(name, _): &&(String, &str)| {
        let is_about_it = ["weight", "unit", "kinetic"]
            .iter()
            .any(|word| name.contains(word))
            || has_plain && name == "free_energy";
        name == "e" || name.contains("energy") && !is_about_it
    };
    choose(pairs, is_energy, key, "--energy-key")
}

/// The entry that `key` names, or else that of the candidates, which must agree.
fn choose<T: Copy + PartialEq>(
    entries: &[(String, T)],
    is_candidate: impl Fn(&&(String, T)) -> bool,
    key: Option<&str>,
    flag: &str,
) -> Result<Option<(String, T)>, String> {
    let mut found = entries.iter().filter(|entry| match key {
        Some(key) => entry.0 == key.to_lowercase(),
        None => is_candidate(entry),
    });
    let Some(one) = found.next() else {
        return key.map_or(Ok(None), |key| {
            Err(format!("there is no {}, which {flag} names", quote(key)))
        });
    };
    match found.find(|other| other.1 != one.1) {
        None => Ok(Some(one.clone())),
        Some(other) if other.0 == one.0 => Err(format!("{} is given twice", quote(&one.0))),
        Some(other) => Err(format!(
            "{} and {} could both be meant. Choose one with {flag}",
            quote(&one.0),
            quote(&other.0)
        )),
    }
}

/// The column with the first of the `usual` names, which all say the same, or else the only one
/// whose name holds `word`.
fn synonym(
    columns: &[(String, usize)],
    usual: &[&str],
    word: &str,
) -> Result<Option<usize>, String> {
    let named = |name: &&str| columns.iter().find(|column| column.0 == *name);
    if let Some(column) = usual.iter().find_map(named) {
        return Ok(Some(column.1));
    }
    let mut alike = columns.iter().filter(|column| column.0.contains(word));
    match (alike.next(), alike.next()) {
        (Some(one), Some(other)) => Err(format!(
            "{} and {} could both be meant. Rename one to `{}`",
            quote(&one.0),
            quote(&other.0),
            usual[0]
        )),
        (only, _) => Ok(only.map(|column| column.1)),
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
