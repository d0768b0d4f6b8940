//! The passes over a whole vocabulary that sampling needs for every token.

use super::simd::{Instructions, Kernel, LANES, Lanes, Simd};

struct Highest<'a>(&'a [f32]);

struct SoftmaxWeights<'a> {
    logits: &'a [f32],
    highest: f32,
    inverse_temperature: f32,
    weights: &'a mut [f32],
}

/// What is not a number is passed over.
pub fn highest(values: &[f32]) -> f32 {
    Instructions::best().run(Highest(values))
}

/// Gives each logit the weight `exp((logit - highest) / temperature)`, and tells their sum.
pub fn softmax_weights(
    logits: &[f32],
    highest: f32,
    temperature: f32,
    weights: &mut Vec<f32>,
) -> f32 {
    weights.resize(logits.len(), 0.0);
    Instructions::best().run(SoftmaxWeights {
        logits,
        highest,
        inverse_temperature: temperature.recip(),
        weights,
    })
}

impl Kernel for Highest<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let (whole, rest) = self.0.as_chunks();
        let mut highest = simd.splat(f32::NEG_INFINITY);
        for lanes in whole.iter().chain([&padded(rest)]) {
            highest = simd.max(simd.load(lanes), highest);
        }
        simd.largest(highest)
    }
}

impl Kernel for SoftmaxWeights<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let (whole, rest) = self.logits.as_chunks();
        let (weights, last_weights) = self.weights.as_chunks_mut();
        let highest = simd.splat(self.highest);
        let inverse_temperature = simd.splat(self.inverse_temperature);
        let mut sum =
            simd.exp(simd.mul(simd.sub(simd.load(&padded(rest)), highest), inverse_temperature));
        last_weights.copy_from_slice(&simd.lanes(sum)[..rest.len()]);
        for (logits, weights) in whole.iter().zip(weights) {
            let these =
                simd.exp(simd.mul(simd.sub(simd.load(logits), highest), inverse_temperature));
            *weights = simd.lanes(these);
            sum = simd.add(sum, these);
        }
        simd.sum(sum)
    }
}

#[inline(always)]
fn padded(rest: &[f32]) -> Lanes {
    let mut lanes = [f32::NEG_INFINITY; LANES];
    lanes[..rest.len()].copy_from_slice(rest);
    lanes
}
