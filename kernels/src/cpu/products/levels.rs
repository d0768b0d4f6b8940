//! Unpacks levels of fewer than eight bits into bytes, and multiplies those by a block of activations.

use crate::cpu::groups::Groups;
use crate::cpu::inputs::Bytes;
use crate::cpu::simd::{Joined, LaneWise};

/// Each vector has four weights of each row.
pub(super) type Levels<S> = [<S as LaneWise>::Bits; 8];

/// Levels of three bits come out times eight, so that they are 32 too high as those of six bits are.
#[inline(always)]
pub(super) fn levels<S: Joined<N>, const N: usize, const BITS: u8>(
    simd: S,
    bytes: Groups<'_, N>,
) -> Levels<S> {
    let mut levels = [simd.splat_4([0; 4]); 8];
    for (at, level) in levels.iter_mut().enumerate() {
        let quarter = at as i32 % 4;
        let half = at as i32 / 4;
        let low = match BITS {
            2 => simd.field_u8(bytes.bits(simd, at / 4), quarter * 2, 3),
            3 => simd.field_u8(bytes.bits(simd, at / 4), quarter * 2 - 3, 24),
            _ => simd.field_u8(bytes.bits(simd, at % 4), half * 4, 15),
        };
        *level = match BITS {
            3 => simd.or(low, simd.field_u8(bytes.bits(simd, 2), at as i32 - 5, 32)),
            2 | 4 => low,
            5 => simd.or(low, simd.field_u8(bytes.bits(simd, 4), at as i32 - 4, 16)),
            _ => simd.or(low, simd.field_u8(bytes.bits(simd, 4 + at / 4), quarter * 2 - 4, 48)),
        };
    }
    levels
}

/// With four bits a whole block's sums fit 16 bits, and with five half a block's.
#[inline(always)]
pub(super) fn unsigned_dot<S: LaneWise, const BITS: u8>(
    simd: S,
    levels: &Levels<S>,
    input: &Bytes,
) -> S::Floats {
    if let Some(sums) = direct_dot(simd, levels, input) {
        return simd.float_i32(sums);
    }
    let first = pairs(simd, levels, input, 0..4);
    let second = pairs(simd, levels, input, 4..8);
    let zero = simd.splat_4([0; 4]);
    let ones = simd.splat_4([1, 0, 1, 0]);
    simd.float_i32(match BITS {
        4 => simd.add_dot_i16(zero, simd.add_i16(first, second), ones),
        _ => simd.add_dot_i16(simd.add_dot_i16(zero, first, ones), second, ones),
    })
}

#[inline(always)]
fn direct_dot<S: LaneWise>(simd: S, levels: &Levels<S>, input: &Bytes) -> Option<S::Bits> {
    let mut sums = simd.splat_4([0; 4]);
    for (levels, four) in levels.iter().zip(&input.levels) {
        sums = simd.add_dot_u8(sums, *levels, simd.splat_4(*four))?;
    }
    Some(sums)
}

#[inline(always)]
pub(super) fn pairs<S: LaneWise>(
    simd: S,
    levels: &Levels<S>,
    input: &Bytes,
    fours: std::ops::Range<usize>,
) -> S::Bits {
    let mut sums = simd.splat_4([0; 4]);
    for at in fours {
        sums = simd.add_i16(sums, simd.dot_u8(levels[at], simd.splat_4(input.levels[at])));
    }
    sums
}
