//! Reads stored weights.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{BLOCK, Format, MXFP4_VALUES, mxfp4_scale};

/// The value of each level of IQ4_NL and IQ4_XS.
pub(crate) const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// One block of any quantised format, with a byte for each weight.
#[derive(Clone, Copy, Default)]
pub(crate) struct Block {
    /// Signed in Q8_0, and unsigned in the others.
    pub levels: [u8; BLOCK],
    pub scale: f16,
    /// Times its factor, this is taken off each weight.
    pub floor: f16,
    /// | Format | Factors |
    /// |---|---|
    /// | Q4_1, Q5_1, Q4_K, Q5_K | The scale's, then the floor's |
    /// | Q3_K, Q6_K | The scale's for each half of the block, signed |
    /// | Q2_K | For each half, the scale's in the low nibble and the floor's in the high one |
    /// | IQ4_XS | The scale's, 32 too high |
    /// | MXFP4 | The exponent, which takes the place of the scale |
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
    let two_bits =
        |at: usize| bytes_at(at + part / 4 * 32).map(|byte| (byte >> (part % 4 * 2)) & 3);
    match format {
        Format::Q8_0 => plain(bytes_at(2)),
        Format::Q4_0 | Format::IQ4_NL => plain(nibbles_at(2)),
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
        Format::Q2_K => Block {
            levels: two_bits(16),
            scale: half_at(80),
            floor: half_at(82),
            factors: [unit[part * 2], unit[part * 2 + 1]],
        },
        Format::Q3_K => {
            let low = two_bits(32);
            let high = bytes_at(0);
            Block {
                levels: from_fn(|i| low[i] | ((high[i] >> part) & 1) << 2),
                scale: half_at(108),
                factors: from_fn(|half| q3_k_factor(&unit[96..108], part * 2 + half)),
                ..Block::default()
            }
        }
        Format::IQ4_XS => {
            let low = (unit[4 + part / 2] >> (part % 2 * 4)) & 15;
            let high = (unit[2 + part / 4] >> (part % 4 * 2)) & 3;
            Block { factors: [low | high << 4, 0], ..plain(nibbles_at(8 + part * 16)) }
        }
        Format::MXFP4 => Block { levels: nibbles_at(1), factors: [unit[0], 0], ..Block::default() },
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

/// Sixteen numbers of six bits, each 32 too high: eight bytes of their low nibbles, then four of their top bits.
fn q3_k_factor(packed: &[u8], number: usize) -> u8 {
    let low = (packed[number % 8] >> (number / 8 * 4)) & 15;
    let high = (packed[8 + number % 4] >> (number / 4 * 2)) & 3;
    (low | high << 4).wrapping_sub(32)
}

impl Block {
    fn values(&self, format: Format) -> [f32; BLOCK] {
        let scale = self.scale.to_f32();
        let floor = self.floor.to_f32();
        from_fn(|i| {
            let level = f32::from(self.levels[i]);
            let among = |values: &[i8; 16]| f32::from(values[usize::from(self.levels[i])]);
            let of_half = self.factors[i / 16];
            match format {
                Format::Q8_0 => scale * f32::from(self.levels[i].cast_signed()),
                Format::Q4_0 => scale * (level - 8.0),
                Format::Q5_0 => scale * (level - 16.0),
                Format::Q6_K => scale * f32::from(of_half.cast_signed()) * (level - 32.0),
                Format::Q3_K => scale * f32::from(of_half.cast_signed()) * (level - 4.0),
                Format::Q2_K => {
                    scale * f32::from(of_half & 15) * level - floor * f32::from(of_half >> 4)
                }
                Format::IQ4_NL => scale * among(&IQ4_VALUES),
                Format::IQ4_XS => scale * (f32::from(self.factors[0]) - 32.0) * among(&IQ4_VALUES),
                Format::MXFP4 => mxfp4_scale(self.factors[0]) * among(&MXFP4_VALUES),
                _ => {
                    scale * f32::from(self.factors[0]) * level - floor * f32::from(self.factors[1])
                }
            }
        })
    }
}
