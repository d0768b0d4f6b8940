//! Quantises weights as they are loaded.

use std::io;
use std::ops::Range;

use half::{bf16, f16};

use super::{BLOCK, Format, Layout, Rows};

/// A matrix as it would be in another format: Q8_0, Q4_0 or one of floats.
pub struct Quantised<R>(pub R, pub Format);

impl<R: Rows> Rows for Quantised<R> {
    fn layout(&self) -> Layout {
        Layout { format: self.1, ..self.0.layout() }
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        if self.0.layout().format == self.1 {
            return self.0.read(rows, bytes);
        }
        bytes.copy_from_slice(&encode(self.1, &<dyn Rows>::floats(&self.0, rows)?));
        Ok(())
    }
}

/// Panics for a format that is only ever read.
pub fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let blocks = values.as_chunks::<BLOCK>().0.iter();
    let values = values.iter().copied();
    match format {
        Format::F32 => values.flat_map(f32::to_le_bytes).collect(),
        Format::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        Format::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        Format::Q8_0 => blocks.map(eight_bits).collect::<Vec<_>>().into_flattened(),
        Format::Q4_0 => blocks.map(four_bits).collect::<Vec<_>>().into_flattened(),
        _ => panic!("{format} cannot be written"),
    }
}

fn eight_bits(values: &[f32; BLOCK]) -> [u8; 34] {
    let scale = values.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
    let mut block = [0; 34];
    let inverse = inverse(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (level, value) in block[2..].iter_mut().zip(values) {
        *level = ((value * inverse + 0.5_f32.copysign(*value)) as i8).cast_unsigned();
    }
    block
}

/// The levels go from -8 to 7, so the weight that is largest either way is given -8.
fn four_bits(values: &[f32; BLOCK]) -> [u8; 18] {
    let largest = values
        .iter()
        .fold(0.0, |most: f32, &value| if value.abs() > most.abs() { value } else { most });
    let mut block = [0; 18];
    let inverse = inverse(largest / -8.0);
    block[..2].copy_from_slice(&f16::from_f32(largest / -8.0).to_le_bytes());
    let level = |at: usize| ((values[at] * inverse + 8.5) as u8).min(15);
    for (at, pair) in block[2..].iter_mut().enumerate() {
        *pair = level(at) | level(at + 16) << 4;
    }
    block
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}
