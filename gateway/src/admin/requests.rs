//! `GET /admin/v1/requests[/{id}]` and `GET /admin/v1/feed`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::{JsonSchema, json_schema};
use serde::{Deserialize, Serialize};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::receipt::{Outcome, Receipt};
use tacho_core::quota::calendar::Zone;
use tacho_core::schema;
use tacho_store::ledger::{Cursor, Filter};

use super::error::no_such;
use super::extract::{Path, Query};
use super::fields::Time;
use super::paging::{Limit, Number};
use super::reply::JsonResult;
use crate::app::Gateway;

/// Counting reads each receipt, so it stops here. Reports have whole totals.
const MAX_COUNTED: u32 = 10_000;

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
    error_code: Option<String>,
    min_ttft_ms: Option<f64>,
    /// Inclusive. A date is its start in UTC.
    from: Option<Time>,
    /// Exclusive.
    to: Option<Time>,
    /// Adds `total` to a list. The feed has none.
    #[serde(default)]
    with_total: bool,
    #[serde(default)]
    limit: Limit,
    after: Option<After>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ReceiptList")]
pub(super) struct Receipts {
    data: Vec<Receipt>,
    /// What to pass as `after` for the next page.
    next: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    total: Option<Total>,
}

/// How many receipts pass the filters, on all pages.
#[derive(Serialize, JsonSchema)]
struct Total {
    /// At most 10,000.
    count: u32,
    has_more: bool,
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
) -> JsonResult<Receipts> {
    let after = search.after.take().map(|place| place.0);
    let (limit, with_total) = (search.limit.get(), search.with_total);
    let (ledger, filter) = (&gateway.store.ledger, search.into_filter()?);
    gateway.gather_receipts().await;
    let page = ledger.list(filter.clone(), after, limit).await?;
    let next = page.next.map(|Cursor { started_at, seq }| format!("{started_at}_{seq}"));
    let is_whole = after.is_none() && next.is_none();
    let mut receipts = Receipts { data: published(page.receipts), next, total: None };
    if with_total {
        // Filters that few receipts pass read the most, and the page has counted those already.
        let counted = if is_whole {
            receipts.data.len() as u32
        } else {
            ledger.count(filter, MAX_COUNTED + 1).await?
        };
        receipts.total =
            Some(Total { count: counted.min(MAX_COUNTED), has_more: counted > MAX_COUNTED });
    }
    Ok(Json(receipts))
}

pub(super) async fn feed(
    State(gateway): State<Arc<Gateway>>,
    Query(mut search): Query<Search<FeedCursor>>,
) -> JsonResult<Receipts> {
    let after = search.after.take().map_or(0, |place| place.0);
    let limit = search.limit.get();
    gateway.gather_receipts().await;
    let page = gateway.store.ledger.feed(search.into_filter()?, after, limit).await?;
    Ok(Json(Receipts {
        data: published(page.receipts),
        next: Some(page.next.to_string()),
        total: None,
    }))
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
            tenant,
            key_id,
            end_user,
            session,
            model,
            upstream,
            outcome,
            error_code,
            min_ttft_ms,
            ..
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
            error_code,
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
