//! `GET /admin/v1/envelope` and `GET /admin/v1/traffic`: how requests have fared.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::envelope::Envelope;
use tacho_core::meter::receipt::Word;
use tacho_core::meter::spread::Spread;
use tacho_core::meter::summary::Summary;
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::traffic::TrafficSummary;
use tacho_core::pricing::Sum;
use tacho_core::quota::calendar::Zone;
use tacho_core::wire::strict::Whole;
use tacho_store::ledger::traffic::{EnvelopeQuery, Period, TrafficQuery};
use tacho_store::wall_clock;

use super::explain::period::DAY;
use super::extract::Query;
use super::fields::Time;
use super::reply::JsonResult;
use crate::app::Gateway;

const DEFAULT_MINUTES: i64 = 60;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EnvelopeSearch {
    /// The model that served.
    model: Option<String>,
    upstream: Option<String>,
    /// Inclusive. The default is a day before `to`.
    from: Option<Time>,
    /// Exclusive. The default is now.
    to: Option<Time>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Envelopes {
    /// With `to`, what it covers: the period that was asked for, widened to the resolution that is kept.
    from: Timestamp,
    to: Timestamp,
    /// Whether it begins later than was asked, since receipts from before an upgrade
    /// have not been added up yet, or were deleted before they could be.
    truncated: bool,
    data: Vec<Envelope>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TrafficSearch {
    /// How far back it reaches, in place of `from` and `to`. The default is 60.
    minutes: Option<Whole<1, 10_080>>,
    /// Inclusive. The default is an hour before `to`.
    from: Option<Time>,
    /// Exclusive. The default, and the latest, is now.
    to: Option<Time>,
    /// The zone of `from` and `to` where they are dates, and of the midnight that their steps are counted from.
    #[serde(default)]
    tz: Zone,
    tenant: Option<String>,
    /// The model that was asked for.
    model: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Traffic {
    /// With `to`, what `total` covers: the period that was asked for, widened to the resolution that is kept.
    from: Timestamp,
    to: Timestamp,
    /// The first and the last step may be shorter, and one with a change of clocks differs by that.
    step_seconds: i64,
    /// Whether it begins later than was asked, since receipts from before an upgrade
    /// have not been added up yet, or were deleted before they could be.
    truncated: bool,
    currency: String,
    total: Point,
    /// Why requests were refused, the most frequent cause first.
    refusals: Vec<RefusalCount>,
    /// Oldest first.
    data: Vec<Point>,
}

/// The figures of the requests that began in one step and have ended. Tokens are those that were charged.
#[derive(Serialize, JsonSchema)]
struct Point {
    at: Timestamp,
    /// The requests that have a receipt.
    requests: u64,
    /// The requests that were refused, and have none.
    refused: u64,
    /// The requests that failed, were rejected or were interrupted.
    errors: u64,
    cancelled: u64,
    /// The requests that were cancelled, were interrupted or timed out before their first token, in the queue too.
    unanswered: u64,
    input_tokens: u64,
    /// Null if no receipt says.
    cached_tokens: Option<u64>,
    /// The input whose cached part is not known.
    cached_unknown_tokens: u64,
    output_tokens: u64,
    /// The input and output that are estimates.
    estimated_tokens: u64,
    /// That of the receipts, without adjustments. Null if there are only unpriced requests.
    cost: Option<Sum>,
    unpriced_requests: u64,
    /// Of the requests that finished with the engine's counts, on a model that was loaded.
    ttft_ms: Option<Spread>,
    /// Each request's time to first token, whatever its outcome. For the unanswered, how long they had waited.
    wait_ms: Option<Spread>,
    itl_ms: Option<Spread>,
}

#[derive(Serialize, JsonSchema)]
struct RefusalCount {
    code: Word,
    status: u16,
    requests: u64,
}

pub(super) async fn envelope(
    State(gateway): State<Arc<Gateway>>,
    Query(EnvelopeSearch { model, upstream, from, to }): Query<EnvelopeSearch>,
) -> JsonResult<Envelopes> {
    let times = between(from, to, &Zone::default(), DAY);
    gateway.gather_receipts().await;
    let query = EnvelopeQuery { served_model: model, upstream, times };
    let report = gateway.store.ledger.envelopes(query).await?;
    Ok(Json(Envelopes {
        from: report.times.start,
        to: report.times.end,
        truncated: report.is_truncated,
        data: report.envelopes,
    }))
}

pub(super) async fn traffic(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<TrafficSearch>,
) -> JsonResult<Traffic> {
    let query = search.into_query()?;
    tokio::join!(gateway.gather_receipts(), gateway.store_refusals());
    let report = gateway.store.ledger.traffic(query).await?;
    let mut total = TrafficSummary::default();
    for (_, step) in &report.steps {
        total.merge(step);
    }
    Ok(Json(Traffic {
        from: report.times.start,
        to: report.times.end,
        step_seconds: report.step_seconds,
        truncated: report.is_truncated,
        currency: gateway.currency.clone(),
        total: Point::new(report.times.start, &total),
        refusals: most_frequent_first(total),
        data: report.steps.iter().map(|(at, step)| Point::new(*at, step)).collect(),
    }))
}

impl TrafficSearch {
    fn into_query(self) -> Result<TrafficQuery, ApiError> {
        let TrafficSearch { minutes, from, to, tz: zone, tenant, model } = self;
        let period = if from.is_none() && to.is_none() {
            Period::LastMinutes(minutes.map_or(DEFAULT_MINUTES, |count| count.0))
        } else if minutes.is_none() {
            let length = Duration::from_mins(DEFAULT_MINUTES.cast_unsigned());
            Period::Between { times: between(from, to, &zone, length), zone }
        } else {
            let problem = "cannot be given together with 'from' or 'to'";
            return Err(ApiError::in_field(Code::InvalidValue, "minutes", problem));
        };
        Ok(TrafficQuery { tenant, model, period })
    }
}

impl Point {
    fn new(at: Timestamp, summary: &TrafficSummary) -> Point {
        Point {
            at,
            requests: summary.requests,
            refused: summary.refused(),
            errors: summary.errors,
            cancelled: summary.cancelled,
            unanswered: summary.waits.unanswered,
            input_tokens: summary.input_tokens,
            cached_tokens: summary.cached_tokens(),
            cached_unknown_tokens: summary.cached_unknown_tokens,
            output_tokens: summary.output_tokens,
            estimated_tokens: summary.estimated_tokens,
            cost: summary.cost(),
            unpriced_requests: summary.unpriced_requests,
            ttft_ms: summary.ttft_ms.spread(),
            wait_ms: summary.waits.ms.spread(),
            itl_ms: summary.itl_ms.spread(),
        }
    }
}

/// Without `to` it ends now, and without `from` it has the `default_length`.
fn between(
    from: Option<Time>,
    to: Option<Time>,
    zone: &Zone,
    default_length: Duration,
) -> Range<Timestamp> {
    let end = to.map_or_else(wall_clock::now, |to| to.in_zone(zone));
    from.map_or(end.before(default_length), |from| from.in_zone(zone))..end
}

fn most_frequent_first(total: TrafficSummary) -> Vec<RefusalCount> {
    let counts = total.refusals.into_iter();
    let mut counts: Vec<_> =
        counts.map(|((code, status), requests)| RefusalCount { code, status, requests }).collect();
    counts.sort_by_key(|count| Reverse(count.requests));
    counts
}
