//! When output arrived: the first token, and the gaps after it.

use std::time::{Duration, Instant};

use super::gaps::Gaps;
use super::long_gaps::LongGaps;
use super::receipt::{InterToken, LongGap};
use super::time::{milliseconds, rounded};

#[derive(Default)]
pub(super) struct TokenTiming {
    pub first_output: Option<Instant>,
    pub stopped: bool,
    gaps: Option<Gaps>,
    long_gaps: LongGaps,
}

/// One choice's first and last output events.
#[derive(Clone, Copy)]
pub(super) struct Span {
    first: TokenMark,
    last: TokenMark,
}

#[derive(Clone, Copy)]
struct TokenMark {
    at: Instant,
    running_count: Option<u64>,
}

impl TokenTiming {
    pub fn note_output(
        &mut self,
        span: &mut Option<Span>,
        at: Instant,
        running_count: Option<u64>,
    ) {
        self.first_output.get_or_insert(at);
        if self.stopped {
            return;
        }
        self.long_gaps.note_output(at);
        let mark = TokenMark { at, running_count };
        match span {
            None => *span = Some(Span { first: mark, last: mark }),
            Some(span) => {
                self.gaps
                    .get_or_insert_default()
                    .record(at.saturating_duration_since(span.last.at));
                span.last = mark;
            }
        }
    }

    pub fn usual_gap_us(&self) -> Option<u32> {
        self.gaps.as_ref()?.usual_us()
    }

    pub fn long_gaps(&self, started: Instant, ended: Instant) -> Vec<LongGap> {
        self.long_gaps.finish(self.usual_gap_us(), started, (!self.stopped).then_some(ended))
    }

    pub fn stop(&mut self) {
        self.stopped = true;
    }

    /// `streamed_tokens` is the engine's count of what all the spans hold, where that is known.
    pub fn inter_token(
        &self,
        spans: impl Iterator<Item = Span> + Clone,
        streamed_tokens: Option<u64>,
    ) -> InterToken {
        let Some(gaps) = &self.gaps else { return InterToken::default() };
        // Running counts tell exactly what lies between the two ends: not the end-of-text token,
        // nor the extra tokens of a first event that held several.
        let by_running_counts: Option<u64> = spans
            .clone()
            .map(|span| span.last.running_count?.checked_sub(span.first.running_count?))
            .sum();
        let by_total =
            || streamed_tokens.filter(|_| !self.stopped)?.checked_sub(spans.clone().count() as u64);
        let intervals = by_running_counts
            .filter(|&count| count > 0)
            .or_else(by_total)
            .filter(|&count| count > 0);
        let elapsed: Duration =
            spans.map(|span| span.last.at.saturating_duration_since(span.first.at)).sum();
        InterToken {
            mean: intervals.map(|intervals| rounded(milliseconds(elapsed) / intervals as f64)),
            p50: Some(gaps.percentile_ms(50)),
            p99: Some(gaps.percentile_ms(99)),
            max: Some(gaps.percentile_ms(100)),
        }
    }
}
