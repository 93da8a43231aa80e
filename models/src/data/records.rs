//! A file's records, one after another.

use std::{fmt, fs::File, io::Read, path::Path, sync::Arc};

use stepscope::{data::TextFile, prelude::*};

use super::{Record, json, parquet, record::Source, table};

enum Reader {
    Json(Box<json::Objects>),
    Table(Box<table::Rows>),
    Parquet(Box<parquet::Rows>),
    Failed,
}

/// The records of a file of any size, in order and in little memory: JSON Lines, a JSON list of objects,
/// a [table](stepscope::data::Table) with a header, or Parquet. The first error ends them.
///
/// ```
/// # let path = std::env::temp_dir().join("stepscope-doc.jsonl");
/// std::fs::write(&path, "{\"text\": \"one\"}\n{\"txt\": \"two\"}\n")?;
/// let records = Vec::from_iter(stepscope_models::Records::open(&path)?.flatten());
/// assert_eq!(records[0].text("text")?, "one");
/// assert!(records[1].text("text").unwrap_err().to_string().contains("line 2"));
/// # Ok::<(), stepscope::Error>(())
/// ```
pub struct Records {
    reader: Reader,
    pub(super) source: Arc<Source>,
}

/// What is left of a file's name after any `.gz`, from its last dot on.
fn extension(path: &Path) -> String {
    let name = crate::files::file_name(path).to_lowercase();
    name.trim_end_matches(".gz")
        .rsplit_once('.')
        .map_or("", |(_, last)| last)
        .to_owned()
}

fn is_parquet(path: &Path) -> bool {
    let mut start = [0; 4];
    let has_mark = path.is_file()
        && File::open(path)
            .and_then(|mut file| file.read_exact(&mut start))
            .is_ok()
        && start == *b"PAR1";
    has_mark || extension(path) == "parquet"
}

fn is_json(path: &Path, file: &mut TextFile) -> Result<bool> {
    let signs = file
        .peek()?
        .iter()
        .copied()
        .filter(|byte| !byte.is_ascii_whitespace());
    let starts_so = matches!(
        Vec::from_iter(signs.take(3))[..],
        [b'{', b'"', _] | [b'[', b'{', b'"']
    );
    Ok(starts_so || ["json", "jsonl", "ndjson"].contains(&&*extension(path)))
}

impl Records {
    fn new(path: &Path, reader: Reader) -> Self {
        let unit = if matches!(reader, Reader::Parquet(_)) {
            "row"
        } else {
            "line"
        };
        Records {
            reader,
            source: Arc::new(Source {
                path: path.to_owned(),
                unit,
            }),
        }
    }

    /// Tells the format from the file's start and its name. What is neither JSON nor Parquet is a table.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let table = |file| {
            Ok(Records::new(
                path.as_ref(),
                Reader::Table(Box::new(table::Rows::new(file)?)),
            ))
        };
        Records::open_or_text(&path)?.or_else(table)
    }

    /// As [`Records::open`], but only a `.csv` or `.tsv` file is a table, and any other comes back as plain text.
    pub fn open_or_text(path: impl AsRef<Path>) -> Result<Result<Self, TextFile>> {
        let path = path.as_ref();
        if is_parquet(path) {
            return Ok(Ok(Records::new(
                path,
                Reader::Parquet(Box::new(parquet::Rows::open(path)?)),
            )));
        }
        let mut file = TextFile::open(path)?;
        Ok(match (is_json(path, &mut file)?, &*extension(path)) {
            (true, _) => Ok(Records::new(
                path,
                Reader::Json(Box::new(json::Objects::new(file))),
            )),
            (_, "csv" | "tsv") => Ok(Records::new(
                path,
                Reader::Table(Box::new(table::Rows::new(file)?)),
            )),
            _ => Err(file),
        })
    }
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        let next = match &mut self.reader {
            Reader::Json(objects) => objects.next(),
            Reader::Table(rows) => rows.next(),
            Reader::Parquet(rows) => rows.next(),
            Reader::Failed => Ok(None),
        };
        let next = next
            .inspect_err(|_| self.reader = Reader::Failed)
            .transpose()?;
        Some(next.map(|(place, fields)| Record {
            source: self.source.clone(),
            place,
            fields,
        }))
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Records({:?})", self.source.path)
    }
}
