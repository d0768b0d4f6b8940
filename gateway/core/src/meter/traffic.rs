//! What became of the requests of some stretch of time, whether they got a receipt or were refused.

use std::collections::BTreeMap;
use std::time::Duration;

use super::histogram::Histogram;
use super::receipt::{Outcome, Receipt, Word};
use super::summary::{Decoder, Encoder, Summary};
use super::time::milliseconds;
use super::totals::{Measure, Totals};
use crate::api::endpoint::Route;
use crate::api::error::Code;
use crate::pricing::Sum;

const TIMEOUTS: [Code; 5] = [
    Code::QueueFull,
    Code::ConnectTimeout,
    Code::FirstTokenTimeout,
    Code::IdleTimeout,
    Code::TotalTimeout,
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrafficSummary {
    /// Those with a receipt.
    pub requests: u64,
    pub errors: u64,
    pub cancelled: u64,
    pub unpriced_requests: u64,
    /// The requests whose receipts say how much of their input was cached.
    cached_known_requests: u64,
    pub input_tokens: u64,
    cached_tokens: u64,
    pub cached_unknown_tokens: u64,
    pub output_tokens: u64,
    pub estimated_tokens: u64,
    cost: Sum,
    pub ttft_ms: Histogram,
    pub itl_ms: Histogram,
    pub waits: Waits,
    /// By code and status.
    pub refusals: BTreeMap<(Word, u16), u64>,
}

/// How long requests waited for a first token, whatever became of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waits {
    /// Those that never got one. Their samples are lower bounds.
    pub unanswered: u64,
    pub ms: Histogram,
}

impl TrafficSummary {
    pub fn of(receipt: &Receipt) -> TrafficSummary {
        // Taken from the totals, so that traffic and usage count alike.
        let totals = Totals::of(receipt);
        let count = |measure| u64::try_from(totals[measure]).unwrap_or(0);
        let mut summary = TrafficSummary {
            requests: 1,
            errors: (!matches!(receipt.outcome, Outcome::Ok | Outcome::Cancelled)).into(),
            cancelled: (receipt.outcome == Outcome::Cancelled).into(),
            unpriced_requests: count(Measure::UnpricedRequests),
            cached_known_requests: receipt.tokens.cached_input.is_some().into(),
            input_tokens: count(Measure::InputTokens),
            cached_tokens: count(Measure::CachedInputTokens),
            cached_unknown_tokens: count(Measure::CachedUnknownTokens),
            output_tokens: count(Measure::OutputTokens),
            estimated_tokens: count(Measure::EstimatedInputTokens)
                .saturating_add(count(Measure::EstimatedOutputTokens)),
            cost: Sum(totals[Measure::Cost]),
            ..TrafficSummary::default()
        };
        summary.waits.add(receipt);
        if receipt.is_performance_sample() {
            summary.ttft_ms.add(receipt.latency.ttft_ms);
            summary.itl_ms.add(receipt.latency.itl_ms.mean);
        }
        summary
    }

    /// `waited` is for a request that timed out in a queue, waiting for its first token.
    pub fn add_refusal(&mut self, code: Code, status: u16, waited: Option<Duration>) {
        *self.refusals.entry((code.as_str().into(), status)).or_default() += 1;
        self.waits.unanswered += u64::from(waited.is_some());
        self.waits.ms.add(waited.map(milliseconds));
    }

