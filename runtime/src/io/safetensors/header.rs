//! The JSON header, read straight into typed entries: a tree of JSON values can take a hundred
//! times the memory of its text.

use std::{collections::BTreeMap, fmt};

use safetensors::tensor::TensorInfo;
use serde::{
    Deserializer, Serialize,
    de::{self, MapAccess, Visitor},
};

use crate::{
    error::{Error, ErrorKind, Result},
    io::{abridged, convert, quoted},
    tensor::Tensor,
};

/// The format's own limit.
pub(super) const MAX_BYTES: u64 = 100_000_000;
const NOTES: &str = "__metadata__";

/// The header's free text.
pub(crate) type Notes = BTreeMap<String, String>;

#[derive(Default, Serialize)]
pub(super) struct Header {
    #[serde(rename = "__metadata__")]
    pub notes: Notes,
    #[serde(flatten)]
    pub entries: BTreeMap<String, TensorInfo>,
}

impl Header {
    /// For tensors that follow each other in this order.
    pub fn describing(tensors: &[(&str, &Tensor)], notes: Notes) -> Result<Header> {
        if tensors.iter().any(|(name, _)| *name == NOTES) {
            return Err(refusal("the format keeps the name `__metadata__`"));
        }
        let mut end = 0;
        let entries = tensors.iter().map(|(name, tensor)| {
            let start = end;
            end += tensor.meta.bytes();
            let info = TensorInfo {
                dtype: convert::encoding(tensor.dtype()),
                shape: tensor.shape().to_vec(),
                data_offsets: (start, end),
            };
            (name.to_string(), info)
        });
        Ok(Header {
            notes,
            entries: entries.collect(),
        })
    }

    /// With its length before it. Equal headers give equal bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut text = serde_json::to_vec(self).map_err(refusal)?;
        text.resize(text.len().next_multiple_of(8), b' ');
        if text.len() as u64 > MAX_BYTES {
            return Err(refusal("its names and notes pass the format's 100 MB"));
        }
        Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
    }

    pub fn parse(text: &[u8]) -> Result<Header, String> {
        let (mut json, mut reader) = (
            serde_json::Deserializer::from_slice(text),
            Reader::default(),
        );
        let read = json.deserialize_map(&mut reader).and_then(|()| json.end());
        match (read.map_err(abridged), reader.inside) {
            (Ok(()), _) => Ok(reader.header),
            (Err(cause), Some(name)) => Err(format!(
                "the entry of {} is damaged: {cause}",
                quoted(&name)
            )),
            (Err(cause), None) => Err(format!("its header is damaged: {cause}")),
        }
    }
}

fn refusal(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Usage, format!("cannot save this: {why}"))
}

// A derived `Deserialize` would hold the flattened entries in a tree first.
#[derive(Default)]
struct Reader {
    header: Header,
    /// The name whose entry is being read.
    inside: Option<String>,
}

impl<'de> Visitor<'de> for &mut Reader {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            self.inside = Some(name.clone());
            if name == NOTES {
                self.header.notes = map.next_value::<Option<Notes>>()?.unwrap_or_default();
            } else if (self.header.entries.insert(name, map.next_value()?)).is_some() {
                return Err(de::Error::custom("two tensors have this name"));
            }
            self.inside = None;
        }
        Ok(())
    }
}
