//! The vector operations that kernels are written in, once for every processor.
//!
//! A kernel is a [`Kernel`] whose functions are all `#[inline(always)]` and use no closures: only then
//! is all of it compiled with the instructions that [`Instructions::run`] has enabled.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(test)]
mod doubled;
mod instructions;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;

pub use self::instructions::Instructions;

pub(super) const LANES: usize = 8;

pub(super) type Lanes = [f32; LANES];

/// 32 integers of 16 bits.
pub(super) type Pairs = [[u8; 4]; 16];

/// Defines operations whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` exists only where the instructions do, and each load is of an array
            // of just its size.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operations;

pub(super) trait Kernel: Sized {
    type Output;

    fn run<S: Simd>(self, simd: S) -> Self::Output;

    /// Where there are vectors of 16 lanes as well.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX-512 has them"))]
    fn run_wide<W: Joined<2>>(self, wide: W) -> Self::Output {
        self.run(wide.part())
    }
}

/// Operations in which no lane sees another, so that they give the same results at any width.
///
/// A value of this type is proof that its instructions are there. `Bits` has four bytes in each lane, which an
/// operation takes as integers of the size in its name.
pub(super) trait LaneWise: Copy {
    type Floats: Copy;
    type Bits: Copy;

    /// How much too high `add_dot_i8` takes its weights: 128 where the instruction needs them unsigned, or else 0.
    const I8_OFFSET: u8 = 0;
    /// Whether `add_dot_i8` is one instruction, which takes any signed bytes, and so the best way to multiply.
    const HAS_SIGNED_DOT: bool = false;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn float_i32(self, bits: Self::Bits) -> Self::Floats;
    fn splat_4(self, bytes: [u8; 4]) -> Self::Bits;
    /// Shifts each byte right, or left if `right` is negative, and keeps the bits of `mask`. Those must
    /// not be bits that were shifted in.
    fn field_u8(self, bits: Self::Bits, right: i32, mask: u8) -> Self::Bits;
    fn or(self, a: Self::Bits, b: Self::Bits) -> Self::Bits;
    /// Replaces each byte, which must be below 16, with that entry of the table.
    fn look_up_u8(self, table: &[u8; 16], indices: Self::Bits) -> Self::Bits;
    /// The low byte of each 16 bits, and then the high one, each as the high byte of 16.
    fn spread_i8(self, bits: Self::Bits) -> [Self::Bits; 2];
    /// Multiplies bytes from 0 to 127 by signed ones, and adds neighbours into 16 bits, which must hold them.
    fn dot_u8(self, unsigned: Self::Bits, signed: Self::Bits) -> Self::Bits;
    /// Multiplies, and adds each two neighbours to their 32-bit sum.
    fn add_dot_i16(self, sums: Self::Bits, a: Self::Bits, b: Self::Bits) -> Self::Bits;
    /// The same, with one of these pairs in every lane.
    #[inline(always)]
    fn add_dot_pair<const AT: usize>(
        self,
        sums: Self::Bits,
        a: Self::Bits,
        pairs: &Pairs,
    ) -> Self::Bits {
        self.add_dot_i16(sums, a, self.splat_4(pairs[AT]))
    }
    /// Multiplies signed bytes, and adds each four to their 32-bit sum. No input may be -128, unless
    /// `HAS_SIGNED_DOT`.
    fn add_dot_i8(self, sums: Self::Bits, weights: Self::Bits, inputs: Self::Bits) -> Self::Bits;
    /// The sum wraps.
    fn add_i16(self, a: Self::Bits, b: Self::Bits) -> Self::Bits;
    /// Multiplies as `dot_u8` does, and adds each four to their 32-bit sum, if one instruction does that.
    #[inline(always)]
    fn add_dot_u8(self, _sums: Self::Bits, _: Self::Bits, _: Self::Bits) -> Option<Self::Bits> {
        None
    }
}

