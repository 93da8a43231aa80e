//! The Python dictionary that starts an `.npy` file.

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    io::{abridged, quoted},
    shape::Shape,
};

/// NumPy's own limit. A plain array's header takes about a hundred bytes.
const MAX_BYTES: usize = 10_000;
/// The most that a header takes, with what comes before its text.
pub(super) const MAX_LEN: u64 = 12 + MAX_BYTES as u64;

pub(super) struct Header {
    pub encoding: Dtype,
    pub big_endian: bool,
    pub column_major: bool,
    pub shape: Shape,
    /// Where the elements start.
    pub len: u64,
}

#[derive(Deserialize)]
struct Dictionary {
    descr: Value,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// Where the header's text starts, and the text.
fn split(start: &[u8]) -> Result<(usize, &[u8]), String> {
    let (at, length) = match start.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]) as usize),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(_) => return Err("it is cut short, or of a version after 3".into()),
        None if start.starts_with(b"PK") => {
            let fault =
                "it is an archive, such as an .npz file. `State::load` reads all its arrays";
            return Err(fault.into());
        }
        None => return Err("it is not an .npy file".into()),
    };
    let text = start[at..].get(..length).filter(|_| length <= MAX_BYTES);
    text.map(|text| (at, text)).ok_or_else(|| {
        format!("its header claims {length} bytes, so it is cut short or passes {MAX_BYTES}")
    })
}

/// The same dictionary in JSON's spelling. Python 2 wrote an `L` after each size.
fn as_json(python: &[u8]) -> String {
    let words = String::from_utf8_lossy(python).replace('L', " ");
    let text = Vec::from_iter(words.split_whitespace()).join(" ");
    let spellings = [
        ("'", "\""),
        ("(", "["),
        (")", "]"),
        (", ", ","),
        (",]", "]"),
        (",}", "}"),
        ("True", "true"),
        ("False", "false"),
    ];
    (spellings.iter()).fold(text, |text, (python, json)| text.replace(python, json))
}

impl Header {
    /// From the first [`MAX_LEN`] bytes of a file, or all of a shorter one.
    pub fn parse(start: &[u8]) -> Result<Header, String> {
        let (at, text) = split(start)?;
        let said: Dictionary = serde_json::from_str(&as_json(text))
            .map_err(|cause| format!("its header is damaged: {}", abridged(cause)))?;
        let not_numbers = |what: &str| {
            format!("it holds {what}, not plain numbers. Save `array.astype('float32')` instead")
        };
        let element = said.descr.as_str().ok_or_else(|| not_numbers("records"))?;
        let encoding = match element.trim_start_matches(['<', '>', '|', '=']) {
            "b1" | "?" => Dtype::BOOL,
            "u1" => Dtype::U8,
            "u2" => Dtype::U16,
            "u4" => Dtype::U32,
            "u8" => Dtype::U64,
            "i1" => Dtype::I8,
            "i2" => Dtype::I16,
            "i4" => Dtype::I32,
            "i8" => Dtype::I64,
            "f2" => Dtype::F16,
            "f4" => Dtype::F32,
            "f8" => Dtype::F64,
            _ => return Err(not_numbers(&quoted(element))),
        };
        Ok(Header {
            encoding,
            big_endian: element.starts_with('>'),
            column_major: said.fortran_order,
            shape: Shape::checked(&said.shape)?,
            len: (at + text.len()) as u64,
        })
    }
}

/// The header of a row-major array, whose type is given as in `<f4`.
pub(super) fn describing(element: &str, shape: &[usize]) -> Vec<u8> {
    let sizes = String::from_iter(shape.iter().map(|size| format!("{size}, ")));
    let text = format!("{{'descr': '{element}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // NumPy starts the elements at a multiple of 64 bytes.
    let length = (10 + text.len() + 1).next_multiple_of(64) - 10;
    let text = format!("{text:0$}\n", length - 1);
    [
        b"\x93NUMPY\x01\x00",
        &(length as u16).to_le_bytes()[..],
        text.as_bytes(),
    ]
    .concat()
}
