//! AVX2, with FMA and F16C. With AVX-512's VNNI, the same vectors have twice the registers, and a product
//! and its sum can take one instruction. The results are the same to the bit.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernel, LaneWise, Lanes, Simd, operations};

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let is_there = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let has_vnni = is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq");
        (is_there && (has_vnni || !VNNI)).then_some(Avx2(()))
    }
}

impl Avx2<false> {
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<K: Kernel>(simd: Avx2<false>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only where the instructions do.
        unsafe { enabled(self, kernel) }
    }
}

impl<const VNNI: bool> LaneWise for Avx2<VNNI> {
    type Floats = __m256;
    type Bits = __m256i;

    const I8_OFFSET: u8 = if VNNI { 128 } else { 0 };

    operations! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn float_i32(bits: __m256i) -> __m256 { _mm256_cvtepi32_ps(bits) }
        fn splat_4(bytes: [u8; 4]) -> __m256i { _mm256_set1_epi32(i32::from_le_bytes(bytes)) }
        fn field_u8(bits: __m256i, right: i32, mask: u8) -> __m256i {
            let count = _mm_cvtsi32_si128(right.abs());
            let shifted = if right < 0 { _mm256_sll_epi16(bits, count) } else { _mm256_srl_epi16(bits, count) };
            _mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed()))
        }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn look_up_u8(table: &[u8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn spread_i8(bits: __m256i) -> [__m256i; 2] {
            [_mm256_slli_epi16::<8>(bits), _mm256_and_si256(bits, _mm256_set1_epi16(-256))]
        }
        fn dot_u8(unsigned: __m256i, signed: __m256i) -> __m256i { _mm256_maddubs_epi16(unsigned, signed) }
        fn add_dot_i16(sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if VNNI { _mm256_dpwssd_epi32(sums, a, b) } else { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
        }
        fn add_dot_i8(sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            if VNNI {
                return _mm256_dpbusd_epi32(sums, weights, inputs);
            }
            // With an offset, two products would overflow 16 bits. So the weights' signs move to the inputs.
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        }
        fn add_i16(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn add_dot_u8(sums: __m256i, unsigned: __m256i, signed: __m256i) -> Option<__m256i> {
            if VNNI { Some(_mm256_dpbusd_epi32(sums, unsigned, signed)) } else { None }
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    operations! {
        fn load(values: &Lanes) -> __m256 { _mm256_loadu_ps(values.as_ptr()) }
        fn lanes(floats: __m256) -> Lanes { transmute::<__m256, Lanes>(floats) }
        fn load_f16(bytes: &[u8; 16]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().cast())) }
        fn load_bf16(bytes: &[u8; 16]) -> __m256 {
            let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes.as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
        }
        fn load_u8(bytes: &[u8; 8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*bytes))))
        }
        fn load_mxfp4_scales(exponents: &[u8; 8]) -> __m256 {
            let exponents = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*exponents)));
            let normal = _mm256_slli_epi32::<23>(_mm256_sub_epi32(exponents, _mm256_set1_epi32(1)));
            let subnormal = _mm256_slli_epi32::<21>(_mm256_add_epi32(exponents, _mm256_set1_epi32(1)));
            _mm256_castsi256_ps(_mm256_max_epi32(normal, subnormal))
        }
        fn narrow_f16(floats: __m256) -> [u8; 16] {
            transmute::<__m128i, [u8; 16]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats))
        }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn round_i32(floats: __m256) -> __m256i { _mm256_cvtps_epi32(floats) }
        fn power_of_two_i32(bits: __m256i) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(bits, _mm256_set1_epi32(127))))
        }

        fn load_bits(bytes: &[u8; 32]) -> __m256i { _mm256_loadu_si256(bytes.as_ptr().cast()) }
        fn bytes(bits: __m256i) -> [u8; 32] { transmute::<__m256i, [u8; 32]>(bits) }
        fn load_i8_twice(bytes: &[u8; 8]) -> __m256i {
            let bytes = _mm_cvtsi64_si128(i64::from_le_bytes(*bytes));
            _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes))
        }
        fn narrow_i32(four: [__m256i; 4]) -> __m256i {
            let first = _mm256_packs_epi32(four[0], four[1]); let second = _mm256_packs_epi32(four[2], four[3]);
            // Packing works within each half of the register.
            _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
        fn halve_i32(two: [__m256i; 2]) -> __m256i {
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(two[0], two[1]))
        }

        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
