//! Reading text as people save it.

use std::{
    fmt::{self, Display},
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;

use crate::{
    error::{Error, ErrorKind, Result},
    io::unreadable,
};

const PIECE: usize = 1 << 16;

/// Of a line, and of a table's row.
pub(super) const MAX_RECORD_BYTES: usize = 1 << 28;

/// A text file of any size, as a stream of UTF-8 whose lines end in `\n`. It may be compressed by gzip,
/// and be UTF-8 or, with a byte-order mark, UTF-16. It needs the feature `tables`.
///
/// ```
/// # let path = std::env::temp_dir().join("stepscope-doc.txt");
/// std::fs::write(&path, "\u{feff}one\r\ntwo")?;
/// assert_eq!(stepscope::data::TextFile::open(&path)?.whole()?, "one\ntwo");
/// # Ok::<(), stepscope::Error>(())
/// ```
pub struct TextFile {
    pub(super) path: PathBuf,
    bytes: Box<dyn BufRead + Send>,
    /// `None` if the bytes pass as they are.
    decoder: Option<Decoder>,
    piece: Vec<u8>,
    taken: usize,
    has_ended: bool,
    /// What follows the piece is not text.
    is_malformed: bool,
    follows_return: bool,
    line: usize,
}

impl TextFile {
    /// Nothing is read twice, so it may be a pipe.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause| unreadable(path, cause);
        let mut file = BufReader::with_capacity(PIECE, File::open(path).map_err(failed)?);
        let mut bytes: Box<dyn BufRead + Send> = match file.fill_buf().map_err(failed)? {
            [0x1f, 0x8b, ..] => {
                Box::new(BufReader::with_capacity(PIECE, MultiGzDecoder::new(file)))
            }
            _ => Box::new(file),
        };
        // UTF-16 with no mark would pass for UTF-8.
        let is_malformed = matches!(bytes.fill_buf().map_err(failed)?, [0, ..] | [_, 0, ..]);
        Ok(TextFile {
            path: path.to_owned(),
            bytes,
            decoder: Some(UTF_8.new_decoder()),
            piece: Vec::new(),
            taken: 0,
            has_ended: false,
            is_malformed,
            follows_return: false,
            line: 1,
        })
    }

    /// As [`open`](Self::open), for a reader of bytes, to which Latin-1 and the like are as good as UTF-8.
    /// Only UTF-16 is decoded; the rest loses any byte-order mark, and gets these line ends.
    pub fn open_as_bytes(path: impl AsRef<Path>) -> Result<Self> {
        let mut file = Self::open(&path)?;
        let start = file.bytes.fill_buf();
        let start = start.map_err(|cause| unreadable(path.as_ref(), cause))?;
        let (encoding, mark) = Encoding::for_bom(start).unwrap_or((UTF_8, 0));
        if encoding == UTF_8 {
            file.bytes.consume(mark);
            file.decoder = None;
        }
        Ok(file)
    }

    /// The number of the line that the next byte is on, from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// An [`ErrorKind::BadData`] that names this file and one of its lines.
    pub fn fault(&self, line: usize, fault: impl Display) -> Error {
        Error::new(
            ErrorKind::BadData,
            format!("{:?}, line {line}: {fault}", self.path),
        )
    }

    /// The next of the text, which is empty only at its end. [`BufRead::consume`] passes over it.
    pub fn peek(&mut self) -> Result<&[u8]> {
        while self.taken == self.piece.len() {
            if self.is_malformed {
                return Err(self.fault(self.line, "this is not UTF-8 text. Save the file as UTF-8"));
            }
            if self.has_ended {
                break;
            }
            let bytes = self
                .bytes
                .fill_buf()
                .map_err(|cause| unreadable(&self.path, cause))?;
            self.has_ended = bytes.is_empty();
            let mut read = bytes.len();
            self.piece = match &mut self.decoder {
                None => bytes.to_vec(),
                Some(decoder) => {
                    let mut text = String::with_capacity(2 * PIECE);
                    let decoded = decoder.decode_to_string_without_replacement(
                        bytes,
                        &mut text,
                        self.has_ended,
                    );
                    self.is_malformed = matches!(decoded.0, DecoderResult::Malformed(..));
                    read = decoded.1;
                    text.into_bytes()
                }
            };
            self.bytes.consume(read);
            self.taken = 0;
            if self.follows_return || self.piece.contains(&b'\r') {
                self.piece.retain_mut(|byte| {
                    let ends_a_pair = self.follows_return && *byte == b'\n';
                    self.follows_return = *byte == b'\r';
                    if self.follows_return {
                        *byte = b'\n';
                    }
                    !ends_a_pair
                });
            }
        }
        Ok(&self.piece[self.taken..])
    }

    /// The next line, without its end. One of more than 256 MiB is refused.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let (mut line, number) = (String::new(), self.line);
        self.by_ref()
            .take(MAX_RECORD_BYTES as u64 + 4)
            .read_line(&mut line)?;
        if line.len() > MAX_RECORD_BYTES {
            return Err(self.fault(number, "it is longer than 256 MiB"));
        }
        let is_there = !line.is_empty();
        line.truncate(line.len() - usize::from(line.ends_with('\n')));
        Ok(is_there.then_some(line))
    }

    /// All the rest.
    pub fn whole(mut self) -> Result<String> {
        let mut text = String::new();
        self.read_to_string(&mut text)?;
        Ok(text)
    }
}

impl Read for TextFile {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(bytes)?;
        self.consume(count);
        Ok(count)
    }
}

impl BufRead for TextFile {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.peek().map_err(io::Error::other)
    }

    fn consume(&mut self, count: usize) {
        let passed = &self.piece[self.taken..][..count];
        self.line += passed.iter().filter(|byte| **byte == b'\n').count();
        self.taken += count;
    }
}

impl fmt::Debug for TextFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "TextFile({:?}, line {})", self.path, self.line)
    }
}
