//! When one upstream was computing prompts, and when its streams stood still.
//!
//! Times are microseconds on one monotonic clock. Replicas tell each other of theirs as ages, so their clocks need not agree.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use serde::{Deserialize, Serialize};

use crate::meter::id::RequestId;
use crate::meter::long_gaps::{MIN_GAP_US, MIN_USUAL_GAPS};

const MAX_PREFILLS: usize = 1_024;
const MAX_OPEN_PREFILLS: usize = 256;
const MAX_GAPS: usize = 32_768;
/// The most of each kind that waits to be sent to other replicas.
const MAX_UNSENT: usize = 2_048;

/// A prefill that is shorter, or has fewer tokens, is no more than a step of decoding.
const MIN_PREFILL_US: i64 = MIN_GAP_US / 2;
const MIN_PREFILL_TOKENS: u64 = 32;

/// The time of a shorter prefill is mostly overhead, and says little of the engine's rate.
const MIN_RATE_TOKENS: u64 = 256;
/// A request that took this many times as long as its tokens usually do was itself held up, and is not the cause.
const MAX_SLOWDOWN: f64 = 20.0;

#[derive(Default)]
pub struct Timeline {
    /// The requests that have been sent and have no output yet. Their `end` is not set.
    open: HashMap<RequestId, Prefill>,
    prefills: VecDeque<Prefill>,
    /// In about the order of their ends.
    gaps: VecDeque<Gap>,
    /// The end of the latest gap that was dropped for lack of room.
    forgotten_until: i64,
    streams: HashMap<RequestId, Stream>,
    us_per_token: Option<f64>,
    /// `None` until an update is first taken, as on a single node.
    unsent: Option<Update>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Prefill {
    pub request: RequestId,
    pub start: i64,
    pub end: i64,
    /// The tokens that it computed or, until the engine tells that, those of the whole prompt.
    pub tokens: u64,
}

/// A time for which one stream stood still, beyond its usual gap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Gap {
    start: i64,
    end: i64,
}

/// What other replicas are told. Releases that differ read it, so it only ever gains fields.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Update {
    prefills: Vec<Prefill>,
    gaps: Vec<Gap>,
}

/// A stream writes this at each event without a lock, so that a gap can be seen before it has ended.
#[derive(Default)]
pub(super) struct Pace {
    pub last_output: AtomicI64,
    pub usual_gap: AtomicI64,
}

struct Stream {
    pace: Arc<Pace>,
    /// Its gaps are in the timeline up to this time.
    recorded_until: i64,
}

/// The prefills around some gaps, to share those among.
pub(super) struct Neighbours {
    prefills: Vec<Prefill>,
    us_per_token: Option<f64>,
}

/// The part of a gap that is a stall. `None` for a gap that is not long.
pub(super) fn stall_in(gap: Range<i64>, usual_gap: i64) -> Option<Range<i64>> {
    (gap.end - gap.start >= MIN_GAP_US.max(usual_gap * MIN_USUAL_GAPS))
        .then(|| gap.start + usual_gap..gap.end)
}

impl Timeline {
    /// What has happened since the last call, with times as they stand to `now`. `None` if nothing has.
    pub fn take_update(&mut self, now: i64) -> Option<Update> {
        self.record_open_gaps(now);
        let mut update = self.unsent.replace(Update::default()).unwrap_or_default();
        update.prefills.extend(self.open_prefills(now));
        update.shift(-now);
        (update != Update::default()).then_some(update)
    }

    /// Adds what another replica has just sent.
    pub fn merge(&mut self, mut update: Update, now: i64) {
        update.shift(now);
        for prefill in update.prefills {
            self.store_prefill(prefill);
        }
        for gap in update.gaps {
            self.store_gap(gap);
        }
    }

    /// Forgets a request that is no longer at the upstream, but for the prefill and gaps that it has recorded.
    pub fn leave(&mut self, request: RequestId) {
        self.open.remove(&request);
        self.streams.remove(&request);
    }

    pub(super) fn open_prefill(&mut self, prefill: Prefill) {
        if self.open.len() < MAX_OPEN_PREFILLS && prefill.tokens >= MIN_PREFILL_TOKENS {
            self.open.insert(prefill.request, prefill);
        }
    }

    /// Records a prefill that has ended, or corrects it. `has_lasted` is how long it may have been seen open.
    pub(super) fn close_prefill(&mut self, prefill: Prefill, has_lasted: i64) {
        self.open.remove(&prefill.request);
        if has_lasted >= MIN_PREFILL_US {
            self.store_prefill(prefill);
            if let Some(unsent) =
                self.unsent.as_mut().filter(|unsent| unsent.prefills.len() < MAX_UNSENT)
            {
                unsent.prefills.push(prefill);
            }
        }
    }

    /// Learns the engine's rate from a prefill whose tokens it has counted.
    pub(super) fn learn_rate(&mut self, prefill: Prefill) {
        if prefill.tokens >= MIN_RATE_TOKENS {
            let seen = (prefill.end - prefill.start) as f64 / prefill.tokens as f64;
            self.us_per_token =
                Some(self.us_per_token.map_or(seen, |known| 0.8 * known + 0.2 * seen));
        }
    }

    pub(super) fn add_stream(&mut self, request: RequestId, pace: Arc<Pace>) {
        self.streams.insert(request, Stream { pace, recorded_until: 0 });
    }

