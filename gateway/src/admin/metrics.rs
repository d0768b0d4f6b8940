//! `GET /metrics[/cache]`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;

use super::openapi::{Describe, Operation};
use crate::proxy::Gateway;
use crate::telemetry::{Metrics, Snapshot};

pub(super) struct Exposition(String);

pub(super) async fn exposition(State(gateway): State<Arc<Gateway>>) -> Exposition {
    let mut budgets = Vec::new();
    for holder in gateway.store.directory.tenants_with_budgets() {
        // The other metrics matter most when the store fails.
        let Ok(standing) = gateway.standing(&holder).await else { break };
        budgets.push((holder.tenant.name.clone(), standing));
    }
    let (in_flight, is_available) =
        (gateway.requests_in_flight(), gateway.store.ledger.is_available());
    let catalog = &gateway.setup().catalog;
    let upstreams = Vec::from_iter(catalog.upstreams.iter().map(|it| it.view()));
    let own = gateway.telemetry.metrics.render(in_flight, is_available, &budgets, &upstreams);
    Exposition(own.trim_end_matches("# EOF\n").to_owned() + &catalog.engine_metrics.render())
}

pub(super) async fn cache(State(gateway): State<Arc<Gateway>>) -> Json<Snapshot> {
    Json(gateway.telemetry.snapshot())
}

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, Metrics::CONTENT_TYPE)], self.0).into_response()
    }
}

impl Describe for Exposition {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<String>(200, "application/openmetrics-text", "Done");
    }
}
