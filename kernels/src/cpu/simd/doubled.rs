//! Two portable vectors as one, so that any processor can test the kernels for 16 lanes.

use std::array::from_fn;

use super::portable::Portable;
use super::{Joined, LaneWise, Lanes};

#[derive(Clone, Copy)]
pub(super) struct Doubled;

type Floats = [Lanes; 2];
type Bits = [<Portable as LaneWise>::Bits; 2];

macro_rules! on_each_half {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(self, $($argument: $type),*) -> $output {
            from_fn(|half| Portable.$name($($argument[half]),*))
        }
    )*};
}

impl LaneWise for Doubled {
    type Floats = Floats;
    type Bits = Bits;

    const I8_OFFSET: u8 = 128;

    on_each_half! {
        fn add(a: Floats, b: Floats) -> Floats;
        fn mul(a: Floats, b: Floats) -> Floats;
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats;
        fn float_i32(bits: Bits) -> Floats;
        fn or(a: Bits, b: Bits) -> Bits;
        fn dot_u8(unsigned: Bits, signed: Bits) -> Bits;
        fn add_dot_i16(sums: Bits, a: Bits, b: Bits) -> Bits;
        fn add_i16(a: Bits, b: Bits) -> Bits;
    }

    fn splat(self, value: f32) -> Floats {
        [Portable.splat(value); 2]
    }

    fn splat_4(self, bytes: [u8; 4]) -> Bits {
        [Portable.splat_4(bytes); 2]
    }

    fn field_u8(self, bits: Bits, right: i32, mask: u8) -> Bits {
        bits.map(|half| Portable.field_u8(half, right, mask))
    }

    fn look_up_u8(self, table: &[u8; 16], indices: Bits) -> Bits {
        indices.map(|half| Portable.look_up_u8(table, half))
    }

    fn spread_i8(self, bits: Bits) -> [Bits; 2] {
        from_fn(|byte| bits.map(|half| Portable.spread_i8(half)[byte]))
    }

    fn add_dot_i8(self, sums: Bits, weights: Bits, inputs: Bits) -> Bits {
        self.add_dot_u8(sums, weights, inputs).unwrap()
    }

    fn add_dot_u8(self, sums: Bits, unsigned: Bits, signed: Bits) -> Option<Bits> {
        let [even, odd] = [0, 1].map(|byte| {
            let widened = |bits: Bits, widen: fn(u8) -> i16| {
                bits.map(|half| from_fn(|at| widen(half[at & !1 | byte]).to_le_bytes()[at & 1]))
            };
            (widened(unsigned, i16::from), widened(signed, |byte| byte.cast_signed().into()))
        });
        Some(self.add_dot_i16(self.add_dot_i16(sums, even.0, even.1), odd.0, odd.1))
    }
}

impl Joined<2> for Doubled {
    type Part = Portable;

    fn part(self) -> Portable {
        Portable
    }

    fn join_floats(self, parts: Floats) -> Floats {
        parts
    }

    fn join_bits(self, parts: Bits) -> Bits {
        parts
    }

    fn load_all(self, values: &Floats) -> Floats {
        *values
    }

    fn all_lanes(self, floats: Floats) -> Floats {
        floats
    }
}
