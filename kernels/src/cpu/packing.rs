//! Lays weights out for products: eight rows side by side, one to each lane.
//!
//! A group of eight rows is a series of units, each a head and then its blocks. In a block of a
//! quantised format, each 32 bytes hold four weights of each row, so no sum ever crosses lanes.
//!
//! | Format | Head | Block |
//! |---|---|---|
//! | Floats | | 8 weights of each row |
//! | Q8_0 | scales | 8 × 32 levels |
//! | Q4_0, Q5_0 | scales | 4 × 32 pairs of nibbles; then 32 bytes of fifth bits |
//! | Q4_1, Q5_1 | scales, floors | the same |
//! | Q4_K, Q5_K | scales, floors | factors; and the same |
//! | Q6_K | scales | factors; 4 × 32 pairs of nibbles; 2 × 32 bytes of top bits |
//! | Q2_K | scales, floors | factors; 2 × 32 bytes of four levels |
//! | Q3_K | scales | the same; then 32 bytes of third bits |
//! | IQ4_NL | scales | 4 × 32 pairs of nibbles |
//! | IQ4_XS | scales | one factor of each row; and the same |
//! | MXFP4 | | exponents; and the same |

use super::simd::LANES;
use crate::formats::{self, BLOCK, Block, Format, Layout};

#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub head_bytes: usize,
    pub blocks: usize,
    pub block_bytes: usize,
    /// The number of weights of each row.
    pub weights: usize,
}

impl Unit {
    pub const fn of(format: Format) -> Unit {
        let (head_bytes, blocks, block_bytes, weights) = match format {
            Format::F32 => (0, 1, 256, LANES),
            Format::F16 | Format::BF16 => (0, 1, 128, LANES),
            Format::Q8_0 => (16, 1, 256, BLOCK),
            Format::Q4_0 | Format::IQ4_NL => (16, 1, 128, BLOCK),
            Format::Q5_0 => (16, 1, 160, BLOCK),
            Format::Q4_1 => (32, 1, 128, BLOCK),
            Format::Q5_1 => (32, 1, 160, BLOCK),
            Format::Q4_K => (32, 8, 144, 8 * BLOCK),
            Format::Q5_K => (32, 8, 176, 8 * BLOCK),
            Format::Q6_K => (16, 8, 208, 8 * BLOCK),
            Format::Q2_K => (32, 8, 80, 8 * BLOCK),
            Format::Q3_K => (16, 8, 112, 8 * BLOCK),
            Format::IQ4_XS => (16, 8, 136, 8 * BLOCK),
            Format::MXFP4 => (0, 1, 136, BLOCK),
        };
        Unit { head_bytes, blocks, block_bytes, weights }
    }

    pub const fn bytes(self) -> usize {
        self.head_bytes + self.blocks * self.block_bytes
    }
}

pub(super) fn group_bytes(layout: Layout) -> usize {
    let unit = Unit::of(layout.format);
    layout.width.next_multiple_of(BLOCK) / unit.weights * unit.bytes()
}

/// Puts a stored row into its lane of a group, which starts as zeros.
pub(super) fn pack(format: Format, row: &[u8], lane: usize, group: &mut [u8]) {
    if !format.is_quantised() {
        let size = format.unit().1;
        let places =
            group.chunks_exact_mut(LANES * size).map(|all| &mut all[lane * size..][..size]);
        return places.zip(row.chunks_exact(size)).for_each(|(place, weight)| match weight {
            &[a, b] => place[..2].copy_from_slice(&[a, b]),
            _ => place.copy_from_slice(weight),
        });
    }
    let unit = Unit::of(format);
    for (number, bytes) in group.chunks_exact_mut(unit.bytes()).enumerate() {
        let (head, blocks) = bytes.split_at_mut(unit.head_bytes);
        for (part, bytes) in blocks.chunks_exact_mut(unit.block_bytes).enumerate() {
            let block = formats::block(format, row, number * unit.blocks + part);
            for (all, value) in head.chunks_exact_mut(2 * LANES).zip([block.scale, block.floor]) {
                all.as_chunks_mut().0[lane] = value.to_le_bytes();
            }
            pack_block(format, &block, lane, bytes);
        }
    }
}

fn pack_block(format: Format, block: &Block, lane: usize, bytes: &mut [u8]) {
    // The levels come in whole vectors, so what is left over is the factors.
    let (factors, bytes) = bytes.split_at_mut(bytes.len() % (4 * LANES));
    for (all, factor) in factors.chunks_exact_mut(LANES).zip(block.factors) {
        all[lane] = factor;
    }
    let fours: [u32; 8] =
        std::array::from_fn(|at| u32::from_le_bytes(block.levels.as_chunks().0[at]));
    let field = |at: usize, from: usize, mask: u32, to: usize| {
        ((fours[at] >> from) & (mask * 0x0101_0101)) << to
    };
    for (number, all) in bytes.chunks_exact_mut(4 * LANES).enumerate() {
        let four = match (format, number) {
            // The first two go in the low bytes of the lane's two halves.
            (Format::Q8_0, _) => {
                let [a, b, c, d] = fours[number].to_le_bytes();
                u32::from_le_bytes([a, c, b, d])
            }
            (Format::Q2_K | Format::Q3_K, 0..2) => {
                (0..4).map(|at| field(number * 4 + at, 0, 3, 2 * at)).sum()
            }
            (Format::Q3_K, _) => (0..8).map(|at| field(at, 2, 1, at)).sum(),
            (_, 0..4) => field(number, 0, 15, 0) | field(number + 4, 0, 15, 4),
            (Format::Q6_K, _) => (0..4).map(|at| field((number - 4) * 4 + at, 4, 3, 2 * at)).sum(),
            _ => (0..8).map(|at| field(at, 4, 1, at)).sum(),
        };
        all.as_chunks_mut().0[lane] = four.to_le_bytes();
    }
}
