//! The receipt: everything that is known about one request. Every sink consumes this one value.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::bill::Bill;
use super::id::RequestId;
use super::inference::{Cache, Stalls};
use super::time::{Timestamp, rounded};
use crate::api::endpoint::Route;
use crate::api::error::Code;
use crate::pricing::{Line, Money, Price, PriceSource, RateCard};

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
    /// The tier that the reply named.
    #[serde(default)]
    pub service_tier: Option<String>,
    pub price: Option<Price>,
    #[serde(default)]
    pub price_source: Option<PriceSource>,
    /// They add up to `cost`. A model with no price has only its seconds, characters or images.
    #[serde(default)]
    pub lines: Vec<Line>,
    pub cost: Option<Money>,
    /// What the provider said that it charged, in US dollars.
    #[serde(default)]
    pub provider_cost: Option<Money>,
    pub flags: Vec<Word>,
    /// Null if the upstream gave no count of cached tokens.
    #[serde(default)]
    pub cache: Option<Cache>,
    /// Null for a hosted upstream, whose other traffic Tacho does not see.
    #[serde(default)]
    pub stalls: Option<Stalls>,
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
    /// When it began, from the request's start. Null in a receipt of release 0.1.
    #[serde(default)]
    pub start_ms: Option<f64>,
    /// How long the request waited for a slot just before it.
    #[serde(default)]
    pub queue_ms: Option<f64>,
    /// How long it then waited for the built-in engine to load the model. That is no part of `ms`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_ms: Option<f64>,
    pub ms: f64,
    /// The code of what went wrong, if anything did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Word>,
    /// The longest times in which its output stood still, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub long_gaps: Vec<LongGap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LongGap {
    /// When it began, from the request's start.
    pub start_ms: f64,
    pub ms: f64,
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
    UnpricedUsage,
    CostMismatch,
    UsageMeasured,
    ColdLoad,
}

impl Receipt {
    /// Whether its latencies and speed may enter rings and histograms.
    pub fn is_performance_sample(&self) -> bool {
        self.outcome == Outcome::Ok
            && self.tokens.source != Some(TokenSource::Estimated)
            && self.route != Route::Tokenize.path()
            && !self.has_flag(Flag::ColdLoad)
    }

    pub fn ended_at(&self) -> Timestamp {
        let total = Duration::try_from_secs_f64(self.latency.total_ms.unwrap_or(0.0) / 1000.0);
        self.started_at.after(total.unwrap_or_default())
    }

    /// How long it waited for the built-in engine to load models. `None` if it did not.
    pub fn load_ms(&self) -> Option<f64> {
        self.attempts.iter().filter_map(|attempt| attempt.load_ms).reduce(|sum, ms| sum + ms)
    }

    /// From sending the request to its first output.
    pub fn first_output_ms(&self) -> Option<f64> {
        let Latency { ttft_ms, ttft_source, total_ms, .. } = self.latency;
        let attempt_ms = self.attempts.last()?.ms;
        match ttft_source? {
            TtftSource::Gateway => Some((ttft_ms? - (total_ms? - attempt_ms)).max(0.0)),
            TtftSource::Engine => ttft_ms,
        }
    }

    /// From the request's start to its first output, with all its waits and attempts.
    pub fn until_first_output_ms(&self) -> Option<f64> {
        let Latency { ttft_ms, ttft_source, total_ms, .. } = self.latency;
        match ttft_source? {
            TtftSource::Gateway => ttft_ms,
            TtftSource::Engine => Some(total_ms? - self.attempts.last()?.ms + ttft_ms?),
        }
    }

    /// The engine's figure, or else the wait for the first output, unless that was partly for the model to load.
    pub fn prefill_ms(&self) -> Option<f64> {
        let waited = self.first_output_ms().filter(|_| !self.has_flag(Flag::ColdLoad));
        self.engine.prefill_ms.or(waited)
    }

    /// The engine's figure, or else the time after the first output, or else that of the whole call.
    pub fn decode_ms(&self) -> Option<f64> {
        let measured =
            || Some((self.attempts.last()?.ms - self.first_output_ms().unwrap_or(0.0)).max(0.001));
        self.engine.decode_ms.or_else(measured)
    }

    /// The receipt as the API shows it, which names no request of another tenant.
    pub fn published(mut self) -> Receipt {
        if let Some(stalls) = &mut self.stalls {
            stalls.by.clear();
        }
        self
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
        self.cost.filter(|_| self.tokens.source.is_some() || !self.lines.is_empty())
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

    /// Sets the counts and the cost, in place of any before.
    pub fn charge(&mut self, bill: Bill) {
        self.tokens = bill.tokens;
        self.service_tier = bill.service_tier;
        self.provider_cost = bill.provider_cost;
        if let Some(model) = bill.served_model {
            self.served_model = model;
        }
        self.price = bill.charge.as_ref().map(|charge| charge.price);
        self.price_source = bill.charge.as_ref().map(|charge| charge.source);
        self.cost = bill.charge.as_ref().map(|charge| charge.cost);
        self.lines = bill.charge.map_or(bill.unrated, |charge| charge.lines);
        self.set_flag(Flag::UnpricedUsage, self.lines.iter().any(|line| line.unpriced));
        self.set_flag(Flag::CostMismatch, bill.has_cost_mismatch);
    }

    /// Takes back its counts and its cost. The price stays.
    pub fn waive(&mut self) {
        self.tokens = Tokens::default();
        self.lines.clear();
        self.cost = self.price.map(|_| Money::default());
        self.provider_cost = None;
        self.set_flag(Flag::UnpricedUsage, false);
        self.set_flag(Flag::CostMismatch, false);
    }

    /// Gives a stored receipt that has a price but no lines those that follow from its price and its tokens.
    pub fn with_lines(mut self) -> Receipt {
        let Some(price) = self.price.filter(|_| self.price_source.is_none()) else { return self };
        let Some(charge) =
            Bill::of_tokens(self.tokens, Some(&RateCard::from(price)), self.started_at).charge
        else {
            return self;
        };
        self.price_source = Some(charge.source);
        self.lines = charge.lines;
        // The stored cost is what was billed, so the lines are made to add up to it.
        if let (Some(last), Some(cost)) = (self.lines.last_mut(), self.cost) {
            let difference = cost.billionths().saturating_sub(charge.cost.billionths());
            last.cost = Money::from_billionths(last.cost.billionths().saturating_add(difference));
        }
        self
    }

    fn set_flag(&mut self, flag: Flag, is_raised: bool) {
        self.flags.retain(|raised| raised != <&str>::from(flag));
        if is_raised {
            self.raise(flag);
        }
    }
}

impl Tokens {
    /// The input tokens that were not cached, if both are known.
    pub fn computed_input(&self) -> Option<u64> {
        Some(self.input?.saturating_sub(self.cached_input?))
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