    pub fn refused(&self) -> u64 {
        self.refusals.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// `None` if no receipt says.
    pub fn cached_tokens(&self) -> Option<u64> {
        (self.cached_known_requests > 0).then_some(self.cached_tokens)
    }

    /// `None` where there is nothing but requests that had no price.
    pub fn cost(&self) -> Option<Sum> {
        (self.requests == 0 || self.unpriced_requests < self.requests || self.cost.0 != 0)
            .then_some(self.cost)
    }
}

/// The counts of a summary, in their stored order, each after `$borrow`.
macro_rules! counts {
    ($($borrow:tt)+) => {[
        $($borrow)+.requests,
        $($borrow)+.errors,
        $($borrow)+.cancelled,
        $($borrow)+.unpriced_requests,
        $($borrow)+.cached_known_requests,
        $($borrow)+.input_tokens,
        $($borrow)+.cached_tokens,
        $($borrow)+.cached_unknown_tokens,
        $($borrow)+.output_tokens,
        $($borrow)+.estimated_tokens,
    ]};
}

impl Summary for TrafficSummary {
    fn merge(&mut self, other: &TrafficSummary) {
        for (sum, more) in counts!(&mut self).into_iter().zip(counts!(other)) {
            *sum = sum.saturating_add(more);
        }
        self.cost.0 = self.cost.0.saturating_add(other.cost.0);
        self.ttft_ms.merge(&other.ttft_ms);
        self.itl_ms.merge(&other.itl_ms);
        self.waits.merge(&other.waits);
        for (cause, more) in &other.refusals {
            let sum = self.refusals.entry(cause.clone()).or_default();
            *sum = sum.saturating_add(*more);
        }
    }

    fn encode(&self, encoder: &mut Encoder) {
        for count in counts!(self) {
            encoder.number(count);
        }
        encoder.wide(self.cost.0);
        self.ttft_ms.encode(encoder);
        self.itl_ms.encode(encoder);
        self.waits.encode(encoder);
        encoder.number(self.refusals.len() as u64);
        for ((code, status), count) in &self.refusals {
            encoder.text(code);
            encoder.number((*status).into());
            encoder.number(*count);
        }
    }

    fn decode(decoder: &mut Decoder<'_>) -> Option<TrafficSummary> {
        let mut summary = TrafficSummary::default();
        for count in counts!(&mut summary) {
            *count = decoder.number()?;
        }
        summary.cost = Sum(decoder.wide()?);
        summary.ttft_ms = Histogram::decode(decoder)?;
        summary.itl_ms = Histogram::decode(decoder)?;
        summary.waits = Waits::decode(decoder)?;
        for _ in 0..decoder.number()? {
            let cause = (decoder.text()?.to_owned().into(), decoder.number()?.try_into().ok()?);
            summary.refusals.insert(cause, decoder.number()?);
        }
        Some(summary)
    }
}

impl Waits {
    pub fn add(&mut self, receipt: &Receipt) {
        if let Some(ms) = receipt.until_first_output_ms().or(receipt.latency.ttft_ms) {
            self.ms.add(ms);
        } else if is_unanswered(receipt) {
            self.unanswered += 1;
            self.ms.add(receipt.latency.total_ms);
        }
    }
}

impl Summary for Waits {
    fn merge(&mut self, other: &Waits) {
        self.unanswered = self.unanswered.saturating_add(other.unanswered);
        self.ms.merge(&other.ms);
    }

    fn encode(&self, encoder: &mut Encoder) {
        encoder.number(self.unanswered);
        self.ms.encode(encoder);
    }

    fn decode(decoder: &mut Decoder<'_>) -> Option<Waits> {
        Some(Waits { unanswered: decoder.number()?, ms: Histogram::decode(decoder)? })
    }
}

/// Whether a request with no time to first token was still waiting for one when it ended.
fn is_unanswered(receipt: &Receipt) -> bool {
    let code = receipt.error.as_ref().map(|error| &*error.code);
    let was_waiting = match receipt.outcome {
        Outcome::Ok | Outcome::Rejected => false,
        Outcome::Cancelled => true,
        // The receipt of a process that died has no times, but is charged for any output that its client had.
        Outcome::Interrupted => receipt.tokens.output.unwrap_or(0) == 0,
        Outcome::Failed => TIMEOUTS.iter().any(|timeout| Some(timeout.as_str()) == code),
    };
    was_waiting && Route::from_path(&receipt.route).is_some_and(Route::generates)
}
