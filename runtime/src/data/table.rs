//! Reading tables of text, as spreadsheets and scripts save them.

use std::{collections::VecDeque, fmt::Display, path::Path};

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::text::{MAX_RECORD_BYTES, TextFile};
use crate::{
    error::{Error, Result},
    sorting::Sorting,
};

/// The separator and the header are looked for in so many lines, or bytes.
const HEAD_LINES: usize = 200;
const HEAD_BYTES: usize = 1 << 22;

/// What spreadsheets call the rows that they add below a table.
const SUMMARIES: [&str; 5] = ["total", "grand total", "sum", "mean", "average"];

/// One row of a [`Table`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// Where it starts in the file, from 1.
    pub line: usize,
    /// Without the empty ones at the end. They keep the spaces around them, unless the header has a space
    /// after each separator.
    pub cells: Vec<String>,
}

/// The rows of a [`TextFile`] whose cells are separated by tabs, semicolons, commas or bars: whichever
/// divides most of its first lines. A `.csv` or `.tsv` file may also have one column. Blank rows are
/// skipped, and a last row of totals is refused.
///
/// Quoting is CSV's, and a quote out of place is an error. Between tabs it is text, as is one that
/// nothing called for, unless the header is quoted. It needs the feature `tables`.
///
/// ```
/// use stepscope::data::Table;
///
/// # let path = std::env::temp_dir().join("stepscope-doc.csv");
/// std::fs::write(&path, "Survey\n\nname;age\n\"Lee; Ann\";31\n")?;
/// let mut table = Table::open(&path)?;
/// assert_eq!(table.header(|cells| cells.len() > 1)?.unwrap().cells, ["name", "age"]);
/// assert_eq!(table.next().unwrap()?.cells, ["Lee; Ann", "31"]);
/// # Ok::<(), stepscope::Error>(())
/// ```
#[derive(Debug)]
pub struct Table {
    file: TextFile,
    /// Lines that have been read from the file, and then rows, and are yet to be given.
    lines: Lines,
    rows: VecDeque<Result<Row>>,
    /// Only `lines` are looked at.
    is_probing: bool,
    /// The file goes on after the lines that are probed.
    is_cut: bool,
    separator: u8,
    parser: Reader,
    style: Style,
    fence: Fence,
    /// Between tabs, a quote has been out of place, so the file's writer does not quote.
    has_bare_quotes: bool,
}

/// How the file's writer sets down cells, as its header shows.
#[derive(Clone, Copy, Debug, Default)]
struct Style {
    /// The number of columns, once that is known.
    width: Option<usize>,
    /// The spaces around a cell are not its own.
    is_padded: bool,
    /// Even a cell that needs no quotes has them.
    quotes_freely: bool,
}

/// Markdown's backticks, around a table that was pasted.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fence {
    Possible,
    Open,
    Past,
}

/// A row of the first lines, as one separator would have it.
struct Trial {
    line: usize,
    /// How many lines it takes, but for blank ones.
    lines: usize,
    /// 0 if its quotes are out of place.
    width: usize,
}

type Lines = VecDeque<(usize, String)>;

/// The one that the file's name promises.
fn named_separator(path: &Path) -> Option<u8> {
    let name = path.to_string_lossy().to_lowercase();
    match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
        "csv" => Some(b','),
        "tsv" => Some(b'\t'),
        _ => None,
    }
}

fn text_at(head: &Lines, line: usize) -> &str {
    let found = head.iter().find(|(number, _)| *number == line);
    found.map_or("", |(_, text)| text.trim_matches('\u{feff}'))
}

/// Whether rows of one cell are a column under its name, and not a title above another separator's table.
fn is_one_column(rows: &[Trial], head: &Lines) -> bool {
    let [first, second, ..] = rows else {
        return false;
    };
    let is_name = (text_at(head, first.line).trim().trim_matches('"').chars())
        .all(|sign| sign.is_alphanumeric() || sign == '_');
    rows.iter().all(|row| row.width == 1)
        && (is_name && second.line == first.line + 1 || rows.iter().any(|row| row.lines > 1))
}

