//! The ways of stretching RoPE over a longer context than it was trained on.

use std::f32::consts::TAU;

use tacho_kernels::Rope;

use crate::error::{LoadError, Result, refuse};

/// YaRN leaves the waves that turn more than `fast_turns` times in the first context, slows those that
/// turn fewer than `slow_turns` times by `factor`, and blends between.
pub(super) struct Yarn {
    pub factor: f32,
    pub original_context: f32,
    pub fast_turns: Option<f32>,
    pub slow_turns: Option<f32>,
    /// Whether the blend starts and ends on whole frequencies.
    pub truncates: bool,
}

/// Rotates the first `width` values of a head.
pub(super) fn plain(base: f64, width: usize, head_size: usize) -> Result<Rope> {
    if !(1.5..1e15).contains(&base) || width > head_size || !width.is_multiple_of(2) {
        refuse!("RoPE with a base of {base} on {width} values of a head is not supported");
    }
    Ok(Rope::plain(base as f32, width))
}

pub(super) fn slow_all(rope: &mut Rope, factor: f32) {
    for frequency in &mut rope.frequencies {
        *frequency /= factor;
    }
}

pub(super) fn slow_each(rope: &mut Rope, divisors: &[f32]) -> Result<()> {
    if divisors.len() != rope.frequencies.len() || !divisors.iter().all(|divisor| *divisor > 0.0) {
        refuse!("its RoPE factors are not {} numbers above zero", rope.frequencies.len());
    }
    for (frequency, divisor) in rope.frequencies.iter_mut().zip(divisors) {
        *frequency /= divisor;
    }
    Ok(())
}

impl Yarn {
    pub fn apply(&self, rope: &mut Rope, base: f64) {
        let width = 2.0 * rope.frequencies.len() as f32;
        let place = |turns: f32| {
            width * (self.original_context / (TAU * turns)).ln() / (2.0 * base.ln() as f32)
        };
        let mut first = place(self.fast_turns.unwrap_or(32.0));
        let mut last = place(self.slow_turns.unwrap_or(1.0));
        if self.truncates {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let span = last.min(width - 1.0) - first;
        let span = if span == 0.0 { 0.001 } else { span };
        for (at, frequency) in rope.frequencies.iter_mut().enumerate() {
            let slowed = ((at as f32 - first) / span).clamp(0.0, 1.0);
            *frequency *= 1.0 - slowed + slowed / self.factor;
        }
    }

    /// What sines and cosines are multiplied by. Most models have a `weight` of one.
    pub fn magnitude(&self, weight: f32) -> f32 {
        1.0 + 0.1 * weight * self.factor.max(1.0).ln()
    }
}

pub(super) fn unsupported_scaling(kind: &str) -> LoadError {
    LoadError(format!(
        "RoPE scaling of type {kind:?} is not supported; linear, llama3, yarn and longrope are"
    ))
}
