//! `GET /admin/v1/stalls`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;
use tacho_store::ledger::{Filter, StallRanking};

use super::period;
use crate::admin::extract::Query;
use crate::admin::fields::Time;
use crate::admin::reply::JsonResult;
use crate::app::Gateway;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::admin) struct StallSearch {
    /// Inclusive. The default is a day before `to`.
    from: Option<Time>,
    /// Exclusive. The default is now.
    to: Option<Time>,
    tenant: Option<String>,
    end_user: Option<String>,
    model: Option<String>,
    upstream: Option<String>,
}

/// Stalls and their causes are inferences.
#[derive(Serialize, JsonSchema)]
pub(in crate::admin) struct StallReport {
    from: Timestamp,
    to: Timestamp,
    #[serde(flatten)]
    ranking: StallRanking,
}

pub(in crate::admin) async fn report(
    State(gateway): State<Arc<Gateway>>,
    Query(StallSearch { from, to, tenant, end_user, model, upstream }): Query<StallSearch>,
) -> JsonResult<StallReport> {
    let period = period::resolve(&gateway, tenant.clone(), from, to).await?;
    let (from, to) = (period.start, period.end);
    let filter = Filter {
        tenant,
        end_user,
        model,
        upstream,
        from: Some(from),
        to: Some(to),
        ..Filter::default()
    };
    gateway.gather_receipts().await;
    Ok(Json(StallReport { from, to, ranking: gateway.store.ledger.stalls(filter).await? }))
}
