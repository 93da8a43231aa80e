//! As much of the Protocol Buffers encoding as event files need.

#[derive(Default)]
pub(super) struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn key(self, field: u64, wire_type: u64) -> Self {
        self.varint(field << 3 | wire_type)
    }

    pub fn integer(self, field: u64, value: u64) -> Self {
        self.key(field, 0).varint(value)
    }

    pub fn double(self, field: u64, value: f64) -> Self {
        self.key(field, 1).raw(&value.to_le_bytes())
    }

    pub fn float(self, field: u64, value: f32) -> Self {
        self.key(field, 5).raw(&value.to_le_bytes())
    }

    pub fn bytes(self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        self.key(field, 2).varint(bytes.len() as u64).raw(bytes)
    }

    pub fn doubles(self, field: u64, values: &[f64]) -> Self {
        self.bytes(
            field,
            Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())),
        )
    }

    pub fn message(self, field: u64, inner: Message) -> Self {
        self.bytes(field, inner.0)
    }
}
