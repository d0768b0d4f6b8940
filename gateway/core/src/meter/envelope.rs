//! How a model has performed on an upstream, from its receipts.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::histogram::Histogram;
use super::receipt::{Method, Outcome, Receipt};
use super::spread::{LongestPrompts, Prefill, Spread, share};
use super::summary::{Decoder, Encoder, Summary};
use super::traffic::Waits;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Envelope {
    /// The model that served.
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    pub requests: u64,
    pub cancelled: u64,
    /// An entry for each method that has samples. They measure different things, and are never pooled.
    pub decode: Vec<Decode>,
    /// Prefill speed, by the engine's own timings.
    pub prefill: Option<Prefill>,
    /// The cached share of the input, where that is known.
    pub prefix_reuse: Option<f64>,
    pub draft_acceptance: Option<Spread>,
    pub ttft_ms: Option<Spread>,
    pub itl_ms: Option<Spread>,
    /// The requests that were cancelled, were interrupted or timed out before their first token.
    pub unanswered: u64,
    /// Each request's time to first token, whatever its outcome. For the unanswered, how long they had waited.
    pub wait_ms: Option<Spread>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Decode {
    pub method: Method,
    pub tokens_per_second: Spread,
}

#[derive(Clone, Default)]
pub struct EnvelopeSummary {
    requests: u64,
    cancelled: u64,
    speeds: [Histogram; Method::ALL.len()],
    prompts: LongestPrompts,
    /// The input of the samples whose cached part is known, and that part.
    input_tokens: u64,
    cached_tokens: u64,
    acceptance: Histogram,
    ttft: Histogram,
    itl: Histogram,
    waits: Waits,
}

impl EnvelopeSummary {
    pub fn add(&mut self, receipt: &Receipt) {
        self.requests += 1;
        self.cancelled += u64::from(receipt.outcome == Outcome::Cancelled);
        self.waits.add(receipt);
        if !receipt.is_performance_sample() {
            return;
        }
        let Receipt { speed, engine, latency, tokens, .. } = receipt;
        if let Some(place) = Method::ALL.iter().position(|&method| speed.method == Some(method)) {
            self.speeds[place].add(speed.tokens_per_second);
        }
        if let Some((input, cached)) = receipt.counted_input().zip(tokens.cached_input) {
            self.cached_tokens = self.cached_tokens.saturating_add(cached);
            self.input_tokens = self.input_tokens.saturating_add(input);
            if let Some(ms) = engine.prefill_ms {
                self.prompts.add(input.saturating_sub(cached), ms);
            }
        }
        let draft = engine.draft_accepted.zip(engine.draft_tokens);
        self.acceptance.add(draft.and_then(|(part, whole)| share(part as f64, whole as f64)));
        self.ttft.add(latency.ttft_ms);
        self.itl.add(latency.itl_ms.mean);
    }

    pub fn finish(self, model: Arc<str>, upstream: Arc<str>) -> Envelope {
        let decode = |(method, speeds): (Method, Histogram)| {
            Some(Decode { method, tokens_per_second: speeds.spread()? })
        };
        Envelope {
            model,
            upstream,
            requests: self.requests,
            cancelled: self.cancelled,
            decode: Method::ALL.into_iter().zip(self.speeds).filter_map(decode).collect(),
            prefill: self.prompts.prefill(),
            prefix_reuse: share(self.cached_tokens as f64, self.input_tokens as f64),
            draft_acceptance: self.acceptance.spread(),
            ttft_ms: self.ttft.spread(),
            itl_ms: self.itl.spread(),
            unanswered: self.waits.unanswered,
            wait_ms: self.waits.ms.spread(),
        }
    }
}

impl Summary for EnvelopeSummary {
    fn merge(&mut self, other: &EnvelopeSummary) {
        self.requests = self.requests.saturating_add(other.requests);
        self.cancelled = self.cancelled.saturating_add(other.cancelled);
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        for (speeds, more) in self.speeds.iter_mut().zip(&other.speeds) {
            speeds.merge(more);
        }
        self.acceptance.merge(&other.acceptance);
        self.ttft.merge(&other.ttft);
        self.itl.merge(&other.itl);
        self.prompts.merge(&other.prompts);
        self.waits.merge(&other.waits);
    }

    fn encode(&self, encoder: &mut Encoder) {
        for count in [self.requests, self.cancelled, self.input_tokens, self.cached_tokens] {
            encoder.number(count);
        }
        for histogram in self.speeds.iter().chain([&self.acceptance, &self.ttft, &self.itl]) {
            histogram.encode(encoder);
        }
        self.prompts.encode(encoder);
        self.waits.encode(encoder);
    }

    fn decode(decoder: &mut Decoder<'_>) -> Option<EnvelopeSummary> {
        Some(EnvelopeSummary {
            requests: decoder.number()?,
            cancelled: decoder.number()?,
            input_tokens: decoder.number()?,
            cached_tokens: decoder.number()?,
            speeds: [Histogram::decode(decoder)?, Histogram::decode(decoder)?],
            acceptance: Histogram::decode(decoder)?,
            ttft: Histogram::decode(decoder)?,
            itl: Histogram::decode(decoder)?,
            prompts: LongestPrompts::decode(decoder)?,
            waits: Waits::decode(decoder)?,
        })
    }
}