    pub(super) fn record_stall(&mut self, request: RequestId, stall: Range<i64>) {
        let Some(stream) = self.streams.get_mut(&request) else { return };
        let gap = Gap { start: stall.start.max(stream.recorded_until), end: stall.end };
        if gap.start < gap.end {
            stream.recorded_until = gap.end;
            self.store_gap(gap);
            if let Some(unsent) =
                self.unsent.as_mut().filter(|unsent| unsent.gaps.len() < MAX_UNSENT)
            {
                unsent.gaps.push(gap);
            }
        }
    }

    /// How long streams stood still for `prefill`. `None` if some of that has been forgotten.
    pub(super) fn caused_us(&mut self, prefill: Prefill, now: i64) -> Option<f64> {
        if !prefill.can_stall() {
            return Some(0.0);
        }
        // A request with little output ends before the streams that it held up have had their next events.
        if now - prefill.end < 20 * MIN_GAP_US {
            self.record_open_gaps(now);
        }
        let neighbours = self.neighbours(prefill.start..prefill.end, None, now);
        let first = self.gaps.partition_point(|gap| gap.end < prefill.start - MIN_GAP_US);
        let mut caused = 0.0;
        for gap in self.gaps.range(first..) {
            let during = gap.start.max(prefill.start)..gap.end.min(prefill.end);
            let shares =
                neighbours.share(during).filter(|(request, _)| *request == prefill.request);
            caused += shares.map(|(_, us)| us).sum::<f64>();
        }
        (self.forgotten_until <= prefill.start).then_some(caused)
    }

    pub(super) fn neighbours(
        &self,
        times: Range<i64>,
        except: Option<RequestId>,
        now: i64,
    ) -> Neighbours {
        let all = self.prefills.iter().copied().chain(self.open_prefills(now));
        let is_wanted = |prefill: &Prefill| {
            prefill.overlap(&times) > 0 && prefill.can_stall() && Some(prefill.request) != except
        };
        let mut prefills: Vec<Prefill> = all.filter(is_wanted).collect();
        prefills.sort_unstable_by_key(|prefill| prefill.start);
        Neighbours { prefills, us_per_token: self.us_per_token }
    }

    fn open_prefills(&self, now: i64) -> impl Iterator<Item = Prefill> {
        self.open
            .values()
            .map(move |&prefill| Prefill { end: now, ..prefill })
            .filter(Prefill::can_stall)
    }

    fn record_open_gaps(&mut self, now: i64) {
        let stall_of = |(&request, stream): (&RequestId, &Stream)| {
            let last_output = stream.pace.last_output.load(Ordering::Relaxed);
            Some((
                request,
                stall_in(last_output..now, stream.pace.usual_gap.load(Ordering::Relaxed))?,
            ))
        };
        let stalls: Vec<_> = self.streams.iter().filter_map(stall_of).collect();
        for (request, stall) in stalls {
            self.record_stall(request, stall);
        }
    }

    fn store_prefill(&mut self, prefill: Prefill) {
        match self.prefills.iter_mut().rfind(|known| known.request == prefill.request) {
            Some(known) => *known = prefill,
            None => {
                if self.prefills.len() == MAX_PREFILLS {
                    self.prefills.pop_front();
                }
                self.prefills.push_back(prefill);
            }
        }
    }

    fn store_gap(&mut self, gap: Gap) {
        if self.gaps.len() == MAX_GAPS
            && let Some(oldest) = self.gaps.pop_front()
        {
            self.forgotten_until = oldest.end;
        }
        self.gaps.push_back(gap);
    }
}

impl Neighbours {
    /// Each prefill's part in a stall. The time that any of them covers is shared by the tokens that each computed in it.
    pub fn share(&self, stall: Range<i64>) -> impl Iterator<Item = (RequestId, f64)> {
        let candidates = if stall.is_empty() { &[][..] } else { &self.prefills };
        let mut covered = 0;
        let mut covered_until = stall.start;
        let mut tokens = 0.0;
        for prefill in candidates {
            covered += prefill.overlap(&(covered_until..stall.end));
            covered_until = covered_until.max(prefill.end);
            tokens += prefill.tokens_within(&stall);
        }
        let us_per_token = covered as f64 / tokens;
        let is_plausible =
            self.us_per_token.is_none_or(|usual| us_per_token <= usual * MAX_SLOWDOWN);
        let shares = candidates
            .iter()
            .map(move |prefill| (prefill.request, prefill.tokens_within(&stall) * us_per_token));
        shares.filter(move |(_, us)| is_plausible && *us > 0.0)
    }
}

impl Prefill {
    fn can_stall(&self) -> bool {
        self.end - self.start >= MIN_PREFILL_US && self.tokens >= MIN_PREFILL_TOKENS
    }

    fn overlap(&self, times: &Range<i64>) -> i64 {
        (self.end.min(times.end) - self.start.max(times.start)).max(0)
    }

    fn tokens_within(&self, times: &Range<i64>) -> f64 {
        self.tokens as f64 * self.overlap(times) as f64 / (self.end - self.start) as f64
    }
}

impl Update {
    fn shift(&mut self, by: i64) {
        let of_prefills =
            self.prefills.iter_mut().flat_map(|prefill| [&mut prefill.start, &mut prefill.end]);
        for time in
            of_prefills.chain(self.gaps.iter_mut().flat_map(|gap| [&mut gap.start, &mut gap.end]))
        {
            *time = time.saturating_add(by);
        }
    }
}
