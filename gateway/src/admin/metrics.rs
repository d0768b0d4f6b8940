//! `GET /metrics[/cache]`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use http::HeaderMap;
use http::header::{ACCEPT, CONTENT_TYPE};

use super::openapi::{Describe, Operation};
use crate::app::Gateway;
use crate::telemetry::{ReplicaFigures, Snapshot, classic};

const BUDGETS_AT_ONCE: usize = 32;
const BUDGETS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Exposition {
    media_type: &'static str,
    text: String,
}

pub(super) async fn exposition(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
) -> Exposition {
    let mut budgets = Vec::new();
    let holders = gateway.store.directory.tenants_with_budgets();
    let began = Instant::now();
    // The other metrics matter most when a store fails, so they do not wait for long.
    for some in holders.chunks(BUDGETS_AT_ONCE).take_while(|_| began.elapsed() < BUDGETS_TIMEOUT) {
        let quota_statuses =
            join_all(some.iter().map(|holder| gateway.limiter.quota_status(holder))).await;
        let named = some.iter().map(|holder| holder.tenant.name.clone()).zip(quota_statuses);
        budgets.extend(named.filter_map(|(name, quota_status)| Some((name, quota_status.ok()?))));
    }
    let in_flight = gateway.requests_in_flight();
    let is_available = gateway.store.ledger.is_available();
    let registry = &gateway.setup().registry;
    let upstreams = registry.upstreams.iter().map(|upstream| upstream.view()).collect::<Vec<_>>();
    let builtins = registry.upstreams.iter().filter(|upstream| upstream.is_in_process());
    let loaded = builtins.map(|upstream| (upstream.name().clone(), upstream.has_model_loaded()));
    gateway.telemetry.metrics.set_loaded_models(loaded);
    let own = gateway.telemetry.metrics.render(in_flight, is_available, &budgets, &upstreams);
    let replica =
        replica_figures(&gateway).await.map(|figures| figures.render()).unwrap_or_default();
    let text =
        [own.trim_end_matches("# EOF\n"), &replica, &registry.loader.metrics.render()].concat();
    let mut accepted = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    if accepted.any(|value| value.contains("application/openmetrics-text")) {
        Exposition { media_type: tacho_engine::Metrics::CONTENT_TYPE, text }
    } else {
        Exposition { media_type: "text/plain; version=0.0.4; charset=utf-8", text: classic(&text) }
    }
}

async fn replica_figures(gateway: &Gateway) -> Option<ReplicaFigures> {
    let cluster = gateway.cluster.as_ref()?;
    Some(ReplicaFigures {
        is_postgres_up: gateway.store.is_reachable(),
        is_valkey_up: cluster.outage().is_none(),
        waiting: gateway.store.ledger.waiting().await.ok(),
        local_admissions: gateway.limiter.local_admissions.load(Ordering::Relaxed),
        budget_reloads: cluster.counters.reloads.load(Ordering::Relaxed),
    })
}

pub(super) async fn cache(State(gateway): State<Arc<Gateway>>) -> Json<Snapshot> {
    Json(gateway.telemetry.snapshot())
}

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, self.media_type)], self.text).into_response()
    }
}

impl Describe for Exposition {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<String>(200, "application/openmetrics-text", "Done");
        operation.answers::<String>(200, "text/plain", "Done");
    }
}
