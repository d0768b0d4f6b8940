//! A distribution that can be merged with others, in bounded space.
//!
//! Up to [`EXACT_SAMPLES`] are kept as they are. More are counted in log-linear buckets, as in HdrHistogram, so a
//! quantile is within 1/128 (0.8%) of the sample of its rank. The least and the greatest are always exact.

use super::spread::Spread;
use super::summary::{Decoder, Encoder, Summary};

pub const EXACT_SAMPLES: u64 = 100;

/// Samples are whole thousandths, which is as fine as the API shows them.
const SCALE: f64 = 1_000.0;

/// Each doubling is divided into 2^6 buckets.
const BUCKET_BITS: u32 = 6;
const BUCKETS: usize = bucket_of(u64::MAX) + 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Histogram {
    Exact(Vec<u64>),
    Bucketed(Buckets),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Buckets {
    min: u64,
    max: u64,
    /// By bucket, up to that of `max`.
    counts: Vec<u64>,
}

impl Default for Histogram {
    fn default() -> Self {
        Histogram::Exact(Vec::new())
    }
}

impl Histogram {
    pub fn add(&mut self, sample: impl Into<Option<f64>>) {
        if let Some(sample) = sample.into().filter(|value| value.is_finite()) {
            self.add_scaled((sample * SCALE).round() as u64);
        }
    }

    pub fn spread(&self) -> Option<Spread> {
        match self {
            Histogram::Exact(samples) => {
                let mut sorted = samples.clone();
                sorted.sort_unstable();
                Spread::by_rank(sorted.len(), |rank| sorted[rank - 1] as f64 / SCALE)
            }
            Histogram::Bucketed(buckets) => {
                let samples = buckets.counts.iter().fold(0, |sum, &more| more.saturating_add(sum));
                Spread::by_rank(samples as usize, |rank| {
                    buckets.at_rank(rank as u64, samples) as f64 / SCALE
                })
            }
        }
    }

    fn add_scaled(&mut self, sample: u64) {
        match self {
            Histogram::Exact(samples) if (samples.len() as u64) < EXACT_SAMPLES => {
                samples.push(sample)
            }
            Histogram::Exact(samples) => {
                let mut buckets = Buckets { min: sample, max: sample, counts: Vec::new() };
                for &sample in samples.iter().chain([&sample]) {
                    buckets.add(sample);
                }
                *self = Histogram::Bucketed(buckets);
            }
            Histogram::Bucketed(buckets) => buckets.add(sample),
        }
    }
}

impl Summary for Histogram {
    fn merge(&mut self, other: &Histogram) {
        match (&mut *self, other) {
            (_, Histogram::Exact(samples)) => {
                for &sample in samples {
                    self.add_scaled(sample);
                }
            }
            (Histogram::Exact(_), Histogram::Bucketed(_)) => {
                let exact = std::mem::replace(self, other.clone());
                self.merge(&exact);
            }
            (Histogram::Bucketed(buckets), Histogram::Bucketed(more)) => buckets.merge(more),
        }
    }

    /// The number of samples and each of them. Or else a greater number, the least, the greatest, and for each bucket
    /// in use its distance from the one before and its count.
    fn encode(&self, encoder: &mut Encoder) {
        match self {
            Histogram::Exact(samples) => {
                encoder.number(samples.len() as u64);
                for &sample in samples {
                    encoder.number(sample);
                }
            }
            Histogram::Bucketed(Buckets { min, max, counts }) => {
                let used = counts.iter().enumerate().filter(|(_, count)| **count > 0);
                encoder.number(EXACT_SAMPLES + used.clone().count() as u64);
                encoder.number(*min);
                encoder.number(*max);
                let mut previous = 0;
                for (bucket, &count) in used {
                    encoder.number((bucket - previous) as u64);
                    encoder.number(count);
                    previous = bucket;
                }
            }
        }
    }

    fn decode(decoder: &mut Decoder<'_>) -> Option<Histogram> {
        let length = decoder.number()?;
        if length <= EXACT_SAMPLES {
            let mut samples = Vec::with_capacity(length as usize);
            for _ in 0..length {
                samples.push(decoder.number()?);
            }
            return Some(Histogram::Exact(samples));
        }
        let min = decoder.number()?;
        let max = decoder.number().filter(|max| *max >= min)?;
        let mut counts = vec![0; bucket_of(max) + 1];
        let mut bucket = 0;
        for _ in EXACT_SAMPLES..length {
            bucket += decoder.number()?.min(BUCKETS as u64) as usize;
            *counts.get_mut(bucket)? = decoder.number()?;
        }
        Some(Histogram::Bucketed(Buckets { min, max, counts }))
    }
}

impl Buckets {
    fn add(&mut self, sample: u64) {
        self.widen(sample, sample);
        let count = &mut self.counts[bucket_of(sample)];
        *count = count.saturating_add(1);
    }

    fn merge(&mut self, other: &Buckets) {
        self.widen(other.min, other.max);
        for (count, more) in self.counts.iter_mut().zip(&other.counts).skip(bucket_of(other.min)) {
            *count = count.saturating_add(*more);
        }
    }

    fn widen(&mut self, min: u64, max: u64) {
        self.min = self.min.min(min);
        self.max = self.max.max(max);
        self.counts.resize(bucket_of(self.max) + 1, 0);
    }

    /// `rank` is from 1 to `samples`.
    fn at_rank(&self, rank: u64, samples: u64) -> u64 {
        let mut passed = 0_u64;
        let bucket = self.counts.iter().position(|&count| {
            passed = passed.saturating_add(count);
            passed >= rank
        });
        match bucket {
            _ if rank == 1 => self.min,
            Some(bucket) if rank < samples => middle_of(bucket).clamp(self.min, self.max),
            _ => self.max,
        }
    }
}

/// Each sample below 128 has a bucket of its own.
const fn bucket_of(sample: u64) -> usize {
    let shift = (u64::BITS - sample.leading_zeros()).saturating_sub(BUCKET_BITS + 1);
    ((shift as usize) << BUCKET_BITS) + (sample >> shift) as usize
}

fn middle_of(bucket: usize) -> u64 {
    let shift = (bucket >> BUCKET_BITS).saturating_sub(1);
    let least = ((bucket - (shift << BUCKET_BITS)) as u64) << shift;
    least + (1 << shift) / 2
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::meter::spread::Samples;

    #[test]
    fn merged_and_stored_parts_give_the_quantiles_of_all_their_samples() {
        let mut random = Rng::with_seed(1);
        for round in 0..300 {
            let count = [1, 99, 100, 101, 3_000][round % 5];
            let decades = random.f64() * 9.0;
            let samples: Vec<f64> =
                (0..count).map(|_| 10_f64.powf(random.f64() * decades - 3.0) - 0.001).collect();
            let mut whole = Histogram::default();
            for part in samples.chunks(random.usize(1..400)) {
                let mut histogram = Histogram::default();
                for &sample in part {
                    histogram.add(sample);
                }
                whole.merge(&Histogram::from_bytes(&histogram.to_bytes()).unwrap());
            }
            let found = whole.spread().unwrap();
            let exact = samples.into_iter().collect::<Samples>().spread().unwrap();
            assert_eq!((found.samples, found.min, found.max), (count, exact.min, exact.max));
            let error = if count as u64 <= EXACT_SAMPLES { 0.0 } else { 1.0 / 127.99 };
            let quantiles = |spread: Spread| [spread.p5, spread.p50, spread.p95, spread.p99];
            for (found, exact) in quantiles(found).into_iter().zip(quantiles(exact)) {
                assert!((found - exact).abs() <= exact * error, "{found} for {exact}");
            }
        }
    }

    #[test]
    fn no_sample_and_no_stored_bytes_cause_a_panic() {
        let mut extreme = Histogram::default();
        for sample in [f64::MAX, -1.0, f64::NAN, 0.0].repeat(100) {
            extreme.add(sample);
        }
        assert_eq!(extreme.spread().unwrap().samples, 300);
        let mut random = Rng::with_seed(2);
        for _ in 0..2_000 {
            let mut bytes = extreme.to_bytes();
            let position = random.usize(..bytes.len());
            bytes[position] = random.u8(..);
            if let Some(mut damaged) = Histogram::from_bytes(&bytes) {
                damaged.merge(&extreme);
                damaged.spread();
            }
        }
    }
}
