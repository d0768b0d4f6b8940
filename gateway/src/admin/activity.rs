//! What is running, what was lately refused or warned of, and who changed what.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;
use tacho_core::meter::id::RequestId;
use tacho_store::ledger::Running;
use tacho_store::{AuditEntry, AuditFilter, StoredWarning};

use super::error::{AdminError, no_such};
use super::extract::{Operator, Path, Query};
use super::paging::{Latest, Limit, List, Number};
use super::reply::{JsonResult, NoContent};
use crate::app::Gateway;
use crate::telemetry::Refused;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ActiveSearch {
    tenant: Option<String>,
    #[serde(default)]
    limit: Limit,
    after: Option<RequestId>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditSearch {
    target: Option<String>,
    actor: Option<String>,
    action: Option<String>,
    #[serde(default)]
    limit: Limit,
    after: Option<Number>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RefusalSearch {
    tenant: Option<String>,
    code: Option<String>,
    #[serde(default)]
    limit: Limit,
    after: Option<Number>,
}

/// Oldest first, since those are the ones that an operator is looking for.
pub(super) async fn active(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<ActiveSearch>,
) -> Json<List<Running>> {
    let ActiveSearch { tenant, limit, after } = search;
    let running =
        gateway.running_anywhere(tenant, after, limit.with_lookahead_row() as usize).await;
    Json(limit.page(running, |request| request.id.as_str().into()))
}

pub(super) async fn stop(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Path(id): Path,
) -> Result<NoContent, AdminError> {
    let missing = || no_such("running request");
    let request = id.parse().map_err(|_| missing())?;
    // A request must not be stopped unless that can be entered in the audit trail.
    gateway.store.require_reachable()?;
    if !gateway.stop_anywhere(request).await {
        return Err(missing());
    }
    gateway.store.directory.record_action(actor, "request.stop", id).await?;
    Ok(NoContent)
}

pub(super) async fn refusals(
    State(gateway): State<Arc<Gateway>>,
    Query(RefusalSearch { tenant, code, limit, after }): Query<RefusalSearch>,
) -> Json<List<Refused>> {
    let most = if code.is_some() { u32::MAX } else { limit.with_lookahead_row() };
    let mut found = gateway.refusals(tenant, Number::or_last(after).cast_unsigned(), most).await;
    found.retain(|(_, refused)| code.as_deref().is_none_or(|code| refused.code == code));
    let List { data, next } = limit.page(found, |(number, _)| number.to_string());
    Json(List { data: data.into_iter().map(|(_, refused)| refused).collect(), next })
}

pub(super) async fn warnings(
    State(gateway): State<Arc<Gateway>>,
    Query(latest): Query<Latest>,
) -> JsonResult<List<StoredWarning>> {
    let before = latest.before();
    let limit = latest.limit;
    let found =
        gateway.store.warnings.list(latest.tenant, before, limit.with_lookahead_row()).await?;
    Ok(Json(limit.page(found, |warning| warning.seq.to_string())))
}

pub(super) async fn audit(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<AuditSearch>,
) -> JsonResult<List<AuditEntry>> {
    let AuditSearch { target, actor, action, limit, after } = search;
    let entries = gateway
        .store
        .directory
        .audit_trail(
            AuditFilter { target, actor, action },
            Number::or_last(after),
            limit.with_lookahead_row(),
        )
        .await?;
    Ok(Json(limit.page(entries, |entry| entry.id.to_string())))
}
