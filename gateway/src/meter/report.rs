//! The engine's latest counts for a choice or a request, and whether they can be believed.

use crate::protocol::counts::{PhaseTimes, Timings, Usage};
use crate::protocol::estimate::Weight;
use crate::protocol::reply::Reply;

/// An amount of output as the gateway saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Seen {
    pub events: u64,
    weight: Weight,
}

impl Seen {
    pub fn add(&mut self, weight: Weight) {
        self.events += 1;
        self.weight += weight;
    }

    /// An event holds at least one token, however short its text.
    pub fn estimated_tokens(self) -> u64 {
        self.weight.tokens().max(self.events)
    }

    pub fn since(self, earlier: Seen) -> Seen {
        Seen { events: self.events - earlier.events, weight: self.weight - earlier.weight }
    }
}

#[derive(Default)]
pub(super) struct Report {
    pub usage: Option<Usage>,
    pub timings: Option<Timings>,
    pub times: PhaseTimes,
    /// The output that had been seen when each last gave an output count.
    pub seen_at_usage: Seen,
    pub seen_at_timings: Seen,
}

impl Report {
    pub fn update(&mut self, reply: &Reply<'_>, seen: Seen) {
        self.update_times(reply);
        if let Some(usage) = &reply.usage {
            self.usage.get_or_insert_default().update(usage);
            if usage.completion.valid().is_some() {
                self.seen_at_usage = seen;
            }
        }
        if reply.timings.is_some() {
            self.timings = reply.timings;
            self.seen_at_timings = seen;
        }
    }

    pub fn update_times(&mut self, reply: &Reply<'_>) {
        self.times.update(&reply.times);
    }

    /// Output and reasoning tokens, if `usage` gives a valid count of all that was seen.
    pub fn usage_output(&self, seen: Seen) -> Option<(u64, Option<u64>)> {
        let (output, reasoning) = self.usage?.output_and_reasoning()?;
        accounts_for(output, self.seen_at_usage, seen).then_some((output, reasoning))
    }

    /// `predicted_n` and `predicted_ms`, if they are a complete pair for all that was seen.
    pub fn pair(&self, seen: Seen) -> Option<(u64, f64)> {
        self.timings?.pair().filter(|&(tokens, _)| accounts_for(tokens, self.seen_at_timings, seen))
    }
}

/// A count that output followed is a running total that stopped, unless it is large enough to be
/// a final one that came early. Zero never accounts for output.
fn accounts_for(count: u64, seen_then: Seen, seen_now: Seen) -> bool {
    count >= seen_now.events || (count > 0 && seen_then == seen_now)
}
