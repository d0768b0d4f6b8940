//! NEON, which every 64-bit ARM processor has. A vector of eight lanes is two registers.
//!
//! With the dot product extension, four products of bytes and their sum take one instruction.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{Kernel, LaneWise, Lanes, Simd, operations};

#[derive(Clone, Copy, Debug)]
pub(super) struct Neon<const DOT: bool>(());

type Floats = [float32x4_t; 2];
type Bits = [int8x16_t; 2];

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        let has_dot = is_aarch64_feature_detected!("dotprod");
        (is_aarch64_feature_detected!("neon") && (has_dot || !DOT)).then_some(Neon(()))
    }
}

impl Neon<true> {
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "dotprod")]
        fn enabled<K: Kernel>(simd: Neon<true>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only where the instructions do.
        unsafe { enabled(self, kernel) }
    }
}

/// Evaluates `$body` for the first register of each of the vectors named, and then for the second.
macro_rules! each {
    ($($vector:ident),* => $body:expr) => {
        [{ $(let $vector = $vector[0];)* $body }, { $(let $vector = $vector[1];)* $body }]
    };
}

impl<const DOT: bool> LaneWise for Neon<DOT> {
    type Floats = Floats;
    type Bits = Bits;

    const HAS_SIGNED_DOT: bool = DOT;

