//! Products with F32, F16 and BF16.

use super::Packed;
use crate::cpu::groups::Groups;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise, Lanes};
use crate::formats::Format;

pub struct Floats<const FORMAT: u8>;

impl<const FORMAT: u8> Packed for Floats<FORMAT> {
    const UNIT: Unit =
        Unit::of(if FORMAT == Format::F32 as u8 { Format::F32 } else { Format::F16 });
    type Input = Lanes;
    type Weights<S: LaneWise> = [S::Floats; 8];

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        _: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> [S::Floats; 8] {
        let mut weights = [simd.splat(0.0); 8];
        for (at, weights) in weights.iter_mut().enumerate() {
            *weights = if FORMAT == Format::F16 as u8 {
                block.f16(simd, at)
            } else if FORMAT == Format::BF16 as u8 {
                block.bf16(simd, at)
            } else {
                block.f32(simd, at)
            };
        }
        weights
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        weights: &[S::Floats; 8],
        input: &Lanes,
        sum: S::Floats,
    ) -> S::Floats {
        // A sum of its own, so that a block need not wait for the one before.
        let mut product = simd.mul(weights[0], simd.splat(input[0]));
        for at in 1..8 {
            product = simd.mul_add(weights[at], simd.splat(input[at]), product);
        }
        simd.add(sum, product)
    }
}
