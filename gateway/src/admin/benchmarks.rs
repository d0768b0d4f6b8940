//! `/admin/v1/benchmarks`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::receipt::{Speed, Word};
use tacho_core::routing::State as Health;
use tacho_core::wire::strict::Whole;
use tacho_store::Benchmark;
use tacho_store::wall_clock;

use super::error::AdminError;
use super::extract::{Input, Operator, Query};
use super::fields::Name;
use super::openapi::{Describe, Operation};
use super::paging::{Limit, List, Number};
use super::reply::{Created, JsonResult};
use crate::app::Gateway;
use crate::upstream::{Measured, Model, Workload};

const WORKLOAD: Workload = Workload { prompt_words: 32, max_tokens: Workload::USUAL_TOKENS };

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Order")]
pub(super) struct BenchmarkRequest {
    model: Name,
    /// One of the model's upstreams. The default is the least busy that allows it.
    upstream: Option<Name>,
    /// The default is 128.
    max_tokens: Option<Whole<1, { Workload::MOST_TOKENS as _ }>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Page {
    #[serde(default)]
    limit: Limit,
    after: Option<Number>,
}

pub(super) struct Run(Benchmark);

pub(super) async fn run(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Input(order): Input<BenchmarkRequest>,
) -> Result<Run, AdminError> {
    let model = gateway.setup().registry.find(&order.model.0, |_| true).await?;
    let target = choose(&model, order.upstream.map(|name| name.0).as_deref())?;
    let _turn = gateway.benchmarking.try_lock().map_err(|_| ApiError {
        retry_after: Some(Duration::from_secs(1)),
        ..ApiError::new(
            Code::Overloaded,
            "Another benchmark is running, and each would slow the other.",
        )
    })?;
    let upstream = &model.upstreams[target];
    let name = &model.config.targets[target].upstream_model;
    gateway
        .store
        .directory
        .record_action(actor, "benchmark.run", upstream.name().to_string())
        .await?;

    let at = wall_clock::now();
    let in_flight = upstream.view().in_flight;
    let max_tokens = order.max_tokens.map_or(WORKLOAD.max_tokens, |tokens| tokens.0 as u32);
    let Measured { reading, .. } =
        upstream.measure(name, Workload { max_tokens, ..WORKLOAD }).await?;
    let Speed {
        method: Some(method),
        tokens: Some(tokens),
        ms: Some(ms),
        tokens_per_second: Some(tokens_per_second),
    } = reading.speed
    else {
        return Err(upstream.error(Code::InvalidTokenCount, "generated nothing to measure").into());
    };
    let benchmark = Benchmark {
        id: Benchmark::new_id(),
        at,
        model: model.config.name.clone(),
        upstream: upstream.name().clone(),
        in_flight,
        method,
        tokens,
        ms,
        tokens_per_second,
        input_tokens: reading.counted_input(),
        ttft_ms: reading.ttft.map(|(ms, _)| ms),
        itl_ms: reading.itl_ms.mean,
        engine: reading.engine,
        flags: reading.flags.into_iter().map(|flag| Word::Borrowed(flag.into())).collect(),
    };
    gateway.store.benchmarks.keep(benchmark.clone()).await?;
    Ok(Run(benchmark))
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(page): Query<Page>,
) -> JsonResult<List<Benchmark>> {
    let found =
        gateway.store.benchmarks.list(Number::or_last(page.after), page.limit.with_lookahead_row());
    let List { data, next } = page.limit.page(found.await?, |(_, seq)| seq.to_string());
    Ok(Json(List { data: data.into_iter().map(|(benchmark, _)| benchmark).collect(), next }))
}

/// A position in the model's targets.
fn choose(model: &Model, named: Option<&str>) -> Result<usize, ApiError> {
    let all = model.upstreams.iter().enumerate();
    let best = all
        .filter(|(_, upstream)| named.is_none_or(|name| **upstream.name() == *name))
        .min_by_key(|(_, upstream)| {
            let view = upstream.view();
            (!upstream.config.allow_benchmark, view.state != Health::Up, view.in_flight)
        });
    match best {
        None => Err(ApiError::in_field(Code::NotFound, "upstream", "is not one of that model's")),
        Some((target, upstream)) if upstream.config.allow_benchmark => Ok(target),
        Some((_, upstream)) => Err(upstream.error(
            Code::BenchmarkNotAllowed,
            "has allow_benchmark = false. How it performs under real traffic is in `tacho envelope`, or GET /admin/v1/envelope",
        )),
    }
}

impl IntoResponse for Run {
    fn into_response(self) -> Response {
        Created(self.0).into_response()
    }
}

impl Describe for Run {
    fn describe(operation: &mut Operation<'_>) {
        Created::<Benchmark>::describe(operation);
        operation.fails(502, "The upstream failed, or gave no valid count");
        operation.fails(504, "The upstream took too long");
    }
}
