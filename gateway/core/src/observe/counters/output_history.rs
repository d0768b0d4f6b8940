//! How much an engine had generated at past times, to set against the receipts of any period.

use std::ops::Range;

use crate::meter::time::Timestamp;

/// When it is full every second reading is dropped, so the older they are, the further apart they lie.
const MAX_READINGS: usize = 1_024;

/// The ledger may lack so many tokens, or this part of all, as it does after probes and hang-ups.
const TOLERATED_TOKENS: u64 = 256;
const TOLERATED_DIVISOR: u64 = 20;

#[derive(Default)]
pub struct OutputHistory(Vec<(Timestamp, u64)>);

/// The output that an engine counted between two readings, and that of the requests which ran in that time.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputCheck {
    times: Range<Timestamp>,
    engine_tokens: u64,
    ledger_tokens: u64,
}

impl OutputHistory {
    pub fn add(&mut self, at: Timestamp, generated: u64) {
        if self.0.len() == MAX_READINGS {
            self.0 = self.0.iter().copied().step_by(2).collect();
        }
        self.0.push((at, generated));
    }

    /// From the first reading within `period` to the last. `None` if it has none.
    pub fn check(&self, period: &Range<Timestamp>) -> Option<OutputCheck> {
        let mut within = self.0.iter().filter(|(at, _)| period.contains(at));
        let (first, last) = (within.next()?, within.next_back()?);
        Some(OutputCheck {
            times: first.0..last.0,
            engine_tokens: last.1.saturating_sub(first.1),
            ledger_tokens: 0,
        })
    }
}

impl OutputCheck {
    /// A request that ran for only part of the time counts in full, so that what is missing errs low.
    pub fn add_request(&mut self, times: Range<Timestamp>, output_tokens: u64) {
        if times.start < self.times.end && times.end >= self.times.start {
            self.ledger_tokens = self.ledger_tokens.saturating_add(output_tokens);
        }
    }

    /// Says so if much of the engine's work went round the gateway.
    pub fn problem(&self) -> Option<String> {
        let missing = self.engine_tokens.saturating_sub(self.ledger_tokens);
        (missing > TOLERATED_TOKENS.max(self.engine_tokens / TOLERATED_DIVISOR)).then(|| {
            format!(
                "Traffic went round the gateway: at least {missing} of the {} tokens that the engine generated from {} to {} have no receipt.",
                self.engine_tokens, self.times.start, self.times.end
            )
        })
    }
}
