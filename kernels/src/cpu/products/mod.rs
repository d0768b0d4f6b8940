//! For each format, the product of one block of eight or 16 rows with one block of activations.
//!
//! Within a block the arithmetic is in integers, and so exact.

mod floats;
mod halved;
mod levels;
mod linear;
mod signed;
mod tables;
#[cfg(test)]
mod tests;

pub(super) use self::floats::Floats;
pub(super) use self::halved::{Halved, HalvedWithFloors};
pub(super) use self::linear::{Asymmetric, Symmetric};
pub(super) use self::signed::{Signed, split_into_bytes};
pub(super) use self::tables::{Mxfp4, NonLinear};
use super::groups::Groups;
use super::inputs::Input;
use super::packing::Unit;
use super::simd::{Joined, LaneWise};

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
    ($format:expr, $packed:ident => $work:expr) => {
        with_packed!($format, $packed => $work, among {
            F32: Floats<{ F32 as u8 }>,
            F16: Floats<{ F16 as u8 }>,
            BF16: Floats<{ BF16 as u8 }>,
            Q8_0: Signed,
            Q4_0: Symmetric<4>,
            Q5_0: Symmetric<5>,
            Q4_1: Asymmetric<4, false>,
            Q5_1: Asymmetric<5, false>,
            Q4_K: Asymmetric<4, true>,
            Q5_K: Asymmetric<5, true>,
            Q6_K: Halved<6>,
            Q2_K: HalvedWithFloors,
            Q3_K: Halved<3>,
            IQ4_NL: NonLinear<false>,
            IQ4_XS: NonLinear<true>,
            MXFP4: Mxfp4,
        })
    };
    ($format:expr, $packed:ident => $work:expr, among { $($name:ident: $type:ty,)* }) => {{
        use $crate::cpu::products::*;
        use $crate::formats::Format::*;
        match $format {
            $($name => {
                type $packed = $type;
                $work
            })*
        }
    }};
}

pub(super) use with_packed;
