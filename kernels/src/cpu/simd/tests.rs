//! The edges of the vector operations, where processors differ and random numbers do not reach.

use half::f16;

use super::{Instructions, Kernel, Lanes, Simd};

#[derive(Clone, Copy)]
enum Operation {
    Max(Lanes, Lanes),
    Min(Lanes, Lanes),
    Round(Lanes),
    ThroughF16(Lanes),
}

impl Kernel for Operation {
    type Output = Lanes;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Lanes {
        simd.lanes(match self {
            Operation::Max(a, b) => simd.max(simd.load(&a), simd.load(&b)),
            Operation::Min(a, b) => simd.min(simd.load(&a), simd.load(&b)),
            Operation::Round(values) => simd.float_i32(simd.round_i32(simd.load(&values))),
            Operation::ThroughF16(values) => simd.load_f16(&simd.narrow_f16(simd.load(&values))),
        })
    }
}

fn assert_gives(operation: Operation, expected: Lanes) {
    for instructions in [Instructions::best(), Instructions::PORTABLE] {
        let found = instructions.run(operation);
        assert_eq!(
            found.map(f32::to_bits),
            expected.map(f32::to_bits),
            "{instructions:?} {found:?}"
        );
    }
}

#[test]
fn max_and_min_give_their_second_operand_if_either_is_not_a_number() {
    const NAN: f32 = f32::NAN;
    let a = [NAN, 1.0, 2.0, -2.0, 3.0, NAN, 5.0, -5.0];
    let b = [1.0, NAN, -2.0, 2.0, NAN, 3.0, 4.0, -4.0];
    assert_gives(Operation::Max(a, b), [1.0, NAN, 2.0, 2.0, NAN, 3.0, 5.0, -4.0]);
    assert_gives(Operation::Min(a, b), [1.0, NAN, -2.0, -2.0, NAN, 3.0, 4.0, -5.0]);
}

#[test]
fn rounding_is_to_the_nearest() {
    assert_gives(
        Operation::Round([0.4, 0.6, -1.4, -1.6, 1.5, -3.5, 126.9, -2046.7]),
        [0.0, 1.0, -1.0, -2.0, 2.0, -4.0, 127.0, -2047.0],
    );
    // F16 has ties at 2,049 and 2,051, and subnormal numbers below 6e-5.
    let values = [2049.0, 2051.0, -0.1, 1e-7, -3e-5, 65_504.0, -0.0, 1e-9];
    assert_gives(Operation::ThroughF16(values), values.map(|value| f16::from_f32(value).to_f32()));
}

/// A script that emulates a processor names what it must have, so that it cannot test plain loops by mistake.
#[test]
#[cfg(target_arch = "aarch64")]
fn arm_processors_use_neon() {
    let name = Instructions::best().name();
    match std::env::var("TACHO_TEST_INSTRUCTIONS") {
        Ok(expected) => assert_eq!(name, expected),
        Err(_) => assert!(name.starts_with("NEON"), "{name}"),
    }
}
