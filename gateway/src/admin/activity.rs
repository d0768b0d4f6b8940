//! What is running, what was lately refused, and who changed what.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;

use super::extract::{Path, Query};
use super::reply::{Answer, Limit, List};
use crate::meter::id::RequestId;
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::Gateway;
use crate::store::ledger::Running;
use crate::store::{Actor, AuditEntry};
use crate::telemetry::Refused;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search<Cursor> {
    tenant: Option<String>,
    #[serde(default)]
    limit: Limit,
    after: Option<Cursor>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditSearch {
    target: Option<String>,
    #[serde(default)]
    limit: Limit,
    after: Option<i64>,
}

/// Oldest first, since those are the ones that an operator is looking for.
pub(super) async fn active(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search<RequestId>>,
) -> Json<List<Running>> {
    let Search { tenant, limit, after } = search;
    let mut running = gateway.store.ledger.running(|receipt| {
        tenant.as_ref().is_none_or(|tenant| **tenant == *receipt.tenant) && Some(receipt.id) > after
    });
    running.sort_unstable_by_key(|request| request.id);
    Json(limit.page(running, |request| request.id.as_str().into()))
}

pub(super) async fn stop(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(id): Path,
) -> Result<StatusCode, ApiError> {
    if !id.parse().is_ok_and(|id| gateway.stop(id)) {
        return Err(ApiError::new(Code::NotFound, "No request with that id is running."));
    }
    gateway.store.directory.record_action(actor, "request.stop", id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn refusals(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search<u64>>,
) -> Json<List<Refused>> {
    let Search { tenant, limit, after } = search;
    let found = gateway.telemetry.refusals.latest(
        tenant.as_deref(),
        after.unwrap_or(u64::MAX),
        limit.and_one_more(),
    );
    Json(limit.page(found, |refused| refused.number.to_string()))
}

pub(super) async fn audit(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<AuditSearch>,
) -> Answer<List<AuditEntry>> {
    let AuditSearch { target, limit, after } = search;
    let entries = gateway
        .store
        .directory
        .audit_trail(target, after.unwrap_or(i64::MAX), limit.and_one_more())
        .await?;
    Ok(Json(limit.page(entries, |entry| entry.id.to_string())))
}
