//! Activation functions on vectors.

use super::simd::Simd;
use crate::{Activation, Gate};

#[inline(always)]
pub(super) fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Silu => times_sigmoid(simd, x, x),
        Activation::Gelu => gelu(simd, x),
        Activation::GeluTanh => {
            // (1 + tanh(y)) / 2 is sigmoid(2y).
            const TWICE_ROOT_OF_2_OVER_PI: f32 = 1.595_769_2;
            let cubic = simd.mul_add(simd.mul(x, x), simd.splat(0.044_715), simd.splat(1.0));
            times_sigmoid(
                simd,
                x,
                simd.mul(simd.mul(x, simd.splat(TWICE_ROOT_OF_2_OVER_PI)), cubic),
            )
        }
        Activation::Sigmoid => times_sigmoid(simd, simd.splat(1.0), x),
        Activation::Tanh { cap } => {
            let doubled = simd.mul(x, simd.splat(2.0 / cap));
            simd.sub(times_sigmoid(simd, simd.splat(2.0 * cap), doubled), simd.splat(cap))
        }
    }
}

#[inline(always)]
pub(super) fn gated<S: Simd>(simd: S, kind: Gate, gate: S::Floats, up: S::Floats) -> S::Floats {
    match kind {
        Gate::Plain(activation) => simd.mul(activate(simd, activation, gate), up),
        Gate::Clamped { limit, alpha } => {
            let gate = simd.min(simd.splat(limit), gate);
            let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), up));
            let activated = times_sigmoid(simd, gate, simd.mul(gate, simd.splat(alpha)));
            simd.mul(activated, simd.add(up, simd.splat(1.0)))
        }
    }
}

#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, factor: S::Floats, x: S::Floats) -> S::Floats {
    simd.div(factor, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), x))))
}

/// The normal distribution's tail is by Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    let size = simd.max(simd.sub(zero, x), x);
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.231_641_9), one));
    let mut series = simd.splat(1.330_274_5 * DENSITY_AT_ZERO);
    for coefficient in [-1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = simd.mul_add(series, t, simd.splat(coefficient * DENSITY_AT_ZERO));
    }
    let tail = simd.mul(simd.mul(series, t), simd.exp(simd.mul(simd.mul(x, x), simd.splat(-0.5))));
    simd.sub(simd.max(zero, x), simd.mul(size, tail))
}
