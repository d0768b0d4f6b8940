//! The longest silences of a stream, with their times, which percentiles do not keep.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::receipt::LongGap;
use super::time::milliseconds;

/// A shorter gap is never long, and neither is one of fewer of the stream's usual gaps.
pub const MIN_GAP_US: i64 = 50_000;
pub const MIN_USUAL_GAPS: i64 = 3;

/// Stands in for the usual gap of a stream that has had too few events to tell it.
const ASSUMED_USUAL_GAP_US: u32 = 300_000;

const MAX_KEPT: usize = 16;

#[derive(Default)]
pub(super) struct LongGaps {
    last_output: Option<Instant>,
    longest: Vec<Range<Instant>>,
}

impl LongGaps {
    pub fn note_output(&mut self, at: Instant) {
        let Some(last) = self.last_output.replace(at) else { return };
        if length(&(last..at)) < Duration::from_micros(MIN_GAP_US as u64) {
            return;
        }
        if self.longest.len() < MAX_KEPT {
            self.longest.push(last..at);
        } else if let Some(shortest) = self.longest.iter_mut().min_by_key(|gap| length(gap))
            && length(shortest) < length(&(last..at))
        {
            *shortest = last..at;
        }
    }

    /// In order of time. With `ended`, the silence after the last output is one of them, as after a stream that hung.
    pub fn finish(
        &self,
        usual_us: Option<u32>,
        started: Instant,
        ended: Option<Instant>,
    ) -> Vec<LongGap> {
        let usual_us = i64::from(usual_us.unwrap_or(ASSUMED_USUAL_GAP_US));
        let least = Duration::from_micros(MIN_GAP_US.max(usual_us * MIN_USUAL_GAPS) as u64);
        let at_the_end = self.last_output.zip(ended).map(|(last, ended)| last..ended);
        let gaps = self.longest.iter().chain(&at_the_end).filter(|gap| length(gap) >= least);
        let mut gaps: Vec<_> = gaps
            .map(|gap| LongGap {
                start_ms: milliseconds(gap.start.saturating_duration_since(started)),
                ms: milliseconds(length(gap)),
            })
            .collect();
        gaps.sort_unstable_by(|a, b| a.start_ms.total_cmp(&b.start_ms));
        gaps
    }
}

fn length(gap: &Range<Instant>) -> Duration {
    gap.end.saturating_duration_since(gap.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gaps_of(outputs_ms: &[u64], usual_ms: u32, ended_ms: u64) -> Vec<(f64, f64)> {
        let started = Instant::now();
        let at = |ms| started + Duration::from_millis(ms);
        let mut gaps = LongGaps::default();
        for &ms in outputs_ms {
            gaps.note_output(at(ms));
        }
        let found = gaps.finish(Some(usual_ms * 1000), started, Some(at(ended_ms)));
        found.into_iter().map(|gap| (gap.start_ms, gap.ms)).collect()
    }

    #[test]
    fn a_freeze_keeps_its_place_and_so_does_a_silence_at_the_end() {
        let found = gaps_of(&[500, 510, 520, 8_520, 8_530], 10, 9_530);
        assert_eq!(found, [(520.0, 8_000.0), (8_530.0, 1_000.0)]);
    }

    #[test]
    fn a_late_freeze_displaces_the_ordinary_gaps_of_a_slow_engine() {
        let outputs: Vec<u64> = (0..100).map(|step| step * 200).chain([30_000]).collect();
        assert_eq!(gaps_of(&outputs, 200, 30_000), [(19_800.0, 10_200.0)]);
    }
}
