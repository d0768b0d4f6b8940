//! `/admin/v1/statements[/{id}]`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::calendar::Zone;
use tacho_store::ledger::statements::{
    Closing, Month, Statement, StatementError, StatementSummary,
};
use tacho_store::wall_clock;

use super::csv::{CsvWriter, download};
use super::error::AdminError;
use super::extract::{Input, Operator, Path, Query};
use super::openapi::{Describe, Operation};
use super::paging::{Limit, List};
use super::reply::JsonResult;
use crate::app::Gateway;

const CSV_COLUMNS: [&str; 14] = [
    "tenant",
    "corrects",
    "served_model",
    "unit",
    "quantity",
    "cost",
    "unpriced_usage_cost",
    "amount",
    "currency",
    "month",
    "from",
    "to",
    "tz",
    "statement",
];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    month: Month,
    /// The zone in which the month begins and ends.
    #[serde(default)]
    tz: Zone,
    /// Shows the statement as it would be, and closes nothing. The month need not have ended.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Page {
    #[serde(default)]
    limit: Limit,
    after: Option<Month>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct View {
    /// Leaves the others out of `tenants` and `total`.
    tenant: Option<String>,
    #[serde(default)]
    format: StatementFormat,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum StatementFormat {
    #[default]
    Json,
    Csv,
}

pub(super) struct Closed(Statement);

pub(super) struct Shown(Statement, StatementFormat);

/// A replica that is silent may hold receipts of the month. They are late, and the next statement has them.
pub(super) async fn create(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Input(Fields { month, tz, dry_run }): Input<Fields>,
) -> Result<Closed, AdminError> {
    gateway.gather_all_receipts().await?;
    let currency = gateway.currency.clone();
    let closing =
        Closing { month, zone: tz, currency, actor, now: wall_clock::now(), is_dry_run: dry_run };
    Ok(Closed(gateway.store.ledger.close_month(closing).await?))
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(Page { limit, after }): Query<Page>,
) -> JsonResult<List<StatementSummary>> {
    let found = gateway.store.ledger.statements(after, limit.with_lookahead_row()).await?;
    Ok(Json(limit.page(found, |statement| statement.month.to_string())))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
    Query(View { tenant, format }): Query<View>,
) -> Result<Shown, AdminError> {
    let missing =
        || ApiError::new(Code::NotFound, "There is no statement with that id, or of that month.");
    Ok(Shown(gateway.store.ledger.statement(id, tenant).await?.ok_or_else(missing)?, format))
}

fn to_csv(Statement { summary, tenants }: &Statement) -> Vec<u8> {
    let mut csv = CsvWriter::new();
    csv.heading(CSV_COLUMNS);
    let shared = [
        summary.currency.clone(),
        summary.month.to_string(),
        summary.from.to_string(),
        summary.to.to_string(),
        summary.tz.clone().into(),
        summary.id.clone().unwrap_or_default(),
    ];
    for tenant in tenants {
        for row in &tenant.rows {
            csv.label(Some(&tenant.tenant));
            csv.figure(row.corrects);
            csv.label(row.served_model.as_deref());
            csv.label(row.unit.as_deref());
            csv.figure(row.quantity);
            csv.figure(Some(row.cost));
            csv.figure(Some(row.unpriced_usage_cost));
            for text in [&row.amount].into_iter().chain(&shared) {
                csv.field(text);
            }
            csv.end_row();
        }
    }
    csv.into_bytes()
}

impl From<StatementError> for AdminError {
    fn from(error: StatementError) -> AdminError {
        let code = match error {
            StatementError::Report(error) => return error.into(),
            StatementError::AlreadyClosed(_) => Code::AlreadyExists,
            StatementError::NotEnded(_) | StatementError::Raced => Code::InvalidValue,
        };
        AdminError(ApiError {
            status: StatusCode::CONFLICT,
            ..ApiError::in_field(code, "month", error.to_string())
        })
    }
}

impl IntoResponse for Closed {
    fn into_response(self) -> Response {
        let status = if self.0.summary.id.is_some() { StatusCode::CREATED } else { StatusCode::OK };
        (status, Json(self.0)).into_response()
    }
}

impl Describe for Closed {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<Statement>(201, "application/json", "Closed");
        operation.answers::<Statement>(200, "application/json", "A dry run");
    }
}

impl IntoResponse for Shown {
    fn into_response(self) -> Response {
        match self {
            Shown(statement, StatementFormat::Json) => Json(statement).into_response(),
            Shown(statement, StatementFormat::Csv) => download(
                &format!("statement-{}.csv", statement.summary.month),
                to_csv(&statement).into(),
            ),
        }
    }
}

impl Describe for Shown {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<Statement>(200, "application/json", "Done");
        operation.answers::<String>(200, "text/csv", "Done");
    }
}
