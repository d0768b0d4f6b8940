//! The ways in which files store weights.

mod decode;
mod encode;
mod mxfp4;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;

pub use self::decode::decode;
pub(crate) use self::decode::{Block, IQ4_VALUES, block};
pub use self::encode::{Quantised, encode};
pub use self::mxfp4::mxfp4_from_safetensors;
pub(crate) use self::mxfp4::{MXFP4_VALUES, mxfp4_scale};

/// The weights that share a scale.
pub const BLOCK: usize = 32;

/// Laid out as in GGUF files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[allow(non_camel_case_types, reason = "they are known by these names")]
pub enum Format {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q5_0,
    Q4_1,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
    Q2_K,
    Q3_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

/// A matrix that is read piece by piece, so that it need never be in memory twice.
pub trait Rows: Sync {
    fn layout(&self) -> Layout;

    /// `bytes` is exactly as long as those rows are.
    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub format: Format,
    pub rows: usize,
    /// A whole number of the format's units.
    pub width: usize,
}

/// A matrix in memory.
pub struct Stored(pub Layout, pub Vec<u8>);

impl Format {
    /// The weights and the bytes of its smallest whole piece.
    pub fn unit(self) -> (usize, usize) {
        match self {
            Format::F32 => (1, 4),
            Format::F16 | Format::BF16 => (1, 2),
            Format::Q8_0 => (32, 34),
            Format::Q4_0 => (32, 18),
            Format::Q5_0 => (32, 22),
            Format::Q4_1 => (32, 20),
            Format::Q5_1 => (32, 24),
            Format::Q4_K => (256, 144),
            Format::Q5_K => (256, 176),
            Format::Q6_K => (256, 210),
            Format::Q2_K => (256, 84),
            Format::Q3_K => (256, 110),
            Format::IQ4_NL => (32, 18),
            Format::IQ4_XS => (256, 136),
            Format::MXFP4 => (32, 17),
        }
    }

    pub fn is_quantised(self) -> bool {
        self.unit().0 > 1
    }
}

impl Layout {
    pub fn row_bytes(&self) -> usize {
        let (weights, bytes) = self.format.unit();
        self.width / weights * bytes
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

impl dyn Rows + '_ {
    /// Row after row.
    pub fn floats(&self, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let layout = self.layout();
        let mut bytes = vec![0; rows.len() * layout.row_bytes()];
        self.read(rows, &mut bytes)?;
        Ok(decode(layout.format, &bytes))
    }
}

impl Rows for Stored {
    fn layout(&self) -> Layout {
        self.0
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.1[rows.start * self.0.row_bytes()..][..bytes.len()]);
        Ok(())
    }
}
