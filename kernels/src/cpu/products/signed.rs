//! Products with Q8_0, whose levels are signed bytes.

use super::Packed;
use crate::cpu::groups::Groups;
use crate::cpu::inputs::Shorts;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise, Pairs};
use crate::formats::Format;

pub struct Signed;

/// In 16 bits. With bytes, one side must be unsigned, and moving the signs takes as long as this does.
/// Only a processor with a signed dot product of bytes uses that, twice for each activation.
impl Packed for Signed {
    const UNIT: Unit = Unit::of(Format::Q8_0);
    type Input = Shorts;
    /// Each level times 256, and the scale over 256. For the signed dot product, both as they are.
    type Weights<S: LaneWise> = ([[S::Bits; 2]; 8], S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let mut levels = [[simd.splat_4([0; 4]); 2]; 8];
        for (at, levels) in levels.iter_mut().enumerate() {
            let bytes = block.bits(simd, at);
            *levels = if S::HAS_SIGNED_DOT { [bytes; 2] } else { simd.spread_i8(bytes) };
        }
        let scale = head.f16(simd, 0);
        (levels, if S::HAS_SIGNED_DOT { scale } else { simd.mul(scale, simd.splat(1.0 / 256.0)) })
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
        if S::HAS_SIGNED_DOT {
            for (sum, input) in sums.iter_mut().zip(inputs) {
                let scale = simd.mul(*scale, simd.splat(input.scale));
                *sum = simd.mul_add(split_dot(simd, levels, &input.pairs), scale, *sum);
            }
            return;
        }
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

/// Writes each activation as a signed byte plus 256 times another. Each four low bytes are followed by their high
/// bytes, both in the order in which Q8_0's levels are packed.
#[inline(always)]
pub fn split_into_bytes(pairs: &Pairs) -> Pairs {
    let mut split = Pairs::default();
    for ([low, high], [first, second]) in
        split.as_chunks_mut().0.iter_mut().zip(pairs.as_chunks().0)
    {
        *low = [first[0], second[0], first[2], second[2]];
        *high = [first[1], second[1], first[3], second[3]];
        // Read as signed, a low byte with its top bit set is 256 too low.
        for (high, low) in high.iter_mut().zip(*low) {
            *high = high.wrapping_add(low >> 7);
        }
    }
    split
}

#[inline(always)]
fn split_dot<S: LaneWise>(simd: S, levels: &[[S::Bits; 2]; 8], split: &Pairs) -> S::Floats {
    let mut low_sums = simd.splat_4([0; 4]);
    let mut high_sums = low_sums;
    for ([levels, _], [low, high]) in levels.iter().zip(split.as_chunks().0) {
        low_sums = simd.add_dot_i8(low_sums, *levels, simd.splat_4(*low));
        high_sums = simd.add_dot_i8(high_sums, *levels, simd.splat_4(*high));
    }
    simd.mul_add(simd.float_i32(high_sums), simd.splat(256.0), simd.float_i32(low_sums))
}
