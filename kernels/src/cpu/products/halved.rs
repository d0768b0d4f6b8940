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

    /// A half's sums may wrap on the way, but once its offset is in they fit 16 bits.
    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        (levels, factors, scale): &Self::Weights<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let mut total = simd.splat_4([0; 4]);
        for (half, factor) in factors.iter().enumerate() {
            let pairs = simd.add_i16(
                pairs(simd, levels, input, half * 4..half * 4 + 4),
                simd.splat_4(input.half_offsets[half]),
            );
            total = simd.add_dot_i16(total, pairs, *factor);
        }
        simd.mul_add(simd.float_i32(total), simd.mul(*scale, simd.splat(input.scale)), sum)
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
        let mut total = simd.splat_4([0; 4]);
        let mut floors = simd.splat_4([0; 4]);
        for half in 0..2 {
            let pairs = pairs(simd, &weights.levels, input, half * 4..half * 4 + 4);
            total = simd.add_dot_i16(total, pairs, weights.scale_factors[half]);
            let offsets = simd.splat_4(input.half_offsets[half]);
            floors = simd.add_dot_i16(floors, offsets, weights.floor_factors[half]);
        }
        let floors = simd.mul(simd.float_i32(floors), weights.floor);
        let product = simd.mul_add(simd.float_i32(total), weights.scale, floors);
        simd.mul_add(product, simd.splat(input.scale), sum)
    }
}

/// The four bits from `first_bit` on of each 16, times 256.
#[inline(always)]
fn nibble<S: LaneWise>(simd: S, shorts: S::Bits, first_bit: i32) -> S::Bits {
    simd.spread_i8(simd.field_u8(shorts, first_bit, 15))[0]
}
