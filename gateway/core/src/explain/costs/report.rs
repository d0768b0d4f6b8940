//! What the report of costs says of one upstream.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use crate::pricing::{Money, Sum};

/// An inference from the times of one upstream's requests.
#[derive(Debug, Serialize, JsonSchema)]
pub struct UpstreamCost {
    pub upstream: Arc<str>,
    pub hourly_cost: Money,
    /// The bill of the period. The rows add up to it.
    pub cost: Money,
    /// The dearest first, and idle time last.
    pub rows: Vec<CostRow>,
    /// The share of the period in which it had a request.
    pub utilization: Option<f64>,
    /// With idle time spread over the tokens.
    pub per_million: Option<PerMillion>,
    pub at_full_use: Option<FullUse>,
    pub break_even: Option<BreakEven>,
    /// Why each figure that is null is unknown.
    pub unknown: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct CostRow {
    pub kind: RowKind,
    /// The tenant, key or model that the report is grouped by.
    pub name: Option<Arc<str>>,
    /// Requests and tokens are those of the requests that began in the period.
    pub requests: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Its share of the upstream's time.
    pub seconds: f64,
    pub cost: Money,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RowKind {
    #[default]
    Requests,
    Idle,
    Unknown,
}

/// `input` and `output` are null if no request's time could be divided at its first token.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct PerMillion {
    /// For all input tokens, at the share of cached ones that they had.
    pub input: Option<Money>,
    pub output: Option<Money>,
    /// For input and output tokens together.
    pub blended: Money,
}

/// The period's requests, had the upstream always run at the concurrency at which it did the most work.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct FullUse {
    /// Null if no one concurrency has enough samples. The figures are then those of all its busy time.
    pub concurrency: Option<u32>,
    pub cost: Money,
    pub per_million: PerMillion,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct BreakEven {
    pub model: Arc<str>,
    /// What the period's tokens would have cost on that model, with as many of them cached.
    pub hosted_cost: Sum,
    /// From so many times the period's traffic, the upstream is the cheaper.
    pub traffic_multiple: f64,
    pub requests_per_hour: f64,
    /// The share of full use that this takes. Above 1, the upstream is never the cheaper.
    pub share_of_full_use: Option<f64>,
}
