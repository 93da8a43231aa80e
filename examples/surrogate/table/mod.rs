//! Reading molecules and their scores from a table.

#[cfg(test)]
mod tests;

use std::path::Path;

use stepscope::data::{Row, Table, TextFile};

use crate::{
    common::{
        Numbers, Outcome, all_rows,
        columns::{ColumnPair, describe, is_numbered, name, names_ids, place_prefix, places},
        number,
    },
    library::Molecule,
    smiles,
};

/// No docking score comes near this, and its square is still an `f32`.
const MAX_SCORE: f32 = 1e15;

const REMEDY: &str =
    "Say which hold the SMILES and the score with --columns, such as --columns 2,3";

/// A table with columns named `smiles` and `score`, with just those two, or with those of `chosen`.
pub fn read(path: &Path, chosen: Option<&ColumnPair>) -> Outcome<Vec<Molecule>> {
    let mut table = Table::new(TextFile::open(path)?, b"\t;,| ")?;
    let rows = all_rows(&mut table)?;
    let (above, records) = rows.split_at(header(&rows, chosen).map_or(0, |header| header + 1));
    let top = above.last().or(records.first());
    let top = top.ok_or_else(|| format!("{path:?} is empty"))?;
    let header = above.last().map_or(&[][..], |header| &header.cells);
    let width = top.cells.len();
    let places = match chosen {
        Some(chosen) => chosen.find(header, width),
        None if header.is_empty() || is_numbered(header) => unnamed(header, width, records),
        None => named(header).and_then(|places| unrivalled(places, header, records)),
    };
    let places = places.map_err(|cause| table.fault(top.line, cause))?;

    let (mut molecules, mut numbers) = (Vec::new(), Numbers::default());
    // Files that were joined repeat their header.
    for row in records.iter().filter(|row| row.cells != header) {
        let molecule = molecule(row, places, width, &mut numbers);
        molecules.push(molecule.map_err(|cause| table.fault(row.line, cause))?);
    }
    if let Some((line, cause)) = numbers.doubt() {
        return Err(table.fault(line, cause).into());
    }
    for title in &above[..above.len().saturating_sub(1)] {
        eprintln!(
            "{path:?}, line {}: skipped, since it is above the header",
            title.line
        );
    }
    let [smiles, score] = places.map(|place| describe(header, place));
    eprintln!("reading SMILES from {smiles}, and scores from {score}");
    Ok(molecules)
}

/// Of the rows above the first molecule, the last that names the columns, or else the last of all.
fn header(rows: &[Row], chosen: Option<&ColumnPair>) -> Option<usize> {
    let has_molecule = |row: &Row| row.cells.iter().any(|cell| smiles::is_spelled_as_one(cell));
    let has_number = |row: &Row| row.cells.iter().any(|cell| number(cell).is_some());
    let above = &rows[..rows
        .iter()
        .take_while(|row| !(has_molecule(row) && has_number(row)))
        .count()];
    let names_columns = |row: &Row| {
        chosen.is_some_and(|chosen| chosen.is_named_by(&row.cells)) || named(&row.cells).is_ok()
    };
    let could_name = |row: &Row| {
        // `pIC50` is spelled as a molecule, but leaves its rings open.
        let is_data = has_number(row) || row.cells.iter().any(|cell| is_molecule(cell));
        is_numbered(&row.cells) || row.cells.len() > 1 && !is_data
    };
    above
        .iter()
        .rposition(names_columns)
        .or_else(|| above.iter().rposition(could_name))
}

fn named(header: &[String]) -> Result<[usize; 2], String> {
    let column = |word: &str| {
        let mut found = places(header, |name| name == word);
        if found.is_empty() {
            found = places(header, |name| name.contains(word) && !is_derived(name));
        }
        match found[..] {
            [only] => Ok(only),
            [one, other, ..] => Err(format!(
                "{:?} and {:?} could both be the `{word}` column. {REMEDY}",
                header[one], header[other]
            )),
            [] => Err(no_header()),
        }
    };
    match [column("smiles")?, column("score")?] {
        [smiles, score] if smiles == score => Err(no_header()),
        places => Ok(places),
    }
}

fn is_derived(name: &str) -> bool {
    names_ids(name) || name.contains("rank")
}

fn is_molecule(cell: &str) -> bool {
    smiles::is_spelled_as_one(cell) && smiles::closes_its_rings(cell)
}

/// A name that only holds the word, such as `sa_score`, counts where no other column has numbers.
fn unrivalled(found: [usize; 2], header: &[String], records: &[Row]) -> Result<[usize; 2], String> {
    let has_numbers = |column: usize| {
        let mut cells = records.iter().filter_map(|row| row.cells.get(column));
        cells.any(|cell| number(cell).is_some())
    };
    let mut others = places(header, |name| !is_derived(name)).into_iter();
    match others.find(|column| !found.contains(column) && has_numbers(*column)) {
        Some(other) if name(&header[found[1]]) != "score" => Err(format!(
            "{:?} and {:?} could both be the `score` column. {REMEDY}",
            header[found[1]], header[other]
        )),
        _ => Ok(found),
    }
}

fn no_header() -> String {
    format!("expected a header that names one `smiles` and one `score` column. {REMEDY}")
}

/// Two columns after any index, so long as neither holds ids.
fn unnamed(header: &[String], width: usize, records: &[Row]) -> Result<[usize; 2], String> {
    let first = header
        .iter()
        .take_while(|cell| names_ids(&name(cell)))
        .count();
    if width != first + 2 {
        return Err(no_header());
    }
    let cells = |column: usize| records.iter().filter_map(move |row| row.cells.get(column));
    if cells(first).filter(|cell| is_molecule(cell)).count() * 2 <= records.len() {
        return Err(format!(
            "column {} does not hold SMILES. {REMEDY}",
            first + 1
        ));
    }
    let is_count = |cell: &String| number(cell).is_some_and(|it| it >= 0.0 && it.fract() == 0.0);
    if cells(first + 1).all(is_count) {
        let (smiles, score, at) = (first + 1, first + 2, place_prefix(header));
        return Err(format!(
            "column {score} seems to hold ids. If they are scores, give --columns {at}{smiles},{at}{score}"
        ));
    }
    Ok([first, first + 1])
}

fn molecule(
    row: &Row,
    [smiles, score]: [usize; 2],
    width: usize,
    numbers: &mut Numbers,
) -> Result<Molecule, String> {
    if row.cells.len() > width {
        return Err(format!("it has {} columns, not {width}", row.cells.len()));
    }
    let cell = |column: usize, name: &str| {
        let cell = row.cells.get(column).filter(|cell| !cell.is_empty());
        cell.ok_or_else(|| format!("the {name} is missing"))
    };
    let (smiles, score) = (cell(smiles, "SMILES")?.clone(), cell(score, "score")?);
    if !smiles::is_spelled_as_one(&smiles) {
        return Err(format!("{smiles:?} is not a SMILES"));
    }
    let value = numbers
        .read(row.line, score)
        .filter(|score| score.abs() < MAX_SCORE);
    let score = value.ok_or_else(|| format!("{score:?} is not a score"))?;
    Ok(Molecule { smiles, score })
}