impl Style {
    fn of(rows: &[Trial], head: &Lines, separator: u8) -> Self {
        let mut widths = Vec::from_iter(rows.iter().map(|row| row.width));
        widths.order();
        // A title has fewer cells than most rows.
        let header = rows.iter().find(|row| {
            row.width >= widths[widths.len() / 2] && !text_at(head, row.line).starts_with("# ")
        });
        let Some(header) = header else {
            return Style::default();
        };
        let (text, separator) = (text_at(head, header.line), char::from(separator));
        let unquoted = Vec::from_iter(text.split('"').step_by(2)).join("\"");
        let names = Vec::from_iter(unquoted.split(separator));
        let records = head.iter().filter(|(number, _)| *number > header.line);
        let quotes_every_row = (records.map(|(_, line)| line.trim()))
            .all(|line| line.is_empty() || line.starts_with('"') || line.ends_with('"'));
        Style {
            width: Some(names.len()),
            is_padded: names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' ')),
            quotes_freely: quotes_every_row
                || names.iter().all(|name| ["", "\""].contains(&name.trim())),
        }
    }
}

enum Quote {
    Open,
    Stray,
}

impl Table {
    /// What [`Table::open`] chooses from. Of two that do equally well, it takes the first.
    pub const SEPARATORS: &[u8] = b"\t;|,";

