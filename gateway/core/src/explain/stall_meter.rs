//! One attempt's part in its upstream's timeline: its prefill, its long gaps, and who caused those.

use std::ops::{DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::timeline::{Pace, Prefill, Timeline, stall_in};
use crate::meter::Meter;
use crate::meter::id::RequestId;
use crate::meter::inference::{StalledBy, Stalls};
use crate::meter::long_gaps::MIN_GAP_US;
use crate::meter::time::rounded;

/// Gaps are matched as late as this allows, since some engines tell a prompt's cached tokens only at its reply's end.
const MAX_UNMATCHED_GAPS: usize = 256;

/// How many causes are counted while the stream runs, and how many of those its receipt keeps.
const MAX_COUNTED_CAUSES: usize = 64;
const MAX_KEPT_CAUSES: usize = 5;

/// An event with more tokens than a draft has was held back by a parser, while the engine went on.
const MAX_TOKENS_OF_A_STEP: u64 = 8;

/// The usual gap is worked out again at this interval of events, and more often before that.
const REFRESH_EVENTS: u64 = 256;

pub struct StallMeter {
    prefill: Prefill,
    sent: i64,
    /// Whether the time until its first output, or else until its end, is all prefill and queueing.
    shows_prefill: bool,
    first_output: Option<i64>,
    /// `None` before the first output, and once timing has stopped.
    pace: Option<Arc<Pace>>,
    events: u64,
    tokens: u64,
    /// Each long gap, with the steps of the engine that it stands for.
    unmatched: Vec<(Range<i64>, i64)>,
    stalled_us: f64,
    unexplained_us: f64,
    causes: Vec<(RequestId, f64)>,
}

/// What the engine has said of a prefill.
#[derive(Clone, Copy, Default)]
pub struct PrefillCounts {
    pub computed_tokens: Option<u64>,
    pub ms: Option<f64>,
}

impl StallMeter {
    /// `shows_prefill` is false for a reply that is generated in full before any of it comes.
    pub fn begin(
        timeline: &mut Timeline,
        request: RequestId,
        sent: i64,
        estimated_tokens: u64,
        shows_prefill: bool,
    ) -> StallMeter {
        let prefill = Prefill { request, start: sent, end: sent, tokens: estimated_tokens };
        if shows_prefill {
            timeline.open_prefill(prefill);
        }
        StallMeter {
            prefill,
            sent,
            shows_prefill,
            first_output: None,
            pace: None,
            events: 0,
            tokens: 0,
            unmatched: Vec::new(),
            stalled_us: 0.0,
            unexplained_us: 0.0,
            causes: Vec::new(),
        }
    }

    pub fn request(&self) -> RequestId {
        self.prefill.request
    }

    /// Notes an output event that `meter` has seen. `lock` is called only for the first, and after a long gap.
    pub fn output<T: DerefMut<Target = Timeline>>(
        &mut self,
        at: i64,
        meter: &Meter,
        lock: impl FnOnce() -> T,
    ) {
        let tokens_before = std::mem::replace(&mut self.tokens, meter.min_output_tokens());
        let Some(pace) = &self.pace else {
            if self.first_output.is_none() {
                let computed_tokens =
                    meter.input_so_far().and_then(|tokens| tokens.computed_input());
                let counts = PrefillCounts { computed_tokens, ms: meter.engine_prefill_ms() };
                self.begin_stream(at, counts, &mut lock());
            }
            return;
        };
        let gap = pace.last_output.load(Ordering::Relaxed)..at;
        pace.last_output.store(at, Ordering::Relaxed);
        self.events += 1;
        let seems_long = stall_in(gap.clone(), pace.usual_gap.load(Ordering::Relaxed)).is_some();
        if !seems_long
            && !self.events.is_power_of_two()
            && !self.events.is_multiple_of(REFRESH_EVENTS)
        {
            return;
        }
        let usual_gap = meter.usual_gap_us().map_or(0, i64::from);
        pace.usual_gap.store(usual_gap, Ordering::Relaxed);
        let tokens = self.tokens.saturating_sub(tokens_before);
        let steps = if tokens > MAX_TOKENS_OF_A_STEP { tokens.min(1 << 20) as i64 } else { 1 };
        if let Some(stall) = stall_in(gap.clone(), usual_gap * steps) {
            let mut timeline = lock();
            timeline.record_stall(self.request(), stall);
            self.unmatched.push((gap, steps));
            if self.unmatched.len() == MAX_UNMATCHED_GAPS {
                self.match_gaps(&timeline, meter, at);
            }
        }
    }

    /// From here on events wait for a slow client, so their gaps are not the engine's.
    pub fn stop_timing(&mut self, timeline: &mut Timeline) {
        timeline.leave(self.request());
        self.pace = None;
    }

    pub fn finish(
        &mut self,
        timeline: &mut Timeline,
        meter: &Meter,
        counts: PrefillCounts,
        now: i64,
    ) -> Stalls {
        timeline.leave(self.request());
        let is_prefill_known = self.shows_prefill || counts.ms.is_some();
        if is_prefill_known {
            self.close_prefill(self.first_output.unwrap_or(now), counts, timeline);
            if counts.computed_tokens.is_some() {
                timeline.learn_rate(self.prefill);
            }
        }
        let caused_us = is_prefill_known.then(|| timeline.caused_us(self.prefill, now)).flatten();
        // With only one gap, nothing tells a stall from a slow engine.
        let is_timed =
            self.pace.is_some() && (self.unmatched.is_empty() || meter.usual_gap_us().is_some());
        self.match_gaps(timeline, meter, now);
        self.keep_largest_causes(MAX_KEPT_CAUSES);
        let ms = |us: f64| rounded(us / 1000.0);
        let causes = self.causes.iter().filter(|_| is_timed);
        Stalls {
            ms: is_timed.then(|| ms(self.stalled_us)),
            caused_ms: caused_us.map(ms),
            unexplained_ms: is_timed.then(|| ms(self.unexplained_us)),
            by: causes.map(|&(request, us)| StalledBy { request, ms: ms(us) }).collect(),
        }
    }

    fn begin_stream(&mut self, at: i64, counts: PrefillCounts, timeline: &mut Timeline) {
        self.first_output = Some(at);
        self.shows_prefill = true;
        self.close_prefill(at, counts, timeline);
        let pace = Arc::new(Pace { last_output: at.into(), usual_gap: 0.into() });
        timeline.add_stream(self.request(), pace.clone());
        self.pace = Some(pace);
    }

    /// The engine's own time leaves out the wait in its queue.
    fn close_prefill(&mut self, until: i64, counts: PrefillCounts, timeline: &mut Timeline) {
        let waited = (until - self.sent).max(0);
        let length = counts.ms.map_or(waited, |ms| ((ms * 1000.0) as i64).clamp(0, waited));
        let start = if self.shows_prefill { until - length } else { self.sent };
        let tokens = counts.computed_tokens.unwrap_or(self.prefill.tokens);
        let prefill = Prefill { start, end: start + length, tokens, ..self.prefill };
        if std::mem::replace(&mut self.prefill, prefill) != prefill {
            timeline.close_prefill(prefill, waited);
        }
    }

    /// The gaps are judged again, since the first of them came before the usual gap was known.
    fn match_gaps(&mut self, timeline: &Timeline, meter: &Meter, now: i64) {
        let gaps = std::mem::take(&mut self.unmatched);
        let (Some((first, _)), Some((last, _))) = (gaps.first(), gaps.last()) else { return };
        let Some(usual_gap) = meter.usual_gap_us().map(i64::from) else { return };
        let neighbours = timeline.neighbours(first.start..last.end, Some(self.request()), now);
        for stall in gaps.into_iter().filter_map(|(gap, steps)| stall_in(gap, usual_gap * steps)) {
            let mut left = (stall.end - stall.start) as f64;
            for (request, us) in neighbours.share(stall) {
                left -= us;
                self.stalled_us += us;
                match self.causes.iter_mut().find(|(known, _)| *known == request) {
                    Some((_, total)) => *total += us,
                    None => self.causes.push((request, us)),
                }
            }
            if left >= MIN_GAP_US as f64 {
                self.unexplained_us += left;
            }
            self.keep_largest_causes(MAX_COUNTED_CAUSES);
        }
    }

    fn keep_largest_causes(&mut self, most: usize) {
        self.causes.sort_unstable_by(|(_, first), (_, second)| second.total_cmp(first));
        self.causes.truncate(most);
    }
}
