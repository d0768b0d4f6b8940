//! Products with the formats whose levels are evenly spaced, with one scale for a block.

use super::Packed;
use super::levels::{Levels, levels, unsigned_dot};
use crate::cpu::groups::Groups;
use crate::cpu::inputs::Bytes;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise};
use crate::formats::Format;

/// Q4_0 and Q5_0.
pub struct Symmetric<const BITS: u8>;

/// Q4_1 and Q5_1, and with factors Q4_K and Q5_K.
pub struct Asymmetric<const BITS: u8, const HAS_FACTORS: bool>;

impl<const BITS: u8> Packed for Symmetric<BITS> {
    const UNIT: Unit = Unit::of(if BITS == 4 { Format::Q4_0 } else { Format::Q5_0 });
    type Input = Bytes;
    type Weights<S: LaneWise> = (Levels<S>, S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        (levels::<S, N, BITS>(simd, block), head.f16(simd, 0))
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        (levels, scale): &Self::Weights<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let offset = simd.splat(if BITS == 4 { input.offset } else { 2.0 * input.offset });
        let product = simd.mul_add(
            unsigned_dot::<S, BITS>(simd, levels, input),
            simd.splat(input.scale),
            offset,
        );
        simd.mul_add(product, *scale, sum)
    }
}

impl<const BITS: u8, const HAS_FACTORS: bool> Packed for Asymmetric<BITS, HAS_FACTORS> {
    const UNIT: Unit = Unit::of(match (BITS, HAS_FACTORS) {
        (4, false) => Format::Q4_1,
        (_, false) => Format::Q5_1,
        (4, true) => Format::Q4_K,
        (_, true) => Format::Q5_K,
    });
    type Input = Bytes;
    /// With the scale, and an eighth of the floor.
    type Weights<S: LaneWise> = (Levels<S>, S::Floats, S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let scale = head.f16(simd, 0);
        let floor = simd.mul(head.f16(simd, 1), simd.splat(0.125));
        if !HAS_FACTORS {
            return (levels::<S, N, BITS>(simd, block), scale, floor);
        }
        let scale = simd.mul(scale, block.u8(simd, 0));
        (levels::<S, N, BITS>(simd, block.after(16)), scale, simd.mul(floor, block.u8(simd, 1)))
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        (levels, scale, floor): &Self::Weights<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let sum = simd.mul_add(*floor, simd.splat(input.offset), sum);
        simd.mul_add(
            unsigned_dot::<S, BITS>(simd, levels, input),
            simd.mul(*scale, simd.splat(input.scale)),
            sum,
        )
    }
}
