//! For each format, the product of one block of eight or 16 rows with one block of activations.
//!
//! Within a block the arithmetic is in integers, and so exact.

use super::groups::Groups;
use super::inputs::{Bytes, Input, Shorts};
use super::packing::Unit;
use super::simd::{Joined, LaneWise, Lanes};
use crate::formats::Format;

pub(super) trait Packed {
    const UNIT: Unit;
    type Input: Input;
    /// A block as registers hold it, while it serves one token after another.
    type Weights<S: LaneWise>;

    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S>;

    fn add_product<S: LaneWise>(
        simd: S,
        weights: &Self::Weights<S>,
        input: &Self::Input,
        sum: S::Floats,
    ) -> S::Floats;

    /// The same for several tokens.
    #[inline(always)]
    fn add_products<S: LaneWise, const TOKENS: usize>(
        simd: S,
        weights: &Self::Weights<S>,
        inputs: &[Self::Input; TOKENS],
        sums: &mut [S::Floats; TOKENS],
    ) {
        for (sum, input) in sums.iter_mut().zip(inputs) {
            *sum = Self::add_product(simd, weights, input, *sum);
        }
    }
}

/// Runs `$work` with `$packed` as the type for a format.
macro_rules! with_packed {
    ($format:expr, $packed:ident => $work:expr) => {{
        use $crate::cpu::products::*;
        use $crate::formats::Format::*;
        match $format {
            F32 => {
                type $packed = Floats<{ F32 as u8 }>;
                $work
            }
            F16 => {
                type $packed = Floats<{ F16 as u8 }>;
                $work
            }
            BF16 => {
                type $packed = Floats<{ BF16 as u8 }>;
                $work
            }
            Q8_0 => {
                type $packed = Signed;
                $work
            }
            Q4_0 => {
                type $packed = Symmetric<4>;
                $work
            }
            Q5_0 => {
                type $packed = Symmetric<5>;
                $work
            }
            Q4_1 => {
                type $packed = Asymmetric<4, false>;
                $work
            }
            Q5_1 => {
                type $packed = Asymmetric<5, false>;
                $work
            }
            Q4_K => {
                type $packed = Asymmetric<4, true>;
                $work
            }
            Q5_K => {
                type $packed = Asymmetric<5, true>;
                $work
            }
            Q6_K => {
                type $packed = Halved;
                $work
            }
        }
    }};
}

pub(super) use with_packed;

pub(super) struct Floats<const FORMAT: u8>;

/// Q8_0.
pub(super) struct Signed;

/// Q4_0 and Q5_0.
pub(super) struct Symmetric<const BITS: u8>;

/// Q4_1 and Q5_1, and with factors Q4_K and Q5_K.
pub(super) struct Asymmetric<const BITS: u8, const HAS_FACTORS: bool>;

/// Q6_K.
pub(super) struct Halved;

type Levels<S> = [<S as LaneWise>::Bits; 8];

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

impl Packed for Halved {
    const UNIT: Unit = Unit::of(Format::Q6_K);
    type Input = Bytes;
    type Weights<S: LaneWise> = (Levels<S>, [S::Bits; 2], S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let factors = [block.i8_twice(simd, 0), block.i8_twice(simd, 1)];
        (levels::<S, N, 6>(simd, block.after(16)), factors, head.f16(simd, 0))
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

#[inline(always)]
fn levels<S: Joined<N>, const N: usize, const BITS: u8>(
    simd: S,
    bytes: Groups<'_, N>,
) -> Levels<S> {
    let mut levels = [simd.splat_4([0; 4]); 8];
    for (at, level) in levels.iter_mut().enumerate() {
        let quarter = at as i32 % 4;
        let half = at as i32 / 4;
        let low = simd.field_u8(bytes.bits(simd, at % 4), half * 4, 15);
        *level = match BITS {
            4 => low,
            5 => simd.or(low, simd.field_u8(bytes.bits(simd, 4), at as i32 - 4, 16)),
            _ => simd.or(low, simd.field_u8(bytes.bits(simd, 4 + at / 4), quarter * 2 - 4, 48)),
        };
    }
    levels
}

/// With four bits a whole block's sums fit 16 bits, and with five half a block's.
#[inline(always)]
fn unsigned_dot<S: LaneWise, const BITS: u8>(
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
fn pairs<S: LaneWise>(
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
