//! Statements: a month's totals for each tenant, frozen and rounded. Like a receipt, one is never edited.

mod close;
mod month;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::{MinorUnit, Quantity, Sum};
use tacho_core::quota::calendar::Zone;

pub use self::close::{Closing, StatementError};
pub use self::month::Month;
use super::Ledger;
use crate::StoreError;
use crate::sql::{Connection, Json, Result, optional_filter, values};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Statement {
    #[serde(flatten)]
    pub summary: StatementSummary,
    /// In order of name.
    pub tenants: Vec<TenantStatement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StatementSummary {
    /// Null in a dry run.
    pub id: Option<String>,
    pub month: Month,
    pub tz: Zone,
    /// Inclusive.
    pub from: Timestamp,
    /// Exclusive.
    pub to: Timestamp,
    pub currency: String,
    /// The sum of its tenants' totals.
    pub total: String,
    pub closed_at: Timestamp,
    pub actor: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TenantStatement {
    pub tenant: String,
    /// The sum of its rows' amounts, which is the sum of their costs rounded to the currency's minor unit.
    pub total: String,
    /// The month's own requests, and those of them that had no price.
    pub requests: u64,
    pub unpriced_requests: u64,
    pub rows: Vec<StatementRow>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StatementRow {
    /// The closed month that this usage or adjustment belongs to, and that came too late for. Null for the month's own.
    pub corrects: Option<Month>,
    pub served_model: Option<String>,
    /// Null for adjustments.
    pub unit: Option<String>,
    pub quantity: Option<Quantity>,
    /// Exact.
    pub cost: Sum,
    /// The part of `cost` that no rate covered.
    pub unpriced_usage_cost: Sum,
    /// `cost`, rounded up or down to the currency's minor unit.
    pub amount: String,
}

impl Ledger {
    /// Latest month first.
    pub async fn statements(
        &self,
        before: Option<Month>,
        limit: u32,
    ) -> Result<Vec<StatementSummary>, StoreError> {
        let before = before.map(|month| month.to_string());
        let sql = "SELECT summary FROM statements WHERE month < coalesce(?, '~') ORDER BY month DESC LIMIT ?";
        let read = move |connection: &Connection| {
            connection
                .all(sql, &values![before, limit], |row| row.get(0).map(|Json(summary)| summary))
        };
        self.primary_database.run(read).await
    }

    /// `name` is its id or its month. With a `tenant`, the others are left out of `tenants` and of `total`.
    pub async fn statement(
        &self,
        name: String,
        tenant: Option<String>,
    ) -> Result<Option<Statement>, StoreError> {
        let read = move |connection: &Connection| {
            let sql = "SELECT summary FROM statements WHERE id = ?1 OR month = ?1";
            let found: Option<Json<StatementSummary>> = connection.value(sql, &values![name])?;
            let Some(Json(mut summary)) = found else { return Ok(None) };
            let tenants = tenants_of(connection, &summary, tenant.clone())?;
            if tenant.is_some() {
                let nothing = || MinorUnit::of(&summary.currency).format(Sum(0));
                summary.total = tenants.first().map_or_else(nothing, |only| only.total.clone());
            }
            Ok(Some(Statement { summary, tenants }))
        };
        self.primary_database.run(read).await
    }
}

fn tenants_of(
    connection: &Connection,
    statement: &StatementSummary,
    tenant: Option<String>,
) -> Result<Vec<TenantStatement>> {
    let of_tenant = optional_filter("tenant", &tenant);
    let sql = format!(
        "SELECT totals FROM statement_tenants WHERE {of_tenant} AND statement_id = ?2 ORDER BY tenant"
    );
    connection
        .all(&sql, &values![tenant, &statement.id], |row| row.get(0).map(|Json(totals)| totals))
}

#[cfg(test)]
mod tests;
