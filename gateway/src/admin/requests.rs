//! `GET /admin/v1/requests[/{id}]`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;

use super::extract::{Path, Query};
use super::fields::Time;
use super::reply::{Answer, Limit, List, bad_cursor};
use crate::meter::receipt::{Outcome, Receipt};
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::Gateway;
use crate::store::ledger::Filter;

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
    from: Option<Time>,
    to: Option<Time>,
    #[serde(default)]
    limit: Limit,
    after: Option<String>,
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> Answer<List<Receipt>> {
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
    let (from, to) = (from.map(|time| time.0), to.map(|time| time.0));
    let filter =
        Filter { tenant, key_id, end_user, model, upstream, outcome, min_ttft_ms, from, to };
    let after = after.map(|cursor| cursor.parse()).transpose().map_err(|()| bad_cursor())?;
    let page = gateway.store.ledger.list(filter, after, limit.get()).await?;
    Ok(Json(List { data: page.receipts, next: page.next.map(|cursor| cursor.to_string()) }))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
) -> Answer<Arc<Receipt>> {
    gateway
        .receipt(&id)
        .await?
        .map(Json)
        .ok_or_else(|| ApiError::new(Code::NotFound, "There is no receipt with that id."))
}
