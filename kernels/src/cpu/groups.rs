//! Reads the same place in several groups of rows into one vector.

use super::simd::{Joined, Lanes, Simd};

/// A head or a block of each of `N` groups.
#[derive(Clone, Copy)]
pub(super) struct Groups<'a, const N: usize>(pub [&'a [u8]; N]);

/// Each reader takes the number of a piece of the size that it reads.
macro_rules! readers {
    ($($name:ident -> $vector:ident = $join:ident($load:expr);)*) => {$(
        #[inline(always)]
        pub fn $name<S: Joined<N>>(self, simd: S, at: usize) -> S::$vector {
            let mut parts = [$load(simd.part(), &self.0[0].as_chunks().0[at]); N];
            for group in 1..N {
                parts[group] = $load(simd.part(), &self.0[group].as_chunks().0[at]);
            }
            simd.$join(parts)
        }
    )*};
}

impl<const N: usize> Groups<'_, N> {
    #[inline(always)]
    pub fn piece(mut self, start: usize, length: usize) -> Self {
        for bytes in &mut self.0 {
            *bytes = &bytes[start..][..length];
        }
        self
    }

    #[inline(always)]
    pub fn after(self, start: usize) -> Self {
        self.piece(start, self.0[0].len() - start)
    }

    readers! {
        bits -> Bits = join_bits(Simd::load_bits);
        i8_twice -> Bits = join_bits(Simd::load_i8_twice);
        u8 -> Floats = join_floats(Simd::load_u8);
        mxfp4_scales -> Floats = join_floats(Simd::load_mxfp4_scales);
        f16 -> Floats = join_floats(Simd::load_f16);
        bf16 -> Floats = join_floats(Simd::load_bf16);
        f32 -> Floats = join_floats(load_f32);
    }
}

#[inline(always)]
fn load_f32<S: Simd>(simd: S, bytes: &[u8; 32]) -> S::Floats {
    let mut lanes = Lanes::default();
    for (value, bytes) in lanes.iter_mut().zip(bytes.as_chunks().0) {
        *value = f32::from_le_bytes(*bytes);
    }
    simd.load(&lanes)
}
