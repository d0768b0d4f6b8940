//! Reads stored weights.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{BLOCK, Format};

/// One block of any quantised format, with a byte for each weight.
#[derive(Clone, Copy, Default)]
pub(crate) struct Block {
    /// Signed in Q8_0, and unsigned in the others.
    pub levels: [u8; BLOCK],
    pub scale: f16,
    /// In Q4_1, Q5_1, Q4_K and Q5_K, what `factors[1]` is multiplied by to give the amount taken off each weight.
    pub floor: f16,
    /// In those formats, the first factor multiplies the scale. In Q6_K each does, signed, for half the block.
    pub factors: [u8; 2],
}

pub fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    let pairs = bytes.as_chunks().0.iter().copied();
    match format {
        Format::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        Format::F16 => pairs.map(f16::from_le_bytes).collect::<Vec<_>>().to_f32_vec(),
        Format::BF16 => pairs
            .map(|pair| f32::from_bits(u32::from(bf16::from_le_bytes(pair).to_bits()) << 16))
            .collect(),
        _ => {
            let (weights, unit_bytes) = format.unit();
            let blocks = 0..bytes.len() / unit_bytes * weights / BLOCK;
            blocks.flat_map(|number| block(format, bytes, number).values(format)).collect()
        }
    }
}

/// Takes a block from a row of a quantised format.
pub(crate) fn block(format: Format, row: &[u8], number: usize) -> Block {
    let (weights, unit_bytes) = format.unit();
    let unit = number / (weights / BLOCK);
    let part = number % (weights / BLOCK);
    let unit = &row[unit * unit_bytes..][..unit_bytes];
    let half_at = |at: usize| f16::from_le_bytes([unit[at], unit[at + 1]]);
    let bytes_at = |at: usize| -> [u8; BLOCK] { from_fn(|i| unit[at + i]) };
    let nibbles_at =
        |at: usize| -> [u8; BLOCK] { from_fn(|i| (unit[at + i % 16] >> (i / 16 * 4)) & 15) };
    let five_bits_at = |at: usize| -> [u8; BLOCK] {
        let low = nibbles_at(at + 4);
        from_fn(|i| low[i] | ((unit[at + i / 8] >> (i % 8)) & 1) << 4)
    };
    let plain = |levels| Block { levels, scale: half_at(0), ..Block::default() };
    let with_floor = |levels| Block {
        levels,
        scale: half_at(0),
        floor: half_at(2),
        factors: six_bit_factors(&unit[4..16], part),
    };
    let low_bits =
        |at: usize| bytes_at(at + part / 2 * 32).map(|byte| (byte >> (part % 2 * 4)) & 15);
    match format {
        Format::Q8_0 => plain(bytes_at(2)),
        Format::Q4_0 => plain(nibbles_at(2)),
        Format::Q5_0 => plain(five_bits_at(2)),
        Format::Q4_1 => Block { floor: -half_at(2), factors: [1, 1], ..plain(nibbles_at(4)) },
        Format::Q5_1 => Block { floor: -half_at(2), factors: [1, 1], ..plain(five_bits_at(4)) },
        Format::Q4_K => with_floor(low_bits(16)),
        Format::Q5_K => {
            let low = low_bits(48);
            let high = bytes_at(16);
            with_floor(from_fn(|i| low[i] | ((high[i] >> part) & 1) << 4))
        }
        Format::Q6_K => {
            let half = part / 4;
            let quarter = part % 4;
            let low = bytes_at(half * 64 + quarter % 2 * 32);
            let high = bytes_at(128 + half * 32);
            Block {
                levels: from_fn(|i| {
                    (low[i] >> (quarter / 2 * 4)) & 15 | ((high[i] >> (quarter * 2)) & 3) << 4
                }),
                scale: half_at(208),
                factors: [unit[192 + part * 2], unit[193 + part * 2]],
                ..Block::default()
            }
        }
        Format::F32 | Format::F16 | Format::BF16 => unreachable!("{format} has no blocks"),
    }
}

/// Sixteen numbers of six bits lie in twelve bytes. The last eight borrow the first eight's top bits.
fn six_bit_factors(packed: &[u8], part: usize) -> [u8; 2] {
    [0, 1].map(|which| match part {
        0..4 => packed[part + 4 * which] & 63,
        _ => (packed[part + 4] >> (4 * which)) & 15 | (packed[part - 4 + 4 * which] >> 6) << 4,
    })
}

impl Block {
    fn values(&self, format: Format) -> [f32; BLOCK] {
        let scale = self.scale.to_f32();
        let floor = self.floor.to_f32();
        from_fn(|i| {
            let level = f32::from(self.levels[i]);
            match format {
                Format::Q8_0 => scale * f32::from(self.levels[i].cast_signed()),
                Format::Q4_0 => scale * (level - 8.0),
                Format::Q5_0 => scale * (level - 16.0),
                Format::Q6_K => {
                    scale * f32::from(self.factors[i / 16].cast_signed()) * (level - 32.0)
                }
                _ => {
                    scale * f32::from(self.factors[0]) * level - floor * f32::from(self.factors[1])
                }
            }
        })
    }
}
