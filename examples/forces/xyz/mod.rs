//! Reading extended XYZ. A frame is a line with its number of atoms, a line of `key=value` pairs, and
//! a line for each atom.

mod header;
#[cfg(test)]
mod tests;

use std::path::Path;

use header::Header;
pub use header::Keys;
use stepscope::data::TextFile;

use crate::{
    cell::{length, minus},
    common::{self, Outcome},
    dataset::{Atom, Frame},
};

/// The model looks at every pair of atoms, which suits no larger molecule.
const MAX_ATOMS: usize = 500;
/// Atoms closer than this, in Å, are a mistake in the file or in its units.
const MIN_DISTANCE: f64 = 0.3;

/// What is wrong, and on which line.
type Fault = (usize, String);

/// The frames of one molecule, whose atoms may come in any order.
pub fn read(path: &Path, keys: &Keys) -> Outcome<Vec<Frame>> {
    let text = String::from_utf8(common::read_whole(TextFile::open(path)?, path)?)?;
    let frames = parse(&text, keys);
    Ok(frames.map_err(|(line, cause)| format!("{path:?}, line {line}: {cause}"))?)
}

fn parse(text: &str, keys: &Keys) -> Result<Vec<Frame>, Fault> {
    // Joining files leaves byte-order marks inside.
    let lines = text
        .lines()
        .map(|line| line.trim_start_matches('\u{feff}').trim());
    let mut lines = (1..)
        .zip(lines)
        .filter(|(_, line)| !line.is_empty())
        .peekable();
    let is_count = |line: &str| atom_count(line).is_some();
    // Titles and remarks above the first frame.
    while lines
        .next_if(|(_, line)| !is_count(line) && !line.contains('='))
        .is_some()
    {}

    let (mut frames, mut learned) = (Vec::<Frame>::new(), None);
    while let Some((start, line)) = lines.find(|(_, line)| !line.starts_with('#')) {
        let count = atom_count(line).ok_or_else(|| {
            let cause = format!("expected a frame's number of atoms, not {}", quote(line));
            (start, cause)
        })?;
        if count > MAX_ATOMS {
            return Err((
                start,
                format!("{count} atoms are more than the limit of {MAX_ATOMS}"),
            ));
        }
        let body = Vec::from_iter(lines.by_ref().take(1 + count));
        if body.len() <= count {
            return Err((
                start,
                format!("the file ends inside this frame of {count} atoms"),
            ));
        }
        // Lone atoms are reference energies, and have no forces to learn from.
        if count < 2 {
            continue;
        }
        let (at, comment) = body[0];
        let header = Header::parse(comment, keys).map_err(|cause| (at, cause))?;
        let (these, first) = (header.keys(), learned.get_or_insert_with(|| header.keys()));
        if these != *first {
            let cause = format!(
                "this frame has {these}, and the first has {first}. Results of two methods cannot be mixed: give each a file of its own"
            );
            return Err((at, cause));
        }
        let frame = frame(at, &header, &body[1..])?;
        if let Some(first) = frames.first().filter(|it| it.formula() != frame.formula()) {
            let (first, this) = (first.formula(), frame.formula());
            let cause = format!(
                "this frame is {this}, and the first is {first}. Give each molecule a file of its own"
            );
            return Err((start, cause));
        }
        frames.push(frame);
    }
    let Some(learned) = learned else {
        let cause = "there is no frame of two or more atoms. Each starts with its number of atoms, alone on a line";
        return Err((1, cause.to_owned()));
    };
    eprintln!("reading {learned}");
    Ok(frames)
}

fn atom_count(line: &str) -> Option<usize> {
    let mut fields = fields(line.split('#').next()?);
    fields
        .next()?
        .parse()
        .ok()
        .filter(|_| fields.next().is_none())
}

fn frame(at: usize, header: &Header, lines: &[(usize, &str)]) -> Result<Frame, Fault> {
    let atoms = lines
        .iter()
        .map(|(at, line)| atom(header, line).map_err(|cause| (*at, cause)));
    let mut atoms = atoms.collect::<Result<Vec<_>, _>>()?;
    if let Some(cell) = &header.cell {
        cell.unwrap(&mut atoms);
        if !cell.isolates(&atoms) {
            let cause = "the atoms touch their periodic copies, as in a solid. If they are one molecule, write pbc=\"F F F\"";
            return Err((at, cause.to_owned()));
        }
    }
    for (i, atom) in atoms.iter().enumerate() {
        let is_close = |other: &Atom| length(minus(atom.position, other.position)) < MIN_DISTANCE;
        if let Some(other) = atoms[..i].iter().position(is_close) {
            let other = lines[other].0;
            let cause = format!(
                "this atom is within {MIN_DISTANCE} Å of the one on line {other}. Are the positions in Å?"
            );
            return Err((lines[i].0, cause));
        }
    }
    let energy = header.energy;
    Ok(Frame { energy, atoms })
}

fn atom(header: &Header, line: &str) -> Result<Atom, String> {
    let (columns, fields) = (&header.columns, Vec::from_iter(fields(line)));
    let fields = fields
        .split(|field| field.starts_with('#'))
        .next()
        .unwrap_or_default();
    if fields.len() != columns.count {
        let (wanted, found) = (columns.count, fields.len());
        return Err(format!(
            "expected an atom with its position and force in {wanted} columns, but {} has {found}",
            quote(line)
        ));
    }
    let vector = |at: usize| -> Result<_, String> {
        Ok([
            number(fields[at])?,
            number(fields[at + 1])?,
            number(fields[at + 2])?,
        ])
    };
    Ok(Atom {
        element: element(fields[columns.element])?,
        position: vector(columns.position)?,
        force: vector(columns.force)?,
    })
}

fn fields(text: &str) -> impl Iterator<Item = &str> {
    let fields = text.split(|c: char| c.is_whitespace() || c == ',' || c == ';');
    fields
        .map(|field| field.trim_matches(['"', '\'']))
        .filter(|field| !field.is_empty())
}

/// A symbol in any letter case, a label such as `C12`, or an atomic number.
fn element(field: &str) -> Result<String, String> {
    if let Ok(number @ 1..=118) = field.parse::<u8>() {
        return Ok(format!("[{number}]"));
    }
    let symbol = field.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    if !(1..=3).contains(&symbol.len()) || !symbol.bytes().all(|c| c.is_ascii_alphabetic()) {
        return Err(format!(
            "{} is not an element's symbol or number",
            quote(field)
        ));
    }
    Ok(symbol[..1].to_ascii_uppercase() + &symbol[1..].to_ascii_lowercase())
}

/// Fortran writes its exponents with a `D`.
fn number(field: &str) -> Result<f64, String> {
    let number = field
        .replace(['d', 'D'], "e")
        .replace('−', "-")
        .parse::<f64>()
        .ok();
    let number = number.filter(|number| (*number as f32).is_finite());
    number.ok_or_else(|| format!("{} is not a finite number", quote(field)))
}

/// The start of some text from the file, safe to print.
fn quote(text: &str) -> String {
    let start = String::from_iter(text.chars().take(60));
    let more = if start.len() < text.len() { "..." } else { "" };
    format!("{start:?}{more}")
}
