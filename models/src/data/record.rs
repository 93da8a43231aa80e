//! One record, which knows its place in its file.

use std::{fmt::Display, path::PathBuf, sync::Arc};

use serde_json::{Map, Value};
use stepscope::prelude::*;

use crate::files::excerpt;

#[derive(Debug)]
pub(super) struct Source {
    pub path: PathBuf,
    /// What its places are called.
    pub unit: &'static str,
}

/// Named values from a file. Names match in any letter case, and every error gives the file and line.
#[derive(Clone, Debug)]
pub struct Record {
    pub(super) source: Arc<Source>,
    pub(super) place: usize,
    pub(super) fields: Map<String, Value>,
}

fn is_rounded(number: f64) -> bool {
    number.abs() >= 2_f64.powi(63)
}

impl Record {
    /// Its file and line, as in `"chats.jsonl", line 7`.
    pub fn place(&self) -> String {
        format!(
            "{:?}, {} {}",
            self.source.path, self.source.unit, self.place
        )
    }

    /// An [`ErrorKind::BadData`] that names its place.
    pub fn fault(&self, fault: impl Display) -> Error {
        Error::new(ErrorKind::BadData, format!("{}: {fault}", self.place()))
    }

    /// All its values, under the names that the file has. An empty cell is null.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    fn field(&self, name: &str) -> Option<&Value> {
        let alike = || {
            self.fields
                .iter()
                .find(|(own, _)| own.trim().eq_ignore_ascii_case(name))
        };
        self.fields.get(name).or_else(|| Some(alike()?.1))
    }

    /// `None` if it is absent, null or an empty cell.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.field(name).filter(|value| !value.is_null())
    }

    /// Whether it has this name, with null or nothing but spaces under it.
    pub fn is_blank(&self, name: &str) -> bool {
        self.field(name).is_some_and(|value| {
            value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
        })
    }

    /// The names, for a message.
    pub(crate) fn listing(&self) -> String {
        let filled = self.fields.iter().filter(|(_, value)| !value.is_null());
        Vec::from_iter(filled.take(20).map(|(name, _)| excerpt(name))).join(", ")
    }

    /// As [`Record::get`], for a value that must be there.
    pub fn value(&self, name: &str) -> Result<&Value> {
        self.get(name).ok_or_else(|| {
            self.fault(format_args!(
                "`{name}` is missing or empty. It has {}",
                self.listing()
            ))
        })
    }

    /// A text that is not blank. A number in JSON or Parquet reads by its value, so 1.10 gives `1.1`.
    /// One too large for 64 bits has lost digits, and is refused.
    pub fn text(&self, name: &str) -> Result<String> {
        match self.value(name)? {
            Value::String(text) if text.trim().is_empty() => {
                Err(self.fault(format_args!("`{name}` is empty")))
            }
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) if number.is_f64() && number.as_f64().is_some_and(is_rounded) => {
                Err(self.fault(format_args!(
                    "`{name}` is a number too large to keep all its digits. Put it in quotes"
                )))
            }
            value @ (Value::Number(_) | Value::Bool(_)) => Ok(value.to_string()),
            _ => Err(self.fault(format_args!("`{name}` is a list or an object, not a text"))),
        }
    }

    /// A finite number.
    pub fn number(&self, name: &str) -> Result<f64> {
        if let Some(number) = self.value(name)?.as_f64() {
            return Ok(number);
        }
        let text = self.text(name)?;
        let number = text
            .trim()
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite());
        number.ok_or_else(|| {
            self.fault(format_args!(
                "`{name}` is {}, which is not a number such as 12.5",
                excerpt(&text)
            ))
        })
    }

    /// The position of its value among `labels`. If those are not numbers, the value may be a position itself.
    pub fn label(&self, name: &str, labels: &[impl AsRef<str>]) -> Result<i64> {
        let (text, number) = (self.text(name)?, self.number(name).ok());
        let (text, labels) = (text.trim(), labels.iter().map(AsRef::as_ref));
        let numbers = labels.clone().map(|label| label.parse::<f64>().ok());
        let found = labels.clone().position(|label| label == text);
        let found = found.or_else(|| {
            labels
                .clone()
                .position(|label| label.eq_ignore_ascii_case(text))
        });
        let found = found.or_else(|| match numbers.clone().any(|own| own.is_some()) {
            true => numbers
                .clone()
                .position(|own| own.is_some() && own == number),
            false => (0..labels.len()).find(|position| Some(*position as f64) == number),
        });
        let unknown = || {
            self.fault(format_args!(
                "`{name}` is {}, which is none of the {} labels",
                excerpt(text),
                labels.len()
            ))
        };
        Ok(found.ok_or_else(unknown)? as i64)
    }

    /// The [text](Record::text) of each.
    pub fn texts(records: &[Record], name: &str) -> Result<Vec<String>> {
        records.iter().map(|record| record.text(name)).collect()
    }

    /// The [label](Record::label) of each, as a tensor.
    pub fn labels(records: &[Record], name: &str, labels: &[impl AsRef<str>]) -> Result<Tensor> {
        let positions = records.iter().map(|record| record.label(name, labels));
        Ok(Tensor::from_vec(
            positions.collect::<Result<_>>()?,
            [records.len()],
        ))
    }
}
