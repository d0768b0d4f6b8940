//! Summarises samples as minimum, percentiles and maximum.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::summary::{Decoder, Encoder, Summary};
use super::time::rounded;

const MAX_SAMPLES: usize = 100_000;
const LONGEST_PROMPTS: usize = 20;

/// The last [`MAX_SAMPLES`] that were added.
#[derive(Clone, Debug, Default)]
pub struct Samples(VecDeque<f64>);

/// Quantiles are by nearest rank. In traffic and envelopes, those of more than 100 samples are within 0.8%.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    pub samples: usize,
    pub min: f64,
    pub p5: f64,
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

/// The prompts with the most uncached tokens. A short one measures the cost of a step, not a rate.
#[derive(Clone, Debug, Default)]
pub struct LongestPrompts(Vec<(u64, f64)>);

/// The prefill speed of up to 20 prompts, each with at least half as many uncached tokens as the longest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Prefill {
    pub tokens_per_second: Spread,
    pub min_tokens: u64,
    pub max_tokens: u64,
}

impl Spread {
    /// `at_rank` gives a sample by its place in order, from 1.
    pub(super) fn by_rank(samples: usize, at_rank: impl Fn(usize) -> f64) -> Option<Spread> {
        let at = |percent: usize| at_rank(samples.saturating_mul(percent).div_ceil(100).max(1));
        (samples > 0).then(|| {
            let [min, p5, p50, p95, p99, max] = [0, 5, 50, 95, 99, 100].map(at);
            Spread { samples, min, p5, p50, p95, p99, max }
        })
    }
}

impl Samples {
    pub fn add(&mut self, sample: impl Into<Option<f64>>) {
        let Some(sample) = sample.into().filter(|value| value.is_finite()) else { return };
        if self.0.len() == MAX_SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }

    pub fn spread(&self) -> Option<Spread> {
        let mut sorted = Vec::from(self.0.clone());
        sorted.sort_unstable_by(f64::total_cmp);
        Spread::by_rank(sorted.len(), |rank| rounded(sorted[rank - 1]))
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Samples {
        let mut samples = Samples::default();
        for value in values {
            samples.add(value);
        }
        samples
    }
}

impl LongestPrompts {
    pub fn add(&mut self, uncached_tokens: u64, ms: f64) {
        self.add_rate(uncached_tokens, uncached_tokens as f64 * 1000.0 / ms);
    }

    fn add_rate(&mut self, uncached_tokens: u64, rate: f64) {
        if rate.is_finite() && rate > 0.0 {
            let place = self.0.partition_point(|&(tokens, _)| tokens > uncached_tokens);
            self.0.insert(place, (uncached_tokens, rate));
            self.0.truncate(LONGEST_PROMPTS);
        }
    }

    pub fn prefill(&self) -> Option<Prefill> {
        let max_tokens = self.0.first()?.0;
        let long =
            &self.0[..self.0.partition_point(|&(tokens, _)| tokens >= max_tokens.div_ceil(2))];
        let tokens_per_second = long.iter().map(|&(_, rate)| rate).collect::<Samples>().spread()?;
        Some(Prefill { tokens_per_second, min_tokens: long.last()?.0, max_tokens })
    }
}

impl Summary for LongestPrompts {
    fn merge(&mut self, other: &LongestPrompts) {
        for &(tokens, rate) in other.0.iter().rev() {
            self.add_rate(tokens, rate);
        }
    }

    fn encode(&self, encoder: &mut Encoder) {
        encoder.number(self.0.len() as u64);
        for &(tokens, rate) in &self.0 {
            encoder.number(tokens);
            encoder.number(rate.to_bits());
        }
    }

    fn decode(decoder: &mut Decoder<'_>) -> Option<LongestPrompts> {
        let length = decoder.number()?;
        let prompts =
            (0..length).map(|_| Some((decoder.number()?, f64::from_bits(decoder.number()?))));
        prompts.collect::<Option<_>>().map(LongestPrompts)
    }
}

/// A fraction from 0 to 1, to four places. `None` if there is no whole.
pub fn share(part: f64, whole: f64) -> Option<f64> {
    Some((part / whole * 1e4).round() / 1e4).filter(|ratio| whole > 0.0 && ratio.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_samples_by_nearest_rank() {
        let all = (1..=200).rev().map(f64::from).chain([f64::NAN]).collect::<Samples>();
        let Spread { samples, min, p5, p50, p95, p99, max } = all.spread().unwrap();
        assert_eq!(samples, 200);
        assert_eq!([min, p5, p50, p95, p99, max], [1.0, 10.0, 100.0, 190.0, 198.0, 200.0]);
        assert_eq!(Samples::default().spread(), None);
    }

    #[test]
    fn short_prompts_stay_out_of_the_prefill_rate() {
        let mut prompts = LongestPrompts::default();
        for (tokens, ms) in [(1, 12.0), (600, 2_000.0), (1_000, 4_000.0), (499, 1.0), (900, 0.0)] {
            prompts.add(tokens, ms);
        }
        let Prefill { tokens_per_second: rate, min_tokens, max_tokens } =
            prompts.prefill().unwrap();
        assert_eq!((rate.min, rate.max, min_tokens, max_tokens), (250.0, 300.0, 600, 1_000));
    }
}
