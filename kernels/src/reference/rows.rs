//! Arithmetic on one row.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use super::Row;
use crate::{Activation, Gate, Norm};

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn add_scaled(input: &[f32], scale: f32, output: &mut [f32]) {
    assert_eq!(input.len(), output.len());
    for (output, input) in output.iter_mut().zip(input) {
        *output += scale * input;
    }
}

pub(super) fn products(matrix: &[Row], bias: Option<&[f32]>, row: &[f32]) -> Row {
    let mut sums = matrix.iter().map(|weights| dot(weights, row)).collect::<Row>();
    if let Some(bias) = bias {
        add_scaled(bias, 1.0, &mut sums);
    }
    sums
}

pub(super) fn normalised(values: &[f32], norm: Option<&Norm<Row>>) -> Row {
    let Some(Norm { weight, bias, epsilon }) = norm else { return values.into() };
    let count = values.len() as f32;
    let mean = if bias.is_some() { values.iter().sum::<f32>() / count } else { 0.0 };
    let mut row = values.iter().map(|value| value - mean).collect::<Row>();
    let scale = (dot(&row, &row) / count + epsilon).sqrt().recip();
    for (value, weight) in row.iter_mut().zip(weight) {
        *value *= scale * weight;
    }
    if let Some(bias) = bias {
        add_scaled(bias, 1.0, &mut row);
    }
    row
}

pub(super) fn activate(activation: Activation, value: f32) -> f32 {
    let x = f64::from(value);
    let activated = match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => 0.5 * x * (1.0 + erf(x / SQRT_2)),
        Activation::GeluTanh => {
            0.5 * x * (1.0 + (FRAC_2_SQRT_PI / SQRT_2 * (x + 0.044_715 * x.powi(3))).tanh())
        }
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Tanh { cap } => f64::from(cap) * (x / f64::from(cap)).tanh(),
    };
    activated as f32
}

pub(super) fn gated(kind: Gate, gates: &[f32], ups: &[f32]) -> Row {
    let combined = |(&gate, &up): (&f32, &f32)| match kind {
        Gate::Plain(activation) => activate(activation, gate) * up,
        Gate::Clamped { limit, alpha } => {
            let gate = gate.min(limit);
            gate * activate(Activation::Sigmoid, alpha * gate) * (up.clamp(-limit, limit) + 1.0)
        }
    };
    gates.iter().zip(ups).map(combined).collect()
}

/// By the power series whose terms all have one sign. Beyond 6 it is 1 to the last bit.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let mut term = x;
    let mut sum = 0.0;
    for number in 1..150 {
        sum += term;
        term *= 2.0 * x * x / f64::from(2 * number + 1);
    }
    FRAC_2_SQRT_PI * (-x * x).exp() * sum
}
