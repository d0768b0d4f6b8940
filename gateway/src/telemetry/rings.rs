//! What `/metrics/cache` shows: totals since start, and the latest latencies.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use tacho_core::meter::receipt::{Receipt, TokenSource, Word};
use tacho_core::meter::time::Timestamp;

const RING_CAPACITY: usize = 256;

#[derive(Default)]
pub(super) struct Rings(Mutex<Snapshot>);

/// A snapshot has no place for a label, so it holds only what engines counted, and no estimates.
#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct Snapshot {
    #[serde(serialize_with = "as_rows")]
    #[schemars(with = "Vec<ModelRow>")]
    models: BTreeMap<Arc<str>, CacheUse>,
    ttft: VecDeque<TtftSample>,
    itl: VecDeque<ItlSample>,
    tokens_in: u64,
    tokens_out: u64,
    error_counts: BTreeMap<Word, u64>,
}

#[derive(Clone, Default)]
struct CacheUse {
    requests: u64,
    input_tokens: u64,
    cached_tokens: Option<u64>,
    /// The input of the requests whose cached count is known, which is what a hit rate is out of.
    input_tokens_with_cached_count: u64,
}

#[derive(Serialize, JsonSchema)]
struct ModelRow<'a> {
    model: &'a str,
    requests: u64,
    input_tokens: u64,
    cached_tokens: Option<u64>,
    hit_rate: Option<f64>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct TtftSample {
    at: Timestamp,
    model: Arc<str>,
    stream: bool,
    ttft_ms: f64,
}

#[derive(Clone, Serialize, JsonSchema)]
struct ItlSample {
    at: Timestamp,
    model: Arc<str>,
    stream: bool,
    mean_ms: Option<f64>,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
    max_ms: Option<f64>,
}

impl Rings {
    pub fn record(&self, receipt: &Receipt) {
        let mut snapshot = self.0.lock();
        if let Some(error) = &receipt.error {
            *snapshot.error_counts.entry(error.code.clone()).or_default() += 1;
        }
        if receipt.tokens.source.is_some_and(|source| source != TokenSource::Estimated) {
            snapshot.count_tokens(receipt);
        }
        if receipt.is_performance_sample() {
            snapshot.sample(receipt);
        }
    }

    pub fn count_error(&self, code: &'static str) {
        *self.0.lock().error_counts.entry(code.into()).or_default() += 1;
    }

    pub fn snapshot(&self) -> Snapshot {
        self.0.lock().clone()
    }
}

impl Snapshot {
    fn count_tokens(&mut self, receipt: &Receipt) {
        let input = receipt.counted_input().unwrap_or(0);
        self.tokens_in = self.tokens_in.saturating_add(input);
        self.tokens_out = self.tokens_out.saturating_add(receipt.tokens.output.unwrap_or(0));
        let model = self.models.entry(receipt.model.clone()).or_default();
        model.requests += 1;
        model.input_tokens = model.input_tokens.saturating_add(input);
        if let Some(cached) = receipt.tokens.cached_input {
            model.cached_tokens = Some(model.cached_tokens.unwrap_or(0).saturating_add(cached));
            model.input_tokens_with_cached_count =
                model.input_tokens_with_cached_count.saturating_add(input);
        }
    }

    fn sample(&mut self, receipt: &Receipt) {
        let at = receipt.started_at;
        let stream = receipt.stream;
        let itl = receipt.latency.itl_ms;
        if let Some(ttft_ms) = receipt.latency.ttft_ms {
            push(&mut self.ttft, TtftSample { at, model: receipt.model.clone(), stream, ttft_ms });
        }
        if itl.max.is_some() {
            let mean_ms = itl.mean;
            let p50_ms = itl.p50;
            let p99_ms = itl.p99;
            let max_ms = itl.max;
            push(
                &mut self.itl,
                ItlSample {
                    at,
                    model: receipt.model.clone(),
                    stream,
                    mean_ms,
                    p50_ms,
                    p99_ms,
                    max_ms,
                },
            );
        }
    }
}

fn push<T>(ring: &mut VecDeque<T>, sample: T) {
    if ring.len() == RING_CAPACITY {
        ring.pop_front();
    }
    ring.push_back(sample);
}

fn as_rows<S: Serializer>(
    models: &BTreeMap<Arc<str>, CacheUse>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(models.iter().map(|(model, used)| {
        let out_of = used.input_tokens_with_cached_count;
        ModelRow {
            model,
            requests: used.requests,
            input_tokens: used.input_tokens,
            cached_tokens: used.cached_tokens,
            hit_rate: used
                .cached_tokens
                .filter(|_| out_of > 0)
                .map(|cached| cached as f64 / out_of as f64),
        }
    }))
}
