//! Molecules and their docking scores: read from a table, or made up.

use std::path::Path;

use stepscope::prelude::*;

use crate::common::{self, Outcome};

pub struct Molecule {
    pub smiles: String,
    /// Lower is better.
    pub score: f32,
}

/// A header is looked for in this many lines.
const MAX_PREAMBLE: usize = 20;

const SEPARATORS: [char; 5] = ['\t', ';', ',', '|', ' '];

/// What spreadsheets call the rows that they add below a table.
const SUMMARIES: [&str; 5] = ["total", "grand total", "sum", "mean", "average"];

/// No docking score comes near this, and its square is still an `f32`.
const MAX_SCORE: f32 = 1e15;

/// The cells of a line. A separator between double quotes is text.
fn cells(line: &str, separator: char) -> Vec<&str> {
    let mut quoted = false;
    let cells = line.split(|c| {
        quoted ^= c == '"';
        c == separator && !quoted
    });
    let cells = cells.map(|cell| cell.trim().trim_matches('"').trim());
    cells
        .filter(|cell| separator != ' ' || !cell.is_empty())
        .collect()
}

/// Also with the minus sign and the decimal comma that a spreadsheet may write.
fn number(cell: &str) -> Option<f32> {
    let plain = cell.replace('\u{2212}', "-").replace(',', ".");
    plain
        .parse()
        .ok()
        .filter(|score: &f32| score.abs() < MAX_SCORE)
}

#[derive(Clone, Copy)]
struct Layout {
    separator: char,
    smiles: usize,
    score: usize,
    columns: usize,
}

impl Layout {
    fn of_header(line: &str) -> Option<Layout> {
        let line = line.to_lowercase();
        SEPARATORS.into_iter().find_map(|separator| {
            let names = cells(&line, separator);
            let column = |word: &str| {
                let exact = names.iter().position(|name| *name == word);
                let mut like = (0..names.len())
                    .filter(|column| separator != ' ' && names[*column].contains(word));
                exact.or(like.next().filter(|_| like.next().is_none()))
            };
            let (smiles, score) = (column("smiles")?, column("score")?);
            (smiles != score).then_some(Layout {
                separator,
                smiles,
                score,
                columns: names.len(),
            })
        })
    }

    fn of_record(line: &str) -> Option<Layout> {
        let fits = |separator: &char| matches!(cells(line, *separator)[..], [smiles, score] if number(smiles).is_none() && number(score).is_some());
        let separator = SEPARATORS.into_iter().find(fits)?;
        Some(Layout {
            separator,
            smiles: 0,
            score: 1,
            columns: 2,
        })
    }

    fn molecule(self, line: &str) -> Result<Molecule, String> {
        let cells = cells(line, self.separator);
        if cells.iter().skip(self.columns).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {} columns, not {}",
                cells.len(),
                self.columns
            ));
        }
        let cell = |column: usize, name: &str| {
            cells
                .get(column)
                .filter(|cell| !cell.is_empty())
                .ok_or(format!("the {name} is missing"))
        };
        let (smiles, score) = (
            cell(self.smiles, "SMILES")?.to_string(),
            cell(self.score, "score")?,
        );
        if SUMMARIES
            .iter()
            .any(|word| smiles.eq_ignore_ascii_case(word))
        {
            return Err(format!(
                "{smiles:?} is a summary, not a molecule. Remove this row"
            ));
        }
        let score = number(score).ok_or_else(|| format!("{score:?} is not a score"))?;
        Ok(Molecule { smiles, score })
    }
}

/// A table with columns named `smiles` and `score`, or with just those two and no header.
pub fn read(path: &Path) -> Outcome<Vec<Molecule>> {
    let text = common::read_text(path)?;
    let is_blank = |line: &str| {
        line.chars()
            .all(|c| c.is_whitespace() || c == '"' || SEPARATORS.contains(&c))
    };
    let lines = Vec::from_iter(text.lines().zip(1..).filter(|(line, _)| !is_blank(line)));
    let mut start = lines.iter().take(MAX_PREAMBLE).enumerate();
    let headed = start.find_map(|(index, (line, _))| Some((index + 1, Layout::of_header(line)?)));
    let (first, layout) = headed.or_else(|| Some((0, Layout::of_record(lines.first()?.0)?))).ok_or_else(|| {
        let line = lines.first().map_or(1, |(_, number)| *number);
        format!("{path:?}, line {line}: expected a header that names one `smiles` and one `score` column")
    })?;
    for (_, number) in &lines[..first.saturating_sub(1)] {
        eprintln!("{path:?}, line {number}: skipped, since it is above the header");
    }
    let molecule = |(line, number): &(&str, usize)| {
        layout
            .molecule(line)
            .map_err(|fault| format!("{path:?}, line {number}: {fault}").into())
    };
    lines[first..].iter().map(molecule).collect()
}

/// Chains of common fragments, scored by a noisy sum over them.
pub fn make_up() -> Result<Vec<Molecule>> {
    const COUNT: usize = 5000;
    const LENGTH: usize = 6;
    const FRAGMENTS: [&str; 12] = [
        "C",
        "CC",
        "O",
        "N",
        "C(=O)N",
        "c1ccccc1",
        "c1ccncc1",
        "C1CCCC1",
        "C(F)(F)",
        "S(=O)(=O)",
        "C(Cl)",
        "c1nnco1",
    ];
    let effects = Tensor::randn([FRAGMENTS.len()]).to_vec::<f32>()?;
    let noise = Tensor::randn([COUNT]).to_vec::<f32>()?;
    let choices = Tensor::randint(0..FRAGMENTS.len() as i64, [COUNT * LENGTH]).to_vec::<i64>()?;
    let molecule = |(chain, noise): (&[i64], f32)| {
        let effect: f32 = chain
            .iter()
            .map(|fragment| effects[*fragment as usize])
            .sum();
        Molecule {
            smiles: chain
                .iter()
                .map(|fragment| FRAGMENTS[*fragment as usize])
                .collect(),
            score: -7.0 + 0.3 * effect + 0.3 * noise,
        }
    };
    Ok(choices.chunks(LENGTH).zip(noise).map(molecule).collect())
}
