//! Products with the formats that have a factor for each half of a block.

use super::Packed;
use super::levels::{Levels, levels, pairs};
use crate::cpu::groups::Groups;
use crate::cpu::inputs::Bytes;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise};
use crate::formats::Format;

/// Q3_K and Q6_K.
pub struct Halved<const BITS: u8>;

/// Q2_K.
pub struct HalvedWithFloors;

pub(in crate::cpu) struct WeightsWithFloors<S: LaneWise> {
    levels: Levels<S>,
    /// For each half, in 16 bits and times 256, as are `floor_factors`.
    scale_factors: [S::Bits; 2],
    floor_factors: [S::Bits; 2],
    scale: S::Floats,
    floor: S::Floats,
}

impl<const BITS: u8> Packed for Halved<BITS> {
    const UNIT: Unit = Unit::of(if BITS == 3 { Format::Q3_K } else { Format::Q6_K });
    type Input = Bytes;
    type Weights<S: LaneWise> = (Levels<S>, [S::Bits; 2], S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let factors = [block.i8_twice(simd, 0), block.i8_twice(simd, 1)];
        let scale = head.f16(simd, 0);
        let scale = if BITS == 3 { simd.mul(scale, simd.splat(0.125)) } else { scale };
        (levels::<S, N, BITS>(simd, block.after(16)), factors, scale)
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        (levels, factors, scale): &Self::Weights<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let total = dot_with_factors(simd, levels, factors, input, &input.half_offsets);
        simd.mul_add(total, simd.mul(*scale, simd.splat(input.scale)), sum)
    }
}

impl Packed for HalvedWithFloors {
    const UNIT: Unit = Unit::of(Format::Q2_K);
    type Input = Bytes;
    type Weights<S: LaneWise> = WeightsWithFloors<S>;

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> WeightsWithFloors<S> {
        let first = block.i8_twice(simd, 0);
        let second = block.i8_twice(simd, 1);
        WeightsWithFloors {
            levels: levels::<S, N, 2>(simd, block.after(16)),
            scale_factors: [nibble(simd, first, 0), nibble(simd, second, 0)],
            floor_factors: [nibble(simd, first, 4), nibble(simd, second, 4)],
            scale: simd.mul(head.f16(simd, 0), simd.splat(1.0 / 256.0)),
            // The offsets that its factors meet are -32 times the sums of the activations.
            floor: simd.mul(head.f16(simd, 1), simd.splat(1.0 / 256.0 / 32.0)),
        }
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        weights: &WeightsWithFloors<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let total =
            dot_with_factors(simd, &weights.levels, &weights.scale_factors, input, &[[0; 4]; 2]);
        let mut floors = simd.splat_4([0; 4]);
        for half in 0..2 {
            let offsets = simd.splat_4(input.half_offsets[half]);
            floors = simd.add_dot_i16(floors, offsets, weights.floor_factors[half]);
        }
        let floors = simd.mul(simd.float_i32(floors), weights.floor);
        let product = simd.mul_add(total, weights.scale, floors);
        simd.mul_add(product, simd.splat(input.scale), sum)
    }
}

/// The sum over both halves of the half's factor times its dot product, to which its two offsets are added first.
#[inline(always)]
fn dot_with_factors<S: LaneWise>(
    simd: S,
    levels: &Levels<S>,
    factors: &[S::Bits; 2],
    input: &Bytes,
    offsets: &[[u8; 4]; 2],
) -> S::Floats {
    let zero = simd.splat_4([0; 4]);
    if S::HAS_SIGNED_DOT {
        let mut total = simd.splat(0.0);
        for (half, &[a, b, c, d]) in offsets.iter().enumerate() {
            let offset =
                i32::from(i16::from_le_bytes([a, b])) + i32::from(i16::from_le_bytes([c, d]));
            let mut dot = simd.splat_4(offset.to_le_bytes());
            for (levels, four) in levels.iter().zip(&input.levels).skip(half * 4).take(4) {
                dot = simd.add_dot_i8(dot, *levels, simd.splat_4(*four));
            }
            let factor = simd.add_dot_i16(zero, factors[half], simd.splat_4([1, 0, 0, 0]));
            total = simd.mul_add(simd.float_i32(dot), simd.float_i32(factor), total);
        }
        return total;
    }
    let mut total = zero;
    for (half, factor) in factors.iter().enumerate() {
        // A half's sums may wrap on the way, but once its offsets are in they fit 16 bits.
        let pairs = pairs(simd, levels, input, half * 4..half * 4 + 4);
        total = simd.add_dot_i16(total, simd.add_i16(pairs, simd.splat_4(offsets[half])), *factor);
    }
    simd.float_i32(total)
}

/// The four bits from `first_bit` on of each 16, times 256.
#[inline(always)]
fn nibble<S: LaneWise>(simd: S, shorts: S::Bits, first_bit: i32) -> S::Bits {
    simd.spread_i8(simd.field_u8(shorts, first_bit, 15))[0]
}
