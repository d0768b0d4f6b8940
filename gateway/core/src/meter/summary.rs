//! Summaries of requests that can be merged, and the form in which they are stored: whole numbers in LEB128.

/// Figures of some requests that can be stored, and combined with those of others.
pub trait Summary: Default {
    fn merge(&mut self, other: &Self);

    /// The form is stored, so changing it needs a migration.
    fn encode(&self, encoder: &mut Encoder);

    fn decode(decoder: &mut Decoder<'_>) -> Option<Self>;

    fn to_bytes(&self) -> Vec<u8> {
        let mut encoder = Encoder::default();
        self.encode(&mut encoder);
        encoder.0
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut decoder = Decoder(bytes);
        Self::decode(&mut decoder).filter(|_| decoder.0.is_empty())
    }
}

#[derive(Default)]
pub struct Encoder(Vec<u8>);

/// Each call gives `None` for bytes that no [`Encoder`] wrote.
pub struct Decoder<'a>(&'a [u8]);

impl Encoder {
    pub fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    pub fn wide(&mut self, number: i128) {
        self.number(number as u64);
        self.number((number >> 64) as u64);
    }

    pub fn text(&mut self, text: &str) {
        self.number(text.len() as u64);
        self.0.extend(text.as_bytes());
    }
}

impl<'a> Decoder<'a> {
    pub fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = *self.0.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    pub fn wide(&mut self) -> Option<i128> {
        let low = self.number()?;
        Some(i128::from(self.number()?) << 64 | i128::from(low))
    }

    pub fn text(&mut self) -> Option<&'a str> {
        let length = usize::try_from(self.number()?).ok()?;
        std::str::from_utf8(self.0.split_off(..length)?).ok()
    }
}