    operations! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { each!(a, b => vaddq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(a, b => vmulq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(a, b, c => vfmaq_f32(c, a, b)) }
        fn float_i32(bits: Bits) -> Floats { each!(bits => vcvtq_f32_s32(vreinterpretq_s32_s8(bits))) }
        fn splat_4(bytes: [u8; 4]) -> Bits { [vreinterpretq_s8_s32(vdupq_n_s32(i32::from_le_bytes(bytes))); 2] }
        fn field_u8(bits: Bits, right: i32, mask: u8) -> Bits {
            each!(bits => {
                let shifted = vshlq_u8(vreinterpretq_u8_s8(bits), vdupq_n_s8(-right as i8));
                vreinterpretq_s8_u8(vandq_u8(shifted, vdupq_n_u8(mask)))
            })
        }
        fn or(a: Bits, b: Bits) -> Bits { each!(a, b => vorrq_s8(a, b)) }
        fn look_up_u8(table: &[u8; 16], indices: Bits) -> Bits {
            each!(indices => vqtbl1q_s8(vld1q_s8(table.as_ptr().cast()), vreinterpretq_u8_s8(indices)))
        }
        fn spread_i8(bits: Bits) -> [Bits; 2] {
            [each!(bits => vtrn1q_s8(vdupq_n_s8(0), bits)), each!(bits => vtrn2q_s8(vdupq_n_s8(0), bits))]
        }
        fn dot_u8(unsigned: Bits, signed: Bits) -> Bits {
            each!(unsigned, signed => vreinterpretq_s8_s16(pair_sums(unsigned, signed)))
        }
        fn add_dot_i16(sums: Bits, a: Bits, b: Bits) -> Bits {
            each!(sums, a, b => {
                let a = vreinterpretq_s16_s8(a);
                let b = vreinterpretq_s16_s8(b);
                let dots = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
                vreinterpretq_s8_s32(vaddq_s32(vreinterpretq_s32_s8(sums), dots))
            })
        }
        fn add_dot_i8(sums: Bits, weights: Bits, inputs: Bits) -> Bits {
            each!(sums, weights, inputs => {
                let sums = vreinterpretq_s32_s8(sums);
                vreinterpretq_s8_s32(if DOT { sdot(sums, weights, inputs) } else { vpadalq_s16(sums, pair_sums(weights, inputs)) })
            })
        }
        fn add_i16(a: Bits, b: Bits) -> Bits {
            each!(a, b => vreinterpretq_s8_s16(vaddq_s16(vreinterpretq_s16_s8(a), vreinterpretq_s16_s8(b))))
        }
    }

    #[inline(always)]
    fn add_dot_u8(self, sums: Bits, unsigned: Bits, signed: Bits) -> Option<Bits> {
        if DOT { Some(self.add_dot_i8(sums, unsigned, signed)) } else { None }
    }
}

impl<const DOT: bool> Simd for Neon<DOT> {
    operations! {
        fn load(values: &Lanes) -> Floats { transmute::<Lanes, Floats>(*values) }
        fn lanes(floats: Floats) -> Lanes { transmute::<Floats, Lanes>(floats) }
        fn load_f16(bytes: &[u8; 16]) -> Floats { widen_f16(vld1q_u8(bytes.as_ptr())) }
        fn load_bf16(bytes: &[u8; 16]) -> Floats {
            let halves = vreinterpretq_u16_u8(vld1q_u8(bytes.as_ptr()));
            let wide = [vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves)];
            each!(wide => vreinterpretq_f32_u32(wide))
        }
        fn load_u8(bytes: &[u8; 8]) -> Floats {
            let wide = widen_u8(bytes);
            each!(wide => vcvtq_f32_s32(wide))
        }
        fn load_mxfp4_scales(exponents: &[u8; 8]) -> Floats {
            let exponents = widen_u8(exponents);
            each!(exponents => {
                let normal = vshlq_n_s32::<23>(vsubq_s32(exponents, vdupq_n_s32(1)));
                let subnormal = vshlq_n_s32::<21>(vaddq_s32(exponents, vdupq_n_s32(1)));
                vreinterpretq_f32_s32(vmaxq_s32(normal, subnormal))
            })
        }
        fn narrow_f16(floats: Floats) -> [u8; 16] { transmute::<uint8x16_t, [u8; 16]>(narrow_f16(floats)) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(a, b => vsubq_f32(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { each!(a, b => vdivq_f32(a, b)) }
        // Of NEON's own, `fmax` always gives the NaN and `fmaxnm` never does.
        fn max(a: Floats, b: Floats) -> Floats { each!(a, b => vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { each!(a, b => vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn round_i32(floats: Floats) -> Bits { each!(floats => vreinterpretq_s8_s32(vcvtnq_s32_f32(floats))) }
        fn power_of_two_i32(bits: Bits) -> Floats {
            each!(bits => {
                vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(vreinterpretq_s32_s8(bits), vdupq_n_s32(127))))
            })
        }

        fn load_bits(bytes: &[u8; 32]) -> Bits { transmute::<[u8; 32], Bits>(*bytes) }
        fn bytes(bits: Bits) -> [u8; 32] { transmute::<Bits, [u8; 32]>(bits) }
        fn load_i8_twice(bytes: &[u8; 8]) -> Bits {
            let shorts = vmovl_s8(vld1_s8(bytes.as_ptr().cast()));
            [vreinterpretq_s8_s16(vzip1q_s16(shorts, shorts)), vreinterpretq_s8_s16(vzip2q_s16(shorts, shorts))]
        }
        fn narrow_i32(four: [Bits; 4]) -> Bits {
            let twos = [[four[0], four[1]], [four[2], four[3]]];
            each!(twos => vqmovn_high_s16(vqmovn_s16(shorts(twos[0])), shorts(twos[1])))
        }
        fn halve_i32(two: [Bits; 2]) -> Bits { each!(two => vreinterpretq_s8_s16(shorts(two))) }

        fn prefetch(address: *const u8) -> () {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}

/// Multiplies signed bytes, and adds neighbours.
#[inline]
#[target_feature(enable = "neon")]
fn pair_sums(a: int8x16_t, b: int8x16_t) -> int16x8_t {
    vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))
}

/// Eight integers of 32 bits, in 16.
#[inline]
#[target_feature(enable = "neon")]
fn shorts([low, high]: Bits) -> int16x8_t {
    vqmovn_high_s32(vqmovn_s32(vreinterpretq_s32_s8(low)), vreinterpretq_s32_s8(high))
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_u8(bytes: &[u8; 8]) -> [int32x4_t; 2] {
    let shorts = vreinterpretq_s16_u16(vmovl_u8(vcreate_u8(u64::from_le_bytes(*bytes))));
    [vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)]
}

/// In assembly, since its intrinsic is unstable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it changes only `sums`.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn widen_f16(halves: uint8x16_t) -> Floats {
    let (low, high);
    // SAFETY: it changes only `low` and `high`.
    unsafe {
        asm!(
            "fcvtl {low:v}.4s, {halves:v}.4h",
            "fcvtl2 {high:v}.4s, {halves:v}.8h",
            halves = in(vreg) halves,
            low = out(vreg) low,
            high = lateout(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    [low, high]
}

#[inline(always)]
fn narrow_f16([low, high]: Floats) -> uint8x16_t {
    let halves;
    // SAFETY: it changes only `halves`.
    unsafe {
        asm!(
            "fcvtn {halves:v}.4h, {low:v}.4s",
            "fcvtn2 {halves:v}.8h, {high:v}.4s",
            low = in(vreg) low,
            high = in(vreg) high,
            halves = out(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    halves
}
