//! Holds the reading of each format to sources outside this crate.

use std::fs;

use strum::VariantArray;

use super::*;

/// The weights in each file that `fixtures/formats/dequantise.py` writes.
const FIXTURE_WEIGHTS: usize = 512;

#[test]
fn every_quantised_format_decodes_exactly_as_the_gguf_package_does() {
    for &format in Format::VARIANTS.iter().filter(|format| format.is_quantised()) {
        let path = format!("{}/fixtures/formats/{format}.bin", env!("CARGO_MANIFEST_DIR"));
        let file = fs::read(path).unwrap();
        let (stored, values) = file.split_at(file.len() - 4 * FIXTURE_WEIGHTS);
        assert_eq!(stored.len(), Layout { format, rows: 1, width: FIXTURE_WEIGHTS }.bytes());
        assert_eq!(decode(format, stored), decode(Format::F32, values), "{format}");
    }
}

#[test]
fn every_mxfp4_exponent_gives_its_power_of_two() {
    for exponent in 0..=u8::MAX {
        assert_eq!(f64::from(mxfp4_scale(exponent)), 2_f64.powi(i32::from(exponent) - 128));
    }
}

#[test]
fn mxfp4_from_safetensors_keeps_each_weight_in_its_place() {
    const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let scales = [127, 120, 130];
    let mut blocks = [0; 48];
    fastrand::Rng::with_seed(1).fill(&mut blocks);
    let nibbles = blocks.iter().flat_map(|byte| [byte & 15, byte >> 4]);
    let expected = nibbles.enumerate().map(|(at, nibble)| {
        let sign = if nibble < 8 { 1.0 } else { -1.0 };
        sign * MAGNITUDES[usize::from(nibble % 8)] * 2_f32.powi(i32::from(scales[at / BLOCK]) - 127)
    });
    assert_eq!(
        decode(Format::MXFP4, &mxfp4_from_safetensors(&blocks, &scales)),
        expected.collect::<Vec<_>>()
    );
}
