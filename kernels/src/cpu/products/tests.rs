//! What the checks on random matrices do not reach.

use std::array::from_fn;

use fastrand::Rng;
use strum::VariantArray;

use super::*;
use crate::cpu::inputs::Bytes;
use crate::cpu::packing::pack;
use crate::cpu::simd::{Instructions, Kernel, LANES, Lanes, Simd};
use crate::formats::{BLOCK, Format, decode};

/// One packed block of MXFP4, times activations that are all the same.
struct Mxfp4Product<'a> {
    block: &'a [u8],
    activation: f32,
}

impl Kernel for Mxfp4Product<'_> {
    type Output = Lanes;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Lanes {
        let input = Bytes::new(simd, &[simd.splat(self.activation); BLOCK / LANES]);
        let weights = Mxfp4::unpack(simd, Groups([&[]]), Groups([self.block]));
        simd.lanes(Mxfp4::add_product(simd, &weights, &input, simd.splat(0.0)))
    }
}

#[test]
fn mxfp4_products_are_exact_at_every_exponent() {
    let mut random = Rng::with_seed(1);
    for first in (0..=u8::MAX).step_by(LANES) {
        // It is rounded without error, and keeps the products within the range of a float.
        let activation = if first < 128 { 127.0 } else { 127.0 / 65_536.0 };
        let mut block = [0; Mxfp4::UNIT.bytes()];
        let expected: Lanes = from_fn(|lane| {
            let mut row = [0; 17];
            random.fill(&mut row);
            row[0] = 128;
            let unscaled = decode(Format::MXFP4, &row).iter().sum::<f32>() * activation;
            row[0] = first + lane as u8;
            pack(Format::MXFP4, &row, lane, &mut block);
            (f64::from(unscaled) * 2_f64.powi(i32::from(row[0]) - 128)) as f32
        });
        for instructions in [Instructions::best(), Instructions::PORTABLE] {
            let found = instructions.run(Mxfp4Product { block: &block, activation });
            assert_eq!(found, expected, "{instructions:?} from {first}");
        }
    }
}

#[test]
fn packing_adds_at_most_four_percent() {
    for &format in Format::VARIANTS {
        let (weights, bytes) = format.unit();
        let unit = Unit::of(format);
        let stored = LANES * unit.weights / weights * bytes;
        assert!(unit.bytes() * 100 <= stored * 104, "{format}");
    }
}
