//! Products with Q8_0, whose levels are signed bytes.

use super::Packed;
use crate::cpu::groups::Groups;
use crate::cpu::inputs::Shorts;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise};
use crate::formats::Format;

pub struct Signed;

/// In 16 bits. With bytes, one side must be unsigned, and moving the signs takes as long as this does.
impl Packed for Signed {
    const UNIT: Unit = Unit::of(Format::Q8_0);
    type Input = Shorts;
    /// Each level times 256, and the scale over 256.
    type Weights<S: LaneWise> = ([[S::Bits; 2]; 8], S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let mut levels = [[simd.splat_4([0; 4]); 2]; 8];
        for (at, levels) in levels.iter_mut().enumerate() {
            *levels = simd.spread_i8(block.bits(simd, at));
        }
        (levels, simd.mul(head.f16(simd, 0), simd.splat(1.0 / 256.0)))
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        weights: &Self::Weights<S>,
        input: &Shorts,
        sum: S::Floats,
    ) -> S::Floats {
        let mut sums = [sum];
        Self::add_products(simd, weights, std::array::from_ref(input), &mut sums);
        sums[0]
    }

    /// The tokens take turns, since each of a token's 16 steps waits for the one before.
    #[inline(always)]
    fn add_products<S: LaneWise, const TOKENS: usize>(
        simd: S,
        (levels, scale): &Self::Weights<S>,
        inputs: &[Shorts; TOKENS],
        sums: &mut [S::Floats; TOKENS],
    ) {
        let mut totals = [simd.splat_4([0; 4]); TOKENS];
        // Written out, since a loop of this size is not unrolled, and then the levels leave their registers.
        macro_rules! steps {
            ($($at:literal)*) => {$(
                for (total, input) in totals.iter_mut().zip(inputs) {
                    *total = simd.add_dot_pair::<$at>(*total, levels[$at / 2][$at % 2], &input.pairs);
                }
            )*};
        }
        steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for ((sum, total), input) in sums.iter_mut().zip(totals).zip(inputs) {
            *sum = simd.mul_add(
                simd.float_i32(total),
                simd.mul(*scale, simd.splat(input.scale)),
                *sum,
            );
        }
    }
}
