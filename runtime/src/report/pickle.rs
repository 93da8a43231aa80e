//! Writing plain values in Python's pickle format, protocol 2.

pub(super) enum Pickle {
    Int(u64),
    Text(String),
    List(Vec<Pickle>),
    Dict(Vec<(&'static str, Pickle)>),
}

const PROTOCOL: [u8; 2] = [0x80, 2];
const BININT: u8 = b'J';
const LONG1: u8 = 0x8a;
const BINUNICODE: u8 = b'X';
const EMPTY_LIST: u8 = b']';
const EMPTY_DICT: u8 = b'}';
const MARK: u8 = b'(';
const APPENDS: u8 = b'e';
const SETITEMS: u8 = b'u';
const STOP: u8 = b'.';

fn write_text(text: &str, bytes: &mut Vec<u8>) {
    bytes.push(BINUNICODE);
    bytes.extend((text.len() as u32).to_le_bytes());
    bytes.extend(text.bytes());
}

impl Pickle {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = PROTOCOL.to_vec();
        self.write(&mut bytes);
        bytes.push(STOP);
        bytes
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        match self {
            Pickle::Int(number @ ..0x8000_0000) => {
                bytes.push(BININT);
                bytes.extend((*number as u32).to_le_bytes());
            }
            Pickle::Int(number) => {
                // The fewest bytes that leave the sign bit clear, as Python writes it.
                let length = (number.ilog2() as usize + 1) / 8 + 1;
                bytes.extend([LONG1, length as u8]);
                bytes.extend(&u128::from(*number).to_le_bytes()[..length]);
            }
            Pickle::Text(text) => write_text(text, bytes),
            Pickle::List(items) => {
                bytes.extend([EMPTY_LIST, MARK]);
                items.iter().for_each(|item| item.write(bytes));
                bytes.push(APPENDS);
            }
            Pickle::Dict(entries) => {
                bytes.extend([EMPTY_DICT, MARK]);
                for (key, value) in entries {
                    write_text(key, bytes);
                    value.write(bytes);
                }
                bytes.push(SETITEMS);
            }
        }
    }
}

impl From<usize> for Pickle {
    fn from(number: usize) -> Self {
        Pickle::Int(number as u64)
    }
}

impl From<&str> for Pickle {
    fn from(text: &str) -> Self {
        Pickle::Text(text.to_owned())
    }
}
