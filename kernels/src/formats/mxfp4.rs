//! MXFP4: floats of four bits, of which each 32 share a power of two.

use super::BLOCK;

/// Twice the value of each level, which makes them all integers.
pub(crate) const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// What a block's [`MXFP4_VALUES`] are multiplied by: two to the power of `exponent` − 128.
///
/// As in llama.cpp, 255 is an exponent like any other, and not a NaN.
#[inline(always)]
pub(crate) fn mxfp4_scale(exponent: u8) -> f32 {
    let exponent = i32::from(exponent);
    // The second is the larger only for 0 and 1, whose scales are subnormal.
    f32::from_bits(((exponent - 1) << 23).max((exponent + 1) << 21).cast_unsigned())
}

/// Joins a checkpoint's `_blocks` and `_scales` tensors into the layout of GGUF files.
///
/// In `blocks`, byte j of each 16 has weights 2j and 2j + 1. In GGUF it has j and j + 16, after the exponent.
/// Panics unless there are 16 bytes of `blocks` for each of `scales`.
pub fn mxfp4_from_safetensors(blocks: &[u8], scales: &[u8]) -> Vec<u8> {
    assert_eq!(blocks.len(), scales.len() * BLOCK / 2);
    let mut joined = Vec::with_capacity(blocks.len() + scales.len());
    for (block, &exponent) in blocks.as_chunks::<{ BLOCK / 2 }>().0.iter().zip(scales) {
        let level = |at: usize| (block[at / 2] >> (at % 2 * 4)) & 15;
        joined.push(exponent);
        joined.extend((0..BLOCK / 2).map(|at| level(at) | level(at + BLOCK / 2) << 4));
    }
    joined
}
