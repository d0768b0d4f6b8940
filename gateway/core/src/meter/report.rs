//! The engine's latest counts for a choice or a request, and whether they can be believed.

use crate::api::counts::{PhaseTimes, Timings, Usage};
use crate::api::estimate::TokenEstimate;
use crate::api::reply::Reply;

/// An amount of output as the gateway saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct OutputSeen {
    pub events: u64,
    weight: TokenEstimate,
}

impl OutputSeen {
    pub fn add(&mut self, weight: TokenEstimate) {
        self.events += 1;
        self.weight += weight;
    }

    /// An event holds at least one token, however short its text.
    pub fn estimated_tokens(self) -> u64 {
        self.weight.tokens().max(self.events)
    }

    pub fn since(self, earlier: OutputSeen) -> OutputSeen {
        OutputSeen { events: self.events - earlier.events, weight: self.weight - earlier.weight }
    }
}

#[derive(Default)]
pub(super) struct ReportedCounts {
    pub usage: Option<Usage>,
    pub timings: Option<Timings>,
    pub times: PhaseTimes,
    pub by_usage: Counted,
    pub by_timings: Counted,
}

/// How often output has been counted, and how much had been seen the last time.
#[derive(Clone, Copy, Default)]
pub(super) struct Counted {
    pub seen: OutputSeen,
    times: u32,
}

impl ReportedCounts {
    pub fn update(&mut self, reply: &Reply<'_>, seen: OutputSeen) {
        self.update_times(reply);
        if let Some(usage) = &reply.usage {
            self.usage.get_or_insert_default().update(usage);
            if usage.completion.valid().is_some() {
                self.by_usage = self.by_usage.again(seen);
            }
        }
        if reply.timings.is_some() {
            self.timings = reply.timings;
            self.by_timings = self.by_timings.again(seen);
        }
    }

    pub fn update_times(&mut self, reply: &Reply<'_>) {
        self.times.update(&reply.times);
    }

    /// Output and reasoning tokens, if `usage` gives a valid count of all that was seen.
    pub fn usage_output(&self, seen: OutputSeen) -> Option<(u64, Option<u64>)> {
        let (output, reasoning) = self.usage?.output_and_reasoning()?;
        self.by_usage.accounts_for(output, seen).then_some((output, reasoning))
    }

    /// `predicted_n` and `predicted_ms`, if they are a complete pair for all that was seen.
    pub fn predicted_tokens_and_ms(&self, seen: OutputSeen) -> Option<(u64, f64)> {
        self.timings?
            .predicted_tokens_and_ms()
            .filter(|&(tokens, _)| self.by_timings.accounts_for(tokens, seen))
    }
}

impl Counted {
    fn again(self, seen: OutputSeen) -> Counted {
        Counted { seen, times: self.times.saturating_add(1) }
    }

    /// A count with more output after it is a stale running total, unless it was the only count and
    /// is large enough to be a final count that came early. Zero never accounts for output.
    fn accounts_for(self, count: u64, seen_now: OutputSeen) -> bool {
        if self.seen == seen_now {
            count > 0 || seen_now.events == 0
        } else {
            self.times == 1 && count >= seen_now.events
        }
    }
}