/// Vectors that are `N` of eight lanes, side by side.
pub(super) trait Joined<const N: usize>: LaneWise {
    type Part: Simd;

    fn part(self) -> Self::Part;
    fn join_floats(self, parts: [<Self::Part as LaneWise>::Floats; N]) -> Self::Floats;
    fn join_bits(self, parts: [<Self::Part as LaneWise>::Bits; N]) -> Self::Bits;
    fn load_all(self, values: &[Lanes; N]) -> Self::Floats;
    fn all_lanes(self, floats: Self::Floats) -> [Lanes; N];
}

/// Vectors of eight lanes.
pub(super) trait Simd: LaneWise {
    fn load(self, values: &Lanes) -> Self::Floats;
    fn lanes(self, floats: Self::Floats) -> Lanes;
    fn load_f16(self, bytes: &[u8; 16]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 16]) -> Self::Floats;
    fn load_u8(self, bytes: &[u8; 8]) -> Self::Floats;
    /// As [`mxfp4_scale`](crate::formats::mxfp4_scale) gives them.
    fn load_mxfp4_scales(self, exponents: &[u8; 8]) -> Self::Floats;
    fn narrow_f16(self, floats: Self::Floats) -> [u8; 16];
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is not a number, as for `min`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn round_i32(self, floats: Self::Floats) -> Self::Bits;
    /// Two to the power of each, which must be from -127 to 127. The least gives zero.
    fn power_of_two_i32(self, bits: Self::Bits) -> Self::Floats;

    fn load_bits(self, bytes: &[u8; 32]) -> Self::Bits;
    fn bytes(self, bits: Self::Bits) -> [u8; 32];
    /// Each signed byte becomes two equal 16-bit integers.
    fn load_i8_twice(self, bytes: &[u8; 8]) -> Self::Bits;
    /// The 32-bit integers of all four, in order, as signed bytes.
    fn narrow_i32(self, four: [Self::Bits; 4]) -> Self::Bits;
    /// The 32-bit integers of both, in order, in 16 bits.
    fn halve_i32(self, two: [Self::Bits; 2]) -> Self::Bits;

    /// Asks for memory that will soon be read. Any address will do.
    fn prefetch(self, address: *const u8);

    #[inline(always)]
    fn sum(self, floats: Self::Floats) -> f32 {
        let [a, b, c, d, e, f, g, h] = self.lanes(floats);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }

    #[inline(always)]
    fn largest(self, floats: Self::Floats) -> f32 {
        #[inline(always)]
        fn max(a: f32, b: f32) -> f32 {
            if a > b { a } else { b }
        }
        let [a, b, c, d, e, f, g, h] = self.lanes(floats);
        max(max(max(a, e), max(c, g)), max(max(b, f), max(d, h)))
    }

    /// Within a few units of the last place. It is exactly zero below -88, and stops growing at 88.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = self.min(self.max(x, self.splat(-88.0)), self.splat(88.0));
        let power = self.round_i32(self.mul(x, self.splat(std::f32::consts::LOG2_E)));
        let rest = self.mul_add(self.float_i32(power), self.splat(-LN_2_HIGH), x);
        let rest = self.mul_add(self.float_i32(power), self.splat(-LN_2_LOW), rest);
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.power_of_two_i32(power))
    }
}

impl<S: Simd> Joined<1> for S {
    type Part = S;

    #[inline(always)]
    fn part(self) -> S {
        self
    }

    #[inline(always)]
    fn join_floats(self, [floats]: [S::Floats; 1]) -> S::Floats {
        floats
    }

    #[inline(always)]
    fn join_bits(self, [bits]: [S::Bits; 1]) -> S::Bits {
        bits
    }

    #[inline(always)]
    fn load_all(self, [values]: &[Lanes; 1]) -> S::Floats {
        self.load(values)
    }

    #[inline(always)]
    fn all_lanes(self, floats: S::Floats) -> [Lanes; 1] {
        [self.lanes(floats)]
    }
}
