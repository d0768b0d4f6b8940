//! Plain loops over arrays.

use std::array::from_fn;

use half::f16;

use super::{LaneWise, Lanes, Simd};
use crate::formats::mxfp4_scale;

#[derive(Clone, Copy)]
pub(super) struct Portable;

type Bits = [u8; 32];

macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output $body
    )*};
}

impl LaneWise for Portable {
    type Floats = Lanes;
    type Bits = Bits;

    operations! {
        fn splat(value: f32) -> Lanes { [value; 8] }
        fn add(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] + b[i]) }
        fn mul(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] * b[i]) }
        fn mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes { from_fn(|i| a[i] * b[i] + c[i]) }
        fn float_i32(bits: Bits) -> Lanes { from_fn(|i| long(&bits, i) as f32) }
        fn splat_4(bytes: [u8; 4]) -> Bits { joined(|_| bytes) }
        fn field_u8(bits: Bits, right: i32, mask: u8) -> Bits {
            bits.map(|byte| (if right < 0 { byte << -right } else { byte >> right }) & mask)
        }
        fn or(a: Bits, b: Bits) -> Bits { from_fn(|i| a[i] | b[i]) }
        fn look_up_u8(table: &[u8; 16], indices: Bits) -> Bits { indices.map(|index| table[usize::from(index & 15)]) }
        fn spread_i8(bits: Bits) -> [Bits; 2] {
            [joined(|i| (short(&bits, i) << 8).to_le_bytes()), joined(|i| (short(&bits, i) & -256).to_le_bytes())]
        }
        fn dot_u8(a: Bits, b: Bits) -> Bits {
            // Taking the bytes out of 16-bit lanes is the form that compilers turn into vectors.
            joined(|i| {
                let a = short(&a, i).cast_unsigned(); let b = short(&b, i);
                let low = (a & 255).cast_signed().wrapping_mul(b << 8 >> 8);
                low.wrapping_add((a >> 8).cast_signed().wrapping_mul(b >> 8)).to_le_bytes()
            })
        }
        fn add_dot_i16(sums: Bits, a: Bits, b: Bits) -> Bits {
            joined(|i| {
                let a = long(&a, i); let b = long(&b, i);
                let dot = ((a << 16 >> 16) * (b << 16 >> 16)).wrapping_add((a >> 16) * (b >> 16));
                long(&sums, i).wrapping_add(dot).to_le_bytes()
            })
        }
        fn add_dot_i8(sums: Bits, weights: Bits, inputs: Bits) -> Bits {
            let pairs = joined(|i| {
                let a = short(&weights, i); let b = short(&inputs, i);
                ((a << 8 >> 8) * (b << 8 >> 8)).wrapping_add((a >> 8) * (b >> 8)).to_le_bytes()
            });
            Portable.add_dot_i16(sums, pairs, Portable.splat_4([1, 0, 1, 0]))
        }
        fn add_i16(a: Bits, b: Bits) -> Bits { joined(|i| short(&a, i).wrapping_add(short(&b, i)).to_le_bytes()) }
    }
}

impl Simd for Portable {
    operations! {
        fn load(values: &Lanes) -> Lanes { *values }
        fn lanes(floats: Lanes) -> Lanes { floats }
        fn load_f16(bytes: &[u8; 16]) -> Lanes { from_fn(|i| widened(short(bytes, i).cast_unsigned())) }
        fn load_bf16(bytes: &[u8; 16]) -> Lanes {
            from_fn(|i| f32::from_bits(u32::from(short(bytes, i).cast_unsigned()) << 16))
        }
        fn load_u8(bytes: &[u8; 8]) -> Lanes { bytes.map(f32::from) }
        fn load_mxfp4_scales(exponents: &[u8; 8]) -> Lanes { exponents.map(mxfp4_scale) }
        fn narrow_f16(floats: Lanes) -> [u8; 16] { joined(|i| f16::from_f32(floats[i]).to_le_bytes()) }
        fn sub(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] - b[i]) }
        fn div(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| a[i] / b[i]) }
        fn max(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        fn min(a: Lanes, b: Lanes) -> Lanes { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn round_i32(floats: Lanes) -> Bits {
            joined(|i| ((floats[i] + 0.5_f32.copysign(floats[i])) as i32).to_le_bytes())
        }
        fn power_of_two_i32(bits: Bits) -> Lanes {
            from_fn(|i| f32::from_bits(long(&bits, i).wrapping_add(127).cast_unsigned() << 23))
        }

        fn load_bits(bytes: &Bits) -> Bits { *bytes }
        fn bytes(bits: Bits) -> Bits { bits }
        fn load_i8_twice(bytes: &[u8; 8]) -> Bits { joined(|i| signed(bytes[i / 2]).to_le_bytes()) }
        fn narrow_i32(four: [Bits; 4]) -> Bits { from_fn(|i| long(&four[i / 8], i % 8).clamp(-128, 127) as u8) }
        fn halve_i32(two: [Bits; 2]) -> Bits { joined(|i| (long(&two[i / 8], i % 8) as i16).to_le_bytes()) }

        fn prefetch(_address: *const u8) -> () {}
    }
}

/// With no branches. Infinities come out as large numbers.
#[inline(always)]
fn widened(half: u16) -> f32 {
    const EXPONENT_GAP: f32 = f32::from_bits((127 + 112) << 23);
    let half = u32::from(half);
    f32::from_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13) * EXPONENT_GAP
}

#[inline(always)]
fn signed(byte: u8) -> i16 {
    byte.cast_signed().into()
}

#[inline(always)]
fn short(bytes: &[u8], at: usize) -> i16 {
    i16::from_le_bytes(bytes.as_chunks().0[at])
}

#[inline(always)]
fn long(bytes: &[u8], at: usize) -> i32 {
    i32::from_le_bytes(bytes.as_chunks().0[at])
}

#[inline(always)]
fn joined<const EACH: usize, const ALL: usize>(piece: impl Fn(usize) -> [u8; EACH]) -> [u8; ALL] {
    let mut all = [0; ALL];
    all.as_chunks_mut().0.iter_mut().enumerate().for_each(|(at, bytes)| *bytes = piece(at));
    all
}
