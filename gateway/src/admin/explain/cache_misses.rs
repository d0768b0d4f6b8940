//! `GET /admin/v1/cache-misses`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::Money;
use tacho_store::ledger::{CacheMisses, Filter, Grouping};

use super::period::{self, DAY};
use crate::admin::extract::Query;
use crate::admin::fields::Time;
use crate::admin::paging::Limit;
use crate::admin::reply::JsonResult;
use crate::app::Gateway;

/// A day's loss is not inferred from less than an hour.
const MIN_DAYS: f64 = 1.0 / 24.0;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::admin) struct MissSearch {
    #[serde(default)]
    group_by: Grouping,
    /// Inclusive. The default is a day before `to`.
    from: Option<Time>,
    /// Exclusive. The default is now.
    to: Option<Time>,
    tenant: Option<String>,
    key_id: Option<String>,
    end_user: Option<String>,
    session: Option<String>,
    model: Option<String>,
    upstream: Option<String>,
    #[serde(default)]
    limit: Limit,
}

/// Causes and losses are inferences.
#[derive(Serialize, JsonSchema)]
pub(in crate::admin) struct MissReport {
    from: Timestamp,
    to: Timestamp,
    currency: String,
    group_by: Grouping,
    /// Whether there are more rows than `limit`. Those that lost the least are left out.
    truncated: bool,
    /// The greatest loss first.
    data: Vec<MissRow>,
}

#[derive(Serialize, JsonSchema)]
struct MissRow {
    #[serde(flatten)]
    misses: CacheMisses,
    /// Null for a period of less than an hour.
    lost_cost_per_day: Option<Money>,
}

pub(in crate::admin) async fn report(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<MissSearch>,
) -> JsonResult<MissReport> {
    let MissSearch {
        group_by,
        from,
        to,
        tenant,
        key_id,
        end_user,
        session,
        model,
        upstream,
        limit,
    } = search;
    let period = period::resolve(&gateway, tenant.clone(), from, to).await?;
    let (from, to) = (Some(period.start), Some(period.end));
    let filter = Filter {
        tenant,
        key_id,
        end_user,
        session,
        model,
        upstream,
        from,
        to,
        ..Filter::default()
    };
    gateway.gather_receipts().await;
    let found =
        gateway.store.ledger.cache_misses(filter, group_by, limit.with_lookahead_row()).await?;
    let page = limit.page(found, |_| String::new());

    let days = (period.end.unix_us() - period.start.unix_us()) as f64 / DAY.as_micros() as f64;
    let row = |misses: CacheMisses| MissRow {
        lost_cost_per_day: misses
            .lost_cost
            .filter(|_| days >= MIN_DAYS)
            .map(|cost| cost.times(1.0 / days)),
        misses,
    };
    Ok(Json(MissReport {
        from: period.start,
        to: period.end,
        currency: gateway.currency.clone(),
        group_by,
        truncated: page.next.is_some(),
        data: page.data.into_iter().map(row).collect(),
    }))
}
