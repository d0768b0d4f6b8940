//! Products with F32, F16 and BF16.

use super::Packed;
use crate::cpu::groups::Groups;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise, Lanes};
use crate::formats::Format;

pub struct Floats<const FORMAT: u8>;

impl<const FORMAT: u8> Floats<FORMAT> {
    /// One weight of each row of a block.
    #[inline(always)]
    pub(in crate::cpu) fn column<S: Joined<N>, const N: usize>(
        simd: S,
        block: Groups<'_, N>,
        at: usize,
    ) -> S::Floats {
        if FORMAT == Format::F16 as u8 {
            block.f16(simd, at)
        } else if FORMAT == Format::BF16 as u8 {
            block.bf16(simd, at)
        } else {
            block.f32(simd, at)
        }
    }
}

/// Only looking a row up takes this way. Products of a batch are in `float_tile`.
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
            *weights = Self::column(simd, block, at);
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
        let mut product = simd.mul(weights[0], simd.splat(input[0]));
        for at in 1..8 {
            product = simd.mul_add(weights[at], simd.splat(input[at]), product);
        }
        simd.add(sum, product)
    }
}
