//! The receipt: everything that is known about one request. Every sink consumes this one value.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::id::RequestId;
use super::time::{Timestamp, rounded};
use crate::api::error::Code;
use crate::pricing::{Billable, Money, Price};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    pub id: RequestId,
    pub started_at: Timestamp,
    pub trace_id: Option<String>,
    pub tenant: Arc<str>,
    pub key_id: Arc<str>,
    pub end_user: Option<String>,
    pub session: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub model: Arc<str>,
    pub served_model: Arc<str>,
    pub upstream: Arc<str>,
    pub route: Word,
    pub stream: bool,
    pub outcome: Outcome,
    /// The status that the client was sent.
    pub status: Option<u16>,
    pub error: Option<Failure>,
    pub attempts: Vec<AttemptRecord>,
    pub tokens: Tokens,
    pub latency: Latency,
    pub speed: Speed,
    pub engine: EngineTimes,
    pub price: Option<Price>,
    pub cost: Option<Money>,
    pub flags: Vec<Word>,
}

/// A string enum value, such as a flag or an error code. Unknown values are accepted, since releases add more.
pub type Word = Cow<'static, str>;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    JsonSchema,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Ok,
    Cancelled,
    Failed,
    Rejected,
    Interrupted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub code: Word,
    pub upstream_status: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Attempt")]
pub struct AttemptRecord {
    pub upstream: Arc<str>,
    pub reason: Word,
    /// How many other requests the upstream had from this gateway when it was chosen.
    pub in_flight: u64,
    pub status: Option<u16>,
    pub ms: f64,
    /// The code of what went wrong, if anything did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Word>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    pub input: Option<u64>,
    pub cached_input: Option<u64>,
    pub cache_write: Option<u64>,
    pub output: Option<u64>,
    pub reasoning: Option<u64>,
    pub source: Option<TokenSource>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TokenSource {
    Usage,
    Timings,
    Estimated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    pub budget_wait_ms: Option<f64>,
    pub queue_ms: Option<f64>,
    pub ttft_ms: Option<f64>,
    pub ttft_source: Option<TtftSource>,
    pub total_ms: Option<f64>,
    pub itl_ms: InterToken,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TtftSource {
    Gateway,
    Engine,
}

/// `mean` is per token. The others are gaps between events, which may hold several tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InterToken {
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub max: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Speed {
    pub method: Option<Method>,
    pub tokens: Option<u64>,
    pub ms: Option<f64>,
    pub tokens_per_second: Option<f64>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Method {
    Timings,
    UsageWall,
}

impl Method {
    pub const ALL: [Method; 2] = [Method::Timings, Method::UsageWall];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EngineTimes {
    pub prefill_ms: Option<f64>,
    pub decode_ms: Option<f64>,
    pub itl_ms: Option<f64>,
    pub draft_tokens: Option<u64>,
    pub draft_accepted: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Flag {
    CountMismatch,
    TimingsIncomplete,
    UsageInvalid,
    TimingsExceedWall,
    CachedUnknown,
    InputEstimated,
    InputCountLow,
    PromptTruncated,
    OutputFromTime,
    UsageMissing,
    SlowClient,
    CapLowered,
    AttributionTruncated,
}

impl Receipt {
    /// Whether its latencies and speed may enter rings and histograms.
    pub fn is_performance_sample(&self) -> bool {
        self.outcome == Outcome::Ok && self.tokens.source != Some(TokenSource::Estimated)
    }

    pub fn raise(&mut self, flag: Flag) {
        self.flags.push(Word::Borrowed(flag.into()));
    }

    pub fn has_flag(&self, flag: Flag) -> bool {
        self.flags.iter().any(|raised| raised == <&str>::from(flag))
    }

    /// The input tokens, if they are the engine's count and not an estimate.
    pub fn counted_input(&self) -> Option<u64> {
        self.tokens.input.filter(|_| !self.has_flag(Flag::InputEstimated))
    }

    /// `None` unless it was charged for something, at a price.
    pub fn charged_cost(&self) -> Option<Money> {
        self.cost.filter(|_| self.tokens.source.is_some())
    }

    /// Each count that is known, with its name as metrics have it and its source.
    pub fn charged_tokens(&self) -> impl Iterator<Item = (&'static str, u64, TokenSource)> {
        let Tokens { input, cached_input, cache_write, output, reasoning, source } = self.tokens;
        let is_counted = self.counted_input().is_some();
        let all = [
            (
                "input",
                input,
                source.map(|known| if is_counted { known } else { TokenSource::Estimated }),
            ),
            ("cached_input", cached_input, source),
            ("cache_write", cache_write, source),
            ("output", output, source),
            ("reasoning", reasoning, source),
        ];
        all.into_iter().filter_map(|(name, count, source)| Some((name, count?, source?)))
    }

    /// Sets the counts, and the cost that follows from them.
    pub fn charge(&mut self, tokens: Tokens) {
        self.tokens = tokens;
        self.cost = self.price.map(|price| {
            price.cost(Billable {
                input: tokens.input.unwrap_or(0),
                cached_input: tokens.cached_input.unwrap_or(0),
                cache_write: tokens.cache_write.unwrap_or(0),
                output: tokens.output.unwrap_or(0),
            })
        });
    }
}

impl Failure {
    pub fn new(code: Code, upstream_status: Option<u16>) -> Failure {
        Failure { code: code.as_str().into(), upstream_status }
    }
}

impl Speed {
    /// `None` where there is nothing to divide, or nothing to divide by.
    pub(super) fn new(method: Method, tokens: u64, ms: f64) -> Option<Speed> {
        let per_second = tokens as f64 * 1000.0 / ms;
        (tokens > 0 && per_second.is_finite()).then(|| Speed {
            method: Some(method),
            tokens: Some(tokens),
            ms: Some(if ms < 0.001 { ms } else { rounded(ms) }),
            tokens_per_second: Some(rounded(per_second)),
        })
    }
}
