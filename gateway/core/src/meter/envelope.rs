//! How a model has performed on an upstream, from its receipts.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::receipt::{Method, Outcome, Receipt};
use super::spread::{LongestPrompts, Prefill, Samples, Spread, share};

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
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Decode {
    pub method: Method,
    pub tokens_per_second: Spread,
}

#[derive(Default)]
pub struct EnvelopeBuilder {
    requests: u64,
    cancelled: u64,
    speeds: [Samples; Method::ALL.len()],
    prompts: LongestPrompts,
    cached_and_input: (f64, f64),
    acceptance: Samples,
    ttft: Samples,
    itl: Samples,
}

impl EnvelopeBuilder {
    pub fn add(&mut self, receipt: &Receipt) {
        self.requests += 1;
        self.cancelled += u64::from(receipt.outcome == Outcome::Cancelled);
        if !receipt.is_performance_sample() {
            return;
        }
        let Receipt { speed, engine, latency, tokens, .. } = receipt;
        if let Some(place) = Method::ALL.iter().position(|&method| speed.method == Some(method)) {
            self.speeds[place].add(speed.tokens_per_second);
        }
        if let Some((input, cached)) = receipt.counted_input().zip(tokens.cached_input) {
            self.cached_and_input.0 += cached as f64;
            self.cached_and_input.1 += input as f64;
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
        let decode = |(method, speeds): (Method, Samples)| {
            Some(Decode { method, tokens_per_second: speeds.spread()? })
        };
        Envelope {
            model,
            upstream,
            requests: self.requests,
            cancelled: self.cancelled,
            decode: Method::ALL.into_iter().zip(self.speeds).filter_map(decode).collect(),
            prefill: self.prompts.prefill(),
            prefix_reuse: share(self.cached_and_input.0, self.cached_and_input.1),
            draft_acceptance: self.acceptance.spread(),
            ttft_ms: self.ttft.spread(),
            itl_ms: self.itl.spread(),
        }
    }
}
