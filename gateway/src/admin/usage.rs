//! `GET /admin/v1/usage`, and `GET /v1/usage` of the proxy listener.

mod export;
mod focus;
mod own;
mod table;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use schemars::{JsonSchema, json_schema};
use serde::Deserialize;
use tacho_core::api::error::{ApiError, excerpt};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::{Window, Zone};
use tacho_core::schema;
use tacho_store::StoreError;
use tacho_store::ledger::usage::{Dimension, Group, PageSize, Position, Scope, UsageQuery};

use self::export::Export;
pub use self::own::own_usage;
use self::table::{Layout, Table, UsageReport};
use super::csv::download;
use super::error::AdminError;
use super::extract::Query;
use super::fields::Time;
use super::openapi::{Describe, Operation};
use super::paging::{Limit, Number, bad_cursor, hex, hex_decoded};
use crate::app::Gateway;

/// Each page is added up afresh, so pages are longer than those of a list.
const DEFAULT_ROWS: u32 = 1_000;
const MAX_ROWS: u32 = 100_000;
/// An export reads whole periods, until it has this many rows to send.
const EXPORTED_ROWS: usize = 5_000;
const MAX_DIMENSIONS: usize = 16;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    /// With commas between: tenant, key, end_user, session, tag, tag:NAME, model, served_model, upstream, unit, hour, day, month.
    /// The format `focus` takes neither `tag` nor `session`.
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
    session: Option<String>,
    /// NAME=VALUE.
    tag: Option<String>,
    model: Option<String>,
    upstream: Option<String>,
    /// CSV and FOCUS have every row, and take no notice of `limit`.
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
    Focus,
}

pub(super) struct Written {
    response: Response,
    /// How many replicas may have receipts that it lacks.
    silent: usize,
}

pub(super) async fn report(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> Result<Written, AdminError> {
    let (format, has_start) = (search.format, search.from.is_some());
    let query = search.into_query()?;
    let layout = Arc::new(Layout {
        group_by: query.group_by.clone(),
        currency: gateway.currency.clone(),
        from: has_start.then_some(query.window.start),
        to: query.window.end,
        zone: query.zone.clone(),
        directory: gateway.store.directory.clone(),
    });
    let silent_replicas = gateway.gather_all_receipts().await?;
    let silent = silent_replicas.len();
    let page = gateway.store.ledger.report(query.clone()).await?;
    if format != Format::Json {
        let file_name = if format == Format::Focus { "usage-focus.csv" } else { "usage.csv" };
        let body = Export::body(gateway.store.ledger.clone(), query, layout, format, page);
        return Ok(Written { response: download(file_name, body), silent });
    }
    let report = UsageReport {
        next: page.next.map(|next| format!("{}_{}", next.start, hex(&next.group.0))),
        currency: layout.currency.clone(),
        from: layout.from,
        to: layout.to,
        tz: query.zone,
        silent_replicas,
        data: Table { layout, rows: page.rows },
    };
    // A long report would hold up health checks, which this thread answers too.
    let write = tokio::task::spawn_blocking(move || Json(report).into_response());
    Ok(Written { response: write.await.map_err(|_| StoreError::Abandoned)?, silent })
}

impl Search {
    fn into_query(self) -> Result<UsageQuery, ApiError> {
        let Search { tenant, key_id, end_user, session, model, upstream, tz: zone, .. } = self;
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
        let mut group_by = self.group_by.0;
        if self.format == Format::Focus {
            focus::complete(&mut group_by)?;
        }
        Ok(UsageQuery {
            scope: Scope { tenant, key_id, end_user, session, tag, model, upstream },
            window: Window { start: start.unwrap_or(Timestamp::default()), end },
            zone,
            group_by,
            after: self.after.map(|cursor| position(cursor).ok_or_else(bad_cursor)).transpose()?,
            size: if self.format == Format::Json {
                PageSize::AtMost(rows)
            } else {
                PageSize::AtLeast(EXPORTED_ROWS)
            },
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
                    "`{}` is none of tenant, key, end_user, session, tag, tag:NAME, model, served_model, upstream, unit, hour, day, month",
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
    let one = "(tenant|key|key_id|end_user|session|tag|tag:[^,]+|model|served_model|upstream|unit|hour|day|month)";
    json_schema!({"type": "string", "pattern": format!("^({one}(,{one}){{0,{}}})?$", MAX_DIMENSIONS - 1)})
});

impl IntoResponse for Written {
    fn into_response(self) -> Response {
        let Written { mut response, silent } = self;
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
