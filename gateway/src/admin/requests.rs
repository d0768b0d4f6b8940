//! `GET /admin/v1/requests[/{id}]` and `GET /admin/v1/feed`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::{JsonSchema, json_schema};
use serde::Deserialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::receipt::{Outcome, Receipt};
use tacho_core::quota::calendar::Zone;
use tacho_core::schema;
use tacho_store::ledger::{Cursor, Filter};

use super::error::no_such;
use super::extract::{Path, Query};
use super::fields::Time;
use super::paging::{Limit, List, Number};
use super::reply::JsonResult;
use crate::app::Gateway;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Search<After> {
    tenant: Option<String>,
    key_id: Option<String>,
    end_user: Option<String>,
    session: Option<String>,
    model: Option<String>,
    upstream: Option<String>,
    outcome: Option<Outcome>,
    min_ttft_ms: Option<f64>,
    /// Inclusive. A date is its start in UTC.
    from: Option<Time>,
    /// Exclusive.
    to: Option<Time>,
    #[serde(default)]
    limit: Limit,
    after: Option<After>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct ListCursor(Cursor);

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct FeedCursor(i64);

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(mut search): Query<Search<ListCursor>>,
) -> JsonResult<List<Receipt>> {
    let after = search.after.take().map(|place| place.0);
    let limit = search.limit.get();
    gateway.gather_receipts().await;
    let page = gateway.store.ledger.list(search.into_filter()?, after, limit).await?;
    let next = page.next.map(|Cursor { started_at, seq }| format!("{started_at}_{seq}"));
    Ok(Json(List { data: published(page.receipts), next }))
}

pub(super) async fn feed(
    State(gateway): State<Arc<Gateway>>,
    Query(mut search): Query<Search<FeedCursor>>,
) -> JsonResult<List<Receipt>> {
    let after = search.after.take().map_or(0, |place| place.0);
    let limit = search.limit.get();
    gateway.gather_receipts().await;
    let page = gateway.store.ledger.feed(search.into_filter()?, after, limit).await?;
    Ok(Json(List { data: published(page.receipts), next: Some(page.next.to_string()) }))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
) -> JsonResult<Receipt> {
    gateway.receipt(&id).await?.map(Json).ok_or_else(|| no_such("receipt"))
}

fn published(receipts: Vec<Receipt>) -> Vec<Receipt> {
    receipts.into_iter().map(Receipt::published).collect()
}

impl<After> Search<After> {
    fn into_filter(self) -> Result<Filter, ApiError> {
        let Search {
            tenant, key_id, end_user, session, model, upstream, outcome, min_ttft_ms, ..
        } = self;
        if min_ttft_ms.is_some_and(|ms| !ms.is_finite()) {
            return Err(ApiError::in_field(Code::InvalidValue, "min_ttft_ms", "must be a number"));
        }
        let [from, to] = [self.from, self.to].map(|time| Some(time?.in_zone(&Zone::default())));
        Ok(Filter {
            tenant,
            key_id,
            end_user,
            session,
            model,
            served_model: None,
            upstream,
            outcome,
            min_ttft_ms,
            from,
            to,
        })
    }
}

impl TryFrom<String> for ListCursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (started_at, seq) = text.split_once('_').unwrap_or_default();
        let [started_at, seq] = [started_at, seq].map(|part| Number::try_from(part.to_owned()));
        Ok(ListCursor(Cursor { started_at: started_at?.0, seq: seq?.0 }))
    }
}

impl TryFrom<String> for FeedCursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(FeedCursor(if text == "now" { i64::MAX } else { Number::try_from(text)?.0 }))
    }
}

schema!(ListCursor, |_| json_schema!({"type": "string", "pattern": "^[0-9]{1,18}_[0-9]{1,18}$"}));

schema!(FeedCursor, |_| json_schema!({"type": "string", "pattern": "^(now|[0-9]{1,18})$"}));
