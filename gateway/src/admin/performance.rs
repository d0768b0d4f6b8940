//! `GET /admin/v1/envelope` and `GET /admin/v1/traffic`: what the latest receipts show.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::envelope::{Envelope, EnvelopeBuilder};
use tacho_core::meter::receipt::{Outcome, Receipt};
use tacho_core::meter::spread::{MAX_SAMPLES, Samples, Spread};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_core::wire::strict::Whole;
use tacho_store::ledger::Filter;
use tacho_store::wall_clock;

use super::extract::Query;
use super::fields::Time;
use super::reply::JsonResult;
use crate::app::Gateway;

const DAY: Duration = Duration::from_secs(24 * 3600);
const STEPS: i64 = 60;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Period {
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
    /// Whether the period has more receipts than the latest 100,000, which were read.
    truncated: bool,
    data: Vec<Envelope>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    /// How far back it reaches. The default is 60.
    minutes: Option<Whole<1, 10_080>>,
    tenant: Option<String>,
    model: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Traffic {
    from: Timestamp,
    to: Timestamp,
    step_seconds: i64,
    /// Whether it begins later than was asked, at the oldest of the latest 100,000 receipts.
    truncated: bool,
    total: Point,
    /// Oldest first.
    data: Vec<Point>,
}

/// The figures of the requests that began in one step and have ended. Tokens are those that were charged.
#[derive(Clone, Default, Serialize, JsonSchema)]
struct Point {
    at: Timestamp,
    requests: u64,
    /// The requests that failed, were rejected or were interrupted.
    errors: u64,
    cancelled: u64,
    input_tokens: u64,
    /// Null if no receipt says.
    cached_tokens: Option<u64>,
    output_tokens: u64,
    ttft_ms: Option<Spread>,
    itl_ms: Option<Spread>,
    #[serde(skip)]
    ttft_samples: Samples,
    #[serde(skip)]
    itl_samples: Samples,
}

pub(super) async fn envelope(
    State(gateway): State<Arc<Gateway>>,
    Query(period): Query<Period>,
) -> JsonResult<Envelopes> {
    let [from, to] = [period.from, period.to].map(|time| Some(time?.in_zone(&Zone::default())));
    let end = to.unwrap_or(wall_clock::now());
    let from = from.unwrap_or(Timestamp::from_unix_us(end.unix_us() - DAY.as_micros() as i64));
    let filter = Filter {
        served_model: period.model,
        upstream: period.upstream,
        from: Some(from),
        to,
        ..Filter::default()
    };
    let gather = move |all: &mut BTreeMap<_, EnvelopeBuilder>, receipt: &Receipt| {
        all.entry((receipt.served_model.clone(), receipt.upstream.clone()))
            .or_default()
            .add(receipt);
    };
    gateway.gather_receipts().await;
    let (all, cut_at) =
        gateway.store.ledger.fold(filter, MAX_SAMPLES, BTreeMap::new(), gather).await?;
    let data = all
        .into_iter()
        .map(|((model, upstream), gathered)| gathered.finish(model, upstream))
        .collect();
    Ok(Json(Envelopes { truncated: cut_at.is_some(), data }))
}

pub(super) async fn traffic(
    State(gateway): State<Arc<Gateway>>,
    Query(Window { minutes, tenant, model }): Query<Window>,
) -> JsonResult<Traffic> {
    let step_seconds = minutes.map_or(60, |count| count.0) * 60 / STEPS;
    let step = step_seconds * 1_000_000;
    let now = wall_clock::now();
    // Steps lie on a fixed grid, so that a past one reads the same from one call to the next.
    let start = (now.unix_us() / step + 1 - STEPS) * step;
    let at = |index| Timestamp::from_unix_us(start + index * step);
    let points =
        (0..STEPS).map(|index| Point { at: at(index), ..Point::default() }).collect::<Vec<_>>();
    let filter =
        Filter { tenant, model, from: Some(at(0)), to: Some(at(STEPS)), ..Filter::default() };
    let gather = move |(total, points): &mut (Point, Vec<Point>), receipt: &Receipt| {
        let point = points.get_mut(((receipt.started_at.unix_us() - start) / step) as usize);
        for point in point.into_iter().chain([total]) {
            point.add(receipt);
        }
    };
    gateway.gather_receipts().await;
    let ((total, mut points), cut_at) =
        gateway.store.ledger.fold(filter, MAX_SAMPLES, (Point::default(), points), gather).await?;
    let from = cut_at.unwrap_or(at(0));
    // A step that was read in part would look like a lull.
    points.retain(|point| point.at >= from);
    let total = Point { at: from, ..total }.finish();
    let data = points.into_iter().map(Point::finish).collect();
    Ok(Json(Traffic { from, to: now, step_seconds, truncated: cut_at.is_some(), total, data }))
}

impl Point {
    fn add(&mut self, receipt: &Receipt) {
        self.requests += 1;
        match receipt.outcome {
            Outcome::Ok => {}
            Outcome::Cancelled => self.cancelled += 1,
            Outcome::Failed | Outcome::Rejected | Outcome::Interrupted => self.errors += 1,
        }
        self.input_tokens += receipt.tokens.input.unwrap_or(0);
        if let Some(cached) = receipt.tokens.cached_input {
            *self.cached_tokens.get_or_insert(0) += cached;
        }
        self.output_tokens += receipt.tokens.output.unwrap_or(0);
        if receipt.is_performance_sample() {
            self.ttft_samples.add(receipt.latency.ttft_ms);
            self.itl_samples.add(receipt.latency.itl_ms.mean);
        }
    }

    fn finish(self) -> Point {
        Point { ttft_ms: self.ttft_samples.spread(), itl_ms: self.itl_samples.spread(), ..self }
    }
}