    /// Reads only the first lines.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Table::new(TextFile::open(path)?, Table::SEPARATORS)
    }

    /// As [`Table::open`] for a file that is open, and with other separators to choose from. A space
    /// stands for any number of them.
    pub fn new(mut file: TextFile, separators: &[u8]) -> Result<Self> {
        let (mut head, mut bytes) = (VecDeque::new(), 0);
        while head.len() < HEAD_LINES && bytes < HEAD_BYTES {
            let (number, Some(line)) = (file.line(), file.next_line()?) else {
                break;
            };
            bytes += line.len();
            head.push_back((number, line));
        }
        // Excel's own way to say it.
        let declared = match head.front().map(|(_, line)| line.as_bytes()) {
            Some(&[b's', b'e', b'p', b'=', separator]) => head.pop_front().map(|_| separator),
            _ => None,
        };
        let named = named_separator(&file.path).filter(|named| separators.contains(named));
        let is_cut = !file.peek().is_ok_and(<[u8]>::is_empty);
        let mut table = Table {
            file,
            lines: VecDeque::new(),
            rows: VecDeque::new(),
            is_probing: true,
            is_cut,
            separator: b',',
            parser: Reader::new(),
            style: Style::default(),
            fence: Fence::Possible,
            has_bare_quotes: false,
        };
        let separator = declared
            .or(named.filter(|named| is_one_column(&table.try_out(*named, &head), &head)))
            .or_else(|| table.likeliest(separators, &head))
            .or(named)
            .unwrap_or(b',');
        let rows = table.try_out(separator, &head);
        table.restart(separator, &head);
        (table.style, table.is_probing) = (Style::of(&rows, &head, separator), false);
        Ok(table)
    }

    /// The one whose divided rows take the most lines, so a separator inside quotes cannot outdo it.
    fn likeliest(&mut self, separators: &[u8], head: &Lines) -> Option<u8> {
        let mut best = (0, None);
        for separator in separators {
            let rows = self.try_out(*separator, head);
            let divided = rows.iter().filter(|row| row.width > 1);
            let lines = divided.clone().map(|row| row.lines).sum::<usize>();
            // Spaces divide most text, so they count only where nothing else does.
            let has_rival = best.0 > 0 && *separator == b' ';
            if lines > best.0
                && divided.count() >= rows.len().div_ceil(2).max(rows.len().min(2))
                && !has_rival
            {
                best = (lines, Some(*separator));
            }
        }
        best.1
    }

    fn try_out(&mut self, separator: u8, head: &Lines) -> Vec<Trial> {
        self.restart(separator, head);
        let mut rows = Vec::<Trial>::new();
        loop {
            let start = head.len() - self.lines.len();
            let Some(row) = self.split_row().transpose() else {
                return rows;
            };
            let taken = head.range(start..head.len() - self.lines.len());
            let written = taken.filter(|(_, text)| !text.trim().is_empty());
            let (line, width) = match row {
                Ok(row) => (row.line, row.cells.len()),
                Err(_) => {
                    let line = written.clone().next().map_or(0, |(number, _)| *number);
                    // Its quote may be closed further on.
                    let above = rows.last().filter(|_| self.is_cut && self.lines.is_empty());
                    (line, above.map_or(0, |above| above.width))
                }
            };
            let lines = written.filter(|(number, _)| *number >= line).count();
            rows.push(Trial { line, lines, width });
        }
    }

    fn restart(&mut self, separator: u8, head: &Lines) {
        self.parser = ReaderBuilder::new().delimiter(separator).build();
        (self.separator, self.lines) = (separator, head.clone());
        (self.fence, self.has_bare_quotes) = (Fence::Possible, false);
    }

    /// An error that names this file and one of its lines.
    pub fn fault(&self, line: usize, fault: impl Display) -> Error {
        self.file.fault(line, fault)
    }

    /// The next rows, up to 200, which stay to be given.
    pub fn head(&mut self) -> impl Iterator<Item = &Row> + Clone {
        self.look_ahead(HEAD_LINES);
        self.rows.iter().flatten()
    }

    /// Takes the first of the [next rows](Table::head) that `is_header` accepts, and skips the titles
    /// above it. Its names have no spaces around them. If there is none, no row is taken.
    pub fn header(&mut self, mut is_header: impl FnMut(&[String]) -> bool) -> Result<Option<Row>> {
        self.look_ahead(HEAD_LINES);
        let names = |row: &Row| Vec::from_iter(row.cells.iter().map(|cell| cell.trim().to_owned()));
        let found = self
            .rows
            .iter()
            .position(|row| row.as_ref().is_ok_and(|row| is_header(&names(row))));
        let header = found.and_then(|found| self.rows.drain(..=found).next_back());
        Ok(header.transpose()?.map(|row| Row {
            cells: names(&row),
            ..row
        }))
    }

    fn look_ahead(&mut self, rows: usize) {
        let mut bytes = 0;
        while self.rows.len() < rows
            && bytes < HEAD_BYTES
            && self.rows.back().is_none_or(Result::is_ok)
        {
            let Some(row) = self.split_row().transpose() else {
                break;
            };
            bytes += row
                .iter()
                .flat_map(|row| &row.cells)
                .map(String::len)
                .sum::<usize>();
            self.rows.push_back(row);
        }
    }

    fn next_line(&mut self) -> Result<Option<(usize, String)>> {
        if !self.lines.is_empty() || self.is_probing {
            return Ok(self.lines.pop_front());
        }
        let number = self.file.line();
        Ok(self.file.next_line()?.map(|line| (number, line)))
    }

    /// The next row that is not blank.
    fn split_row(&mut self) -> Result<Option<Row>> {
        while let Some((line, text)) = self.next_line()? {
            // Joined files keep their marks, and old ones end in a Ctrl-Z.
            let text = text.trim_matches(['\u{feff}', '\x1a']);
            match (self.fence, text.strip_prefix("```")) {
                (Fence::Possible, Some(tag)) if tag.chars().all(char::is_alphanumeric) => {
                    self.fence = Fence::Open;
                    continue;
                }
                (Fence::Open, Some("")) => {
                    self.fence = Fence::Possible;
                    continue;
                }
                _ => {}
            }
            let mut cells = self.cells(line, text)?;
            while cells
                .pop_if(|cell| cell.trim_matches(' ').is_empty())
                .is_some()
            {}
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                let is_title = cells.len() == 1 && self.style.width != Some(1);
                if self.fence == Fence::Possible && !is_title {
                    self.fence = Fence::Past;
                }
                return Ok(Some(Row { line, cells }));
            }
        }
        Ok(None)
    }

    /// Of the row that starts with this line.
    fn cells(&mut self, line: usize, first: &str) -> Result<Vec<String>> {
        let (mut text, mut further) = (format!("{first}\n"), Vec::new());
        let mut outcome = self.split(&text);
        while matches!(outcome, Err(Quote::Open)) && text.len() <= MAX_RECORD_BYTES {
            let Some((number, next)) = self.next_line()? else {
                break;
            };
            text.extend([&*next, "\n"]);
            if next.replace("\"\"", "").contains('"') {
                outcome = self.split(&text);
            }
            further.push((number, next));
        }
        let may_close_later = self.is_probing && self.is_cut && matches!(outcome, Err(Quote::Open));
        match outcome {
            Ok(cells) if self.is_quoting_meant(&cells) => {
                Ok(cells.into_iter().map(|(cell, _)| cell).collect())
            }
            _ if self.separator == b'\t' && !may_close_later => {
                self.has_bare_quotes |= outcome.is_err();
                further
                    .into_iter()
                    .rev()
                    .for_each(|line| self.lines.push_front(line));
                Ok(first.split('\t').map(|cell| self.unpadded(cell)).collect())
            }
            Err(Quote::Open) => Err(self.fault(line, "a quote is never closed")),
            _ => Err(self.fault(
                line,
                "a quoted cell goes on after its closing quote. Inside one, write a quote twice",
            )),
        }
    }

    fn unpadded(&self, cell: &str) -> String {
        match self.style.is_padded || self.separator == b' ' {
            true => cell.trim().to_owned(),
            false => cell.to_owned(),
        }
    }

    /// Between tabs, a writer quotes all texts, or those that need it, or none.
    fn is_quoting_meant(&self, cells: &[(String, bool)]) -> bool {
        let fits =
            !self.has_bare_quotes && self.style.width.is_none_or(|width| width == cells.len());
        let is_called_for = |cell: &String| match (cell.contains('\t'), cell.contains('\n')) {
            (false, false) => self.style.quotes_freely || cell.is_empty() || cell.contains('"'),
            // Or else one row's text opens a quote, and a later one's closes it.
            (true, true) => fits,
            _ => true,
        };
        self.separator != b'\t'
            || (cells.iter()).all(|(cell, is_quoted)| !is_quoted || is_called_for(cell))
    }

    /// Each cell, and whether it was quoted. The text ends in a line end.
    fn split(&mut self, text: &str) -> Result<Vec<(String, bool)>, Quote> {
        let (mut rest, mut cells, mut buffer) = (text, Vec::new(), vec![0; text.len()]);
        self.parser.reset();
        loop {
            let unspaced = rest.trim_start_matches(' ');
            if unspaced == "\n" {
                cells.push((String::new(), false));
                return Ok(cells);
            }
            if unspaced.starts_with('"') || self.separator == b' ' {
                rest = unspaced;
            }
            let (ReadFieldResult::Field { record_end }, read, written) =
                self.parser.read_field(rest.as_bytes(), &mut buffer)
            else {
                return Err(Quote::Open);
            };
            let raw = &rest[..read - 1];
            cells.push(match raw.starts_with('"') {
                false => (self.unpadded(raw), false),
                true => {
                    let raw = raw.trim_end();
                    let cell = String::from_utf8_lossy(&buffer[..written - (read - 1 - raw.len())]);
                    if raw != format!("\"{}\"", cell.replace('"', "\"\"")) {
                        return Err(Quote::Stray);
                    }
                    (cell.into_owned(), true)
                }
            });
            rest = &rest[read..];
            if record_end {
                return Ok(cells);
            }
        }
    }
}

impl Iterator for Table {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        self.look_ahead(1);
        let row = self.rows.pop_front()?;
        self.look_ahead(1);
        let is_figure = |cell: &String| !cell.contains(char::is_alphabetic);
        match row.as_ref().map(|row| (row.line, &row.cells[..])) {
            Ok((line, [word, figures @ ..]))
                if self.rows.is_empty()
                    && SUMMARIES
                        .iter()
                        .any(|summary| word.trim().eq_ignore_ascii_case(summary))
                    && !figures.is_empty()
                    && figures.iter().all(is_figure) =>
            {
                Some(Err(self.fault(
                    line,
                    format_args!("{word:?} starts a summary, not a record. Remove this row"),
                )))
            }
            _ => Some(row),
        }
    }
}
