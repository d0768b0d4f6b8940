//! `GET /admin/v1/usage`.

mod table;

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use schemars::{JsonSchema, json_schema};
use serde::Deserialize;
use tacho_core::api::error::{ApiError, excerpt};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::{Window, Zone};
use tacho_core::schema;
use tacho_store::StoreError;
use tacho_store::ledger::usage::{Dimension, Group, Position, Scope, UsageQuery};

use self::table::{Table, UsageReport};
use super::error::AdminError;
use super::extract::Query;
use super::fields::Time;
use super::openapi::{Describe, Operation};
use super::paging::{Limit, Number, bad_cursor, hex, hex_decoded};
use crate::app::Gateway;

/// Each page is added up afresh, so pages are longer than those of a list.
const DEFAULT_ROWS: u32 = 1_000;
const MAX_ROWS: u32 = 100_000;
const MAX_DIMENSIONS: usize = 16;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    /// With commas between: tenant, key, end_user, tag, tag:NAME, model, upstream, hour, day, month.
    #[serde(default)]
    group_by: GroupBy,
    /// The zone of hours, days and months, and of `from` and `to` where they are dates.
    #[serde(default)]
    tz: Zone,
    /// Inclusive.
    from: Option<Time>,
    /// Exclusive.
    to: Option<Time>,
    tenant: Option<String>,
    key_id: Option<String>,
    end_user: Option<String>,
    /// NAME=VALUE.
    tag: Option<String>,
    model: Option<String>,
    upstream: Option<String>,
    /// CSV has every row, and takes no notice of `limit`.
    #[serde(default)]
    format: Format,
    #[serde(default)]
    limit: Limit,
    #[schemars(regex(pattern = "^[0-9]{1,18}_([0-9a-fA-F]{2})*$"))]
    after: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
struct GroupBy(Vec<Dimension>);

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Json,
    Csv,
}

pub(super) struct Written {
    format: Format,
    body: Vec<u8>,
    /// How many replicas may have receipts that it lacks.
    silent: usize,
}

pub(super) async fn report(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> Result<Written, AdminError> {
    let format = search.format;
    let query = search.into_query()?;
    let columns = query.group_by.iter().map(Dimension::to_string).collect();
    let tz = query.zone.clone();
    let silent_replicas = gateway.gather_all_receipts().await?;
    let silent = silent_replicas.len();
    let report = gateway.store.ledger.report(query).await?;
    let next = report.next.map(|next| format!("{}_{}", next.start, hex(&next.group.0)));
    let data = Table { columns, rows: report.rows };
    let currency = gateway.currency.clone();
    // A long report would hold up health checks, which this thread answers too.
    let write = move || match format {
        Format::Json => {
            serde_json::to_vec(&UsageReport { data, next, currency, tz, silent_replicas })
                .expect("plain data")
        }
        Format::Csv => data.to_csv(&currency).expect("memory takes any text"),
    };
    let body = tokio::task::spawn_blocking(write).await.map_err(|_| StoreError::Abandoned)?;
    Ok(Written { format, body, silent })
}

impl Search {
    fn into_query(self) -> Result<UsageQuery, ApiError> {
        let Search { tenant, key_id, end_user, model, upstream, tz: zone, .. } = self;
        let tag = self.tag.map(|tag| match tag.split_once('=') {
            Some((name, value)) => (name.into(), value.into()),
            None => (tag, String::new()),
        });
        let position = |cursor: String| {
            let (start, group) = cursor.split_once('_')?;
            let Number(start) = start.to_owned().try_into().ok()?;
            Some(Position { start, group: Group(hex_decoded(group)?) })
        };
        let [start, end] = [self.from, self.to].map(|time| time.map(|time| time.in_zone(&zone)));
        let rows = self.limit.within(DEFAULT_ROWS, MAX_ROWS) as usize;
        Ok(UsageQuery {
            scope: Scope { tenant, key_id, end_user, tag, model, upstream },
            window: Window { start: start.unwrap_or(Timestamp::default()), end },
            zone,
            group_by: self.group_by.0,
            after: self.after.map(|cursor| position(cursor).ok_or_else(bad_cursor)).transpose()?,
            limit: (self.format == Format::Json).then_some(rows),
        })
    }
}

impl TryFrom<String> for GroupBy {
    type Error = String;

    fn try_from(names: String) -> Result<Self, String> {
        if names.split(',').count() > MAX_DIMENSIONS {
            return Err(format!("expected at most {MAX_DIMENSIONS} groupings"));
        }
        let mut dimensions = Vec::new();
        for name in names.split(',').filter(|_| !names.is_empty()) {
            let dimension = name.parse().map_err(|()| {
                format!(
                    "`{}` is none of tenant, key, end_user, tag, tag:NAME, model, upstream, hour, day, month",
                    excerpt(name, 64)
                )
            })?;
            if !dimensions.contains(&dimension) {
                dimensions.push(dimension);
            }
        }
        Ok(GroupBy(dimensions))
    }
}

schema!(GroupBy, |_| {
    let one = "(tenant|key|key_id|end_user|tag|tag:[^,]+|model|upstream|hour|day|month)";
    json_schema!({"type": "string", "pattern": format!("^({one}(,{one}){{0,{}}})?$", MAX_DIMENSIONS - 1)})
});

impl IntoResponse for Written {
    fn into_response(self) -> Response {
        let Written { format, body, silent } = self;
        let mut response = match format {
            Format::Json => ([(CONTENT_TYPE, "application/json")], body).into_response(),
            Format::Csv => {
                let file = (CONTENT_DISPOSITION, r#"attachment; filename="usage.csv""#);
                ([(CONTENT_TYPE, "text/csv; charset=utf-8"), file], body).into_response()
            }
        };
        if silent > 0 {
            response.headers_mut().insert(super::SILENT_REPLICAS_HEADER, silent.into());
        }
        response
    }
}

impl Describe for Written {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<UsageReport>(200, "application/json", "Done");
        operation.answers::<String>(200, "text/csv", "Done");
    }
}
