//! AVX-512 with VNNI: vectors of 16 lanes, whose results are those of AVX2 to the bit.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::Avx2;
use super::{Joined, Kernel, LaneWise, Lanes, Pairs, operations};

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512(Avx2<true>);

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        Avx2::detect().map(Avx512)
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c,avx512vnni,avx512vl,avx512bw,avx512dq")]
        fn enabled<K: Kernel>(wide: Avx512, kernel: K) -> K::Output {
            kernel.run_wide(wide)
        }
        // SAFETY: `self` exists only where the instructions do.
        unsafe { enabled(self, kernel) }
    }
}

impl LaneWise for Avx512 {
    type Floats = __m512;
    type Bits = __m512i;

    const I8_OFFSET: u8 = 128;

    operations! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn float_i32(bits: __m512i) -> __m512 { _mm512_cvtepi32_ps(bits) }
        fn splat_4(bytes: [u8; 4]) -> __m512i { _mm512_set1_epi32(i32::from_le_bytes(bytes)) }
        fn field_u8(bits: __m512i, right: i32, mask: u8) -> __m512i {
            let count = _mm_cvtsi32_si128(right.abs());
            let shifted = if right < 0 { _mm512_sll_epi16(bits, count) } else { _mm512_srl_epi16(bits, count) };
            _mm512_and_si512(shifted, _mm512_set1_epi8(mask.cast_signed()))
        }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn look_up_u8(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn spread_i8(bits: __m512i) -> [__m512i; 2] {
            [_mm512_slli_epi16::<8>(bits), _mm512_and_si512(bits, _mm512_set1_epi16(-256))]
        }
        fn dot_u8(unsigned: __m512i, signed: __m512i) -> __m512i { _mm512_maddubs_epi16(unsigned, signed) }
        fn add_dot_i16(sums: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpwssd_epi32(sums, a, b) }
        fn add_dot_i8(sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, inputs)
        }
        fn add_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn add_dot_u8(sums: __m512i, unsigned: __m512i, signed: __m512i) -> Option<__m512i> {
            Some(_mm512_dpbusd_epi32(sums, unsigned, signed))
        }
    }

    /// Given the intrinsic, LLVM makes three instructions of this one, to shorten the chain of sums.
    #[inline(always)]
    fn add_dot_pair<const AT: usize>(self, sums: __m512i, a: __m512i, pairs: &Pairs) -> __m512i {
        #[inline]
        #[target_feature(enable = "avx512vnni")]
        fn enabled<const AT: usize>(mut sums: __m512i, a: __m512i, pairs: &Pairs) -> __m512i {
            assert!(AT < pairs.len());
            // SAFETY: it reads one of the pairs, and changes only `sums`.
            unsafe {
                asm!(
                    "vpdpwssd {sums}, {a}, dword ptr [{pairs} + {offset}]{{1to16}}",
                    sums = inout(zmm_reg) sums,
                    a = in(zmm_reg) a,
                    pairs = in(reg) pairs,
                    offset = const 4 * AT,
                    options(pure, readonly, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` exists only where the instructions do.
        unsafe { enabled::<AT>(sums, a, pairs) }
    }
}

impl Joined<2> for Avx512 {
    type Part = Avx2<true>;

    #[inline(always)]
    fn part(self) -> Avx2<true> {
        self.0
    }

    operations! {
        fn join_floats(parts: [__m256; 2]) -> __m512 { _mm512_insertf32x8::<1>(_mm512_castps256_ps512(parts[0]), parts[1]) }
        fn join_bits(parts: [__m256i; 2]) -> __m512i { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(parts[0]), parts[1]) }
        fn load_all(values: &[Lanes; 2]) -> __m512 { _mm512_loadu_ps(values.as_ptr().cast()) }
        fn all_lanes(floats: __m512) -> [Lanes; 2] { transmute::<__m512, [Lanes; 2]>(floats) }
    }
}
