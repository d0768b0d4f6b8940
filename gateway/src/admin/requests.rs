//! `GET /admin/v1/requests[/{id}]`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;

use super::extract::{Path, Query};
use super::reply::List;
use crate::meter::receipt::{Outcome, Receipt};
use crate::meter::time::Timestamp;
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::Gateway;
use crate::store::ledger::Filter;

const DEFAULT_LIMIT: u32 = 100;
const MAX_LIMIT: u32 = 1_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    tenant: Option<String>,
    key_id: Option<String>,
    end_user: Option<String>,
    model: Option<String>,
    upstream: Option<String>,
    outcome: Option<Outcome>,
    min_ttft_ms: Option<f64>,
    from: Option<String>,
    to: Option<String>,
    limit: Option<std::num::NonZeroU32>,
    after: Option<String>,
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> Result<Json<List<Receipt>>, ApiError> {
    let Search {
        tenant,
        key_id,
        end_user,
        model,
        upstream,
        outcome,
        min_ttft_ms,
        from,
        to,
        limit,
        after,
    } = search;
    let (from, to) = (time("from", from)?, time("to", to)?);
    let filter =
        Filter { tenant, key_id, end_user, model, upstream, outcome, min_ttft_ms, from, to };
    let after = after.map(|cursor| cursor.parse()).transpose();
    let after = after.map_err(|()| {
        ApiError::in_field(Code::InvalidValue, "after", "must be the 'next' of an earlier page")
    })?;
    let limit = limit.map_or(DEFAULT_LIMIT, u32::from).min(MAX_LIMIT);
    let page = gateway.store.ledger.list(filter, after, limit).await?;
    Ok(Json(List { data: page.receipts, next: page.next.map(|cursor| cursor.to_string()) }))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
) -> Result<Json<Arc<Receipt>>, ApiError> {
    gateway
        .receipt(&id)
        .await?
        .map(Json)
        .ok_or_else(|| ApiError::new(Code::NotFound, "There is no receipt with that id."))
}

/// An RFC 3339 time, or a date, which stands for its midnight in UTC.
fn time(name: &'static str, text: Option<String>) -> Result<Option<Timestamp>, ApiError> {
    let Some(text) = text else { return Ok(None) };
    let full = if text.len() == "2026-01-01".len() { format!("{text}T00:00:00Z") } else { text };
    let problem =
        "must be a date or an RFC 3339 time, such as 2026-01-31T09:00:00Z (write + as %2B)";
    let time: jiff::Timestamp =
        full.parse().map_err(|_| ApiError::in_field(Code::InvalidValue, name, problem))?;
    Ok(Some(Timestamp::from_unix_us(time.as_microsecond())))
}
