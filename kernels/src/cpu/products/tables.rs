//! Products with the formats whose levels are places in a table of 16 values, which a byte shuffle looks up.

use super::Packed;
use super::levels::{Levels, levels, unsigned_dot};
use crate::cpu::groups::Groups;
use crate::cpu::inputs::Bytes;
use crate::cpu::packing::Unit;
use crate::cpu::simd::{Joined, LaneWise};
use crate::formats::{Format, IQ4_VALUES, MXFP4_VALUES};

/// IQ4_NL, and with factors IQ4_XS.
pub struct NonLinear<const HAS_FACTORS: bool>;

pub struct Mxfp4;

/// With this added, MXFP4's values are unsigned and fit five bits.
const MXFP4_OFFSET: u8 = 12;

impl<const HAS_FACTORS: bool> Packed for NonLinear<HAS_FACTORS> {
    const UNIT: Unit = Unit::of(if HAS_FACTORS { Format::IQ4_XS } else { Format::IQ4_NL });
    type Input = Bytes;
    type Weights<S: LaneWise> = (Levels<S>, S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        head: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let table = const { with_offset(IQ4_VALUES, S::I8_OFFSET) };
        let scale = head.f16(simd, 0);
        if !HAS_FACTORS {
            return (values(simd, &table, block), scale);
        }
        let factor = simd.add(block.u8(simd, 0), simd.splat(-32.0));
        (values(simd, &table, block.after(8)), simd.mul(scale, factor))
    }

    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        (values, scale): &Self::Weights<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let mut total = simd.splat_4([0; 4]);
        // The offset is made up for in integers, so that the results are the same with one and without.
        if S::I8_OFFSET != 0 {
            let times = simd.splat_4([S::I8_OFFSET / 32, 0, S::I8_OFFSET / 32, 0]);
            for offsets in &input.half_offsets {
                total = simd.add_dot_i16(total, simd.splat_4(*offsets), times);
            }
        }
        for (values, four) in values.iter().zip(&input.levels) {
            total = simd.add_dot_i8(total, *values, simd.splat_4(*four));
        }
        simd.mul_add(simd.float_i32(total), simd.mul(*scale, simd.splat(input.scale)), sum)
    }
}

impl Packed for Mxfp4 {
    const UNIT: Unit = Unit::of(Format::MXFP4);
    type Input = Bytes;
    type Weights<S: LaneWise> = (Levels<S>, S::Floats);

    #[inline(always)]
    fn unpack<S: Joined<N>, const N: usize>(
        simd: S,
        _: Groups<'_, N>,
        block: Groups<'_, N>,
    ) -> Self::Weights<S> {
        let table = const { with_offset(MXFP4_VALUES, MXFP4_OFFSET) };
        (values(simd, &table, block.after(8)), block.mxfp4_scales(simd, 0))
    }

    /// The weights' scale comes last, since it may be at either end of the range of a float.
    #[inline(always)]
    fn add_product<S: LaneWise>(
        simd: S,
        (values, scale): &Self::Weights<S>,
        input: &Bytes,
        sum: S::Floats,
    ) -> S::Floats {
        let offset = simd.splat(f32::from(MXFP4_OFFSET) / 8.0 * input.offset);
        let dot = unsigned_dot::<S, 5>(simd, values, input);
        simd.mul_add(simd.mul_add(dot, simd.splat(input.scale), offset), *scale, sum)
    }
}

#[inline(always)]
fn values<S: Joined<N>, const N: usize>(
    simd: S,
    table: &[u8; 16],
    nibbles: Groups<'_, N>,
) -> Levels<S> {
    let mut values = levels::<S, N, 4>(simd, nibbles);
    for value in &mut values {
        *value = simd.look_up_u8(table, *value);
    }
    values
}

const fn with_offset(values: [i8; 16], offset: u8) -> [u8; 16] {
    let mut table = [0; 16];
    let mut at = 0;
    while at < table.len() {
        table[at] = offset.wrapping_add_signed(values[at]);
        at += 1;
    }
    table
}
