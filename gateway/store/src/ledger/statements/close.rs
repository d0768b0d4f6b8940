//! Closes a month.
//!
//! What a closed month has gained since, by an adjustment or a late receipt, is its present totals less all that
//! statements have said of it. So nothing has to be marked as late when it comes, and nothing is stated twice.

use std::collections::BTreeMap;

use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::Measure;
use tacho_core::pricing::{MinorUnit, Quantity, Sum};
use tacho_core::quota::calendar::{Window, Zone};

use super::{Month, Statement, StatementRow, StatementSummary, TenantStatement, tenants_of};
use crate::ledger::Ledger;
use crate::ledger::usage::{self, Backfill, Dimension, PageSize, ReportError, Scope, UsageQuery};
use crate::secrets::random_name;
use crate::sql::{AdvisoryLock, Connection, Json, Result, values};
use crate::{Actor, StoreError};

pub struct Closing {
    pub month: Month,
    pub zone: Zone,
    pub currency: String,
    pub actor: Actor,
    pub now: Timestamp,
    /// Whether the statement is only shown. The month need not have ended then.
    pub is_dry_run: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StatementError {
    #[error("is closed already, by the statement {0}")]
    AlreadyClosed(String),
    #[error("does not end until {0}")]
    NotEnded(Timestamp),
    #[error("could not be closed, since another was closed at the same time; try again")]
    Raced,
    #[error(transparent)]
    Report(#[from] ReportError),
}

/// Which row of a tenant's statement something goes in. The month's own rows sort first, and adjustments after usage.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey {
    corrects: Option<Month>,
    is_adjustment: bool,
    served_model: Option<String>,
    unit: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct RowSums {
    quantity: i128,
    cost: i128,
    unpriced_usage_cost: i128,
}

#[derive(Default)]
struct TenantSums {
    requests: i128,
    unpriced_requests: i128,
    rows: BTreeMap<RowKey, RowSums>,
}

/// All that no statement has had yet, by tenant.
#[derive(Default)]
struct Unstated(BTreeMap<String, TenantSums>);

impl From<StoreError> for StatementError {
    fn from(error: StoreError) -> StatementError {
        StatementError::Report(error.into())
    }
}

impl Ledger {
    pub async fn close_month(&self, closing: Closing) -> Result<Statement, StatementError> {
        if !self.catch_up().await {
            return Err(StoreError::Behind.into());
        }
        self.primary_database.run(move |connection| close(connection, &closing)).await
    }
}

/// The totals are read in a snapshot and stored afterwards, so that receipts do not wait while they are added up.
pub(super) fn close(
    connection: &Connection,
    closing: &Closing,
) -> Result<Statement, StatementError> {
    // A process of an earlier release may have stored receipts a moment ago, whose cost has no unit until this is done.
    Backfill::default().advance(connection);
    let snapshot = connection.snapshot()?;
    let closed = all_closed(&snapshot)?;
    let last_adjustment: Option<i64> = snapshot.value("SELECT max(seq) FROM adjustments", &[])?;
    let mut statement = draw_up(&snapshot, closing, &closed)?;
    drop(snapshot);
    if closing.is_dry_run {
        return Ok(statement);
    }

    let transaction = connection.write(AdvisoryLock::Change)?;
    let closed_by_now = all_closed(&transaction)?;
    if closed_by_now.len() != closed.len() {
        return Err(require_open(closing.month, &closed_by_now)
            .err()
            .unwrap_or(StatementError::Raced));
    }
    let id = random_name::<10>("stm_");
    statement.summary.id = Some(id.clone());
    let Statement { summary, tenants } = &statement;
    let month = summary.month.to_string();
    transaction.execute(
        "INSERT INTO statements (id, month, starts_at, ends_at, last_adjustment, summary) VALUES (?, ?, ?, ?, ?, ?)",
        &values![&id, &month, summary.from, summary.to, last_adjustment.unwrap_or(0), Json(summary)],
    )?;
    let rows = tenants.iter().map(|totals| values![&id, &totals.tenant, Json(totals)]);
    transaction.execute_each("INSERT INTO statement_tenants VALUES (?, ?, ?)", rows)?;
    closing.actor.audit(&transaction, closing.now, "statement.create", &month, summary)?;
    transaction.commit()?;
    Ok(statement)
}

fn all_closed(connection: &Connection) -> Result<Vec<StatementSummary>> {
    connection
        .all("SELECT summary FROM statements", &[], |row| row.get(0).map(|Json(summary)| summary))
}

fn require_open(month: Month, closed: &[StatementSummary]) -> Result<(), StatementError> {
    match closed.iter().find(|other| other.month == month) {
        Some(other) => Err(StatementError::AlreadyClosed(other.id.clone().unwrap_or_default())),
        None => Ok(()),
    }
}

fn draw_up(
    connection: &Connection,
    closing: &Closing,
    closed: &[StatementSummary],
) -> Result<Statement, StatementError> {
    let Closing { month, zone, .. } = closing;
    require_open(*month, closed)?;
    // A neighbour may have been closed in another zone, and no hour may be in two statements or in none.
    let before = closed.iter().find(|other| other.month.next() == *month);
    let after = closed.iter().find(|other| other.month == month.next());
    let from = before.map_or_else(|| month.start_in(zone), |before| before.to);
    let to = after.map_or_else(|| month.next().start_in(zone), |after| after.from);
    if to > closing.now && !closing.is_dry_run {
        return Err(StatementError::NotEnded(to));
    }

    let mut unstated = Unstated::default();
    unstated.add_usage(connection, from, to, None)?;
    for earlier in closed.iter().filter(|other| other.month < *month) {
        unstated.add_usage(connection, earlier.from, earlier.to, Some(earlier.month))?;
    }
    for statement in closed {
        for stated in tenants_of(connection, statement, None)? {
            unstated.subtract(stated, statement.month, *month);
        }
    }

    let minor_unit = MinorUnit::of(&closing.currency);
    let (tenants, totals): (Vec<_>, Vec<_>) = unstated
        .0
        .into_iter()
        .filter_map(|(tenant, sums)| sums.rounded(tenant, minor_unit))
        .unzip();
    let summary = StatementSummary {
        id: None,
        month: *month,
        tz: zone.clone(),
        from,
        to,
        currency: closing.currency.clone(),
        total: minor_unit.format(Sum(totals.into_iter().sum())),
        closed_at: closing.now,
        actor: closing.actor.name.clone(),
    };
    Ok(Statement { summary, tenants })
}

impl Unstated {
    fn add_usage(
        &mut self,
        connection: &Connection,
        from: Timestamp,
        to: Timestamp,
        corrects: Option<Month>,
    ) -> Result<(), ReportError> {
        let query = UsageQuery {
            scope: Scope::default(),
            window: Window { start: from, end: Some(to) },
            zone: Zone::default(),
            group_by: vec![Dimension::Tenant, Dimension::ServedModel, Dimension::Unit],
            after: None,
            size: PageSize::AtLeast(usize::MAX),
        };
        for row in usage::answer(connection, query)?.rows {
            let Ok([tenant, served_model, unit]) = <[_; 3]>::try_from(row.labels) else { continue };
            let tenant = self.0.entry(tenant.unwrap_or_default()).or_default();
            if corrects.is_none() {
                tenant.requests += row.totals[Measure::Requests];
                tenant.unpriced_requests += row.totals[Measure::UnpricedRequests];
            }
            let sums = tenant.rows.entry(RowKey::new(corrects, served_model, unit)).or_default();
            sums.quantity += row.quantity.unwrap_or_default().0;
            sums.cost += row.totals[Measure::Cost];
            sums.unpriced_usage_cost += row.totals[Measure::UnpricedUsageCost];
        }
        Ok(())
    }

    /// Takes away what the statement of `its_month` says of the months before the one that is `closing`.
    fn subtract(&mut self, stated: TenantStatement, its_month: Month, closing: Month) {
        let tenant = self.0.entry(stated.tenant).or_default();
        for row in stated.rows {
            let month = row.corrects.unwrap_or(its_month);
            if month < closing {
                let sums = tenant
                    .rows
                    .entry(RowKey::new(Some(month), row.served_model, row.unit))
                    .or_default();
                sums.quantity -= row.quantity.unwrap_or_default().0;
                sums.cost -= row.cost.0;
                sums.unpriced_usage_cost -= row.unpriced_usage_cost.0;
            }
        }
    }
}

impl RowKey {
    fn new(corrects: Option<Month>, served_model: Option<String>, unit: Option<String>) -> RowKey {
        RowKey { corrects, is_adjustment: unit.is_none(), served_model, unit }
    }
}

impl TenantSums {
    /// The tenant's statement and its total, if it has anything to state.
    fn rounded(mut self, tenant: String, minor_unit: MinorUnit) -> Option<(TenantStatement, i128)> {
        self.rows.retain(|_, sums| *sums != RowSums::default());
        if self.rows.is_empty() && self.requests == 0 {
            return None;
        }
        let costs: Vec<Sum> = self.rows.values().map(|sums| Sum(sums.cost)).collect();
        let amounts = minor_unit.apportion(&costs);
        let total = amounts.iter().map(|amount| amount.0).sum();
        let rows = self.rows.into_iter().zip(amounts).map(|((key, sums), amount)| StatementRow {
            corrects: key.corrects,
            served_model: key.served_model,
            quantity: key.unit.is_some().then_some(Quantity(sums.quantity)),
            unit: key.unit,
            cost: Sum(sums.cost),
            unpriced_usage_cost: Sum(sums.unpriced_usage_cost),
            amount: minor_unit.format(amount),
        });
        let statement = TenantStatement {
            tenant,
            total: minor_unit.format(Sum(total)),
            requests: self.requests as u64,
            unpriced_requests: self.unpriced_requests as u64,
            rows: rows.collect(),
        };
        Some((statement, total))
    }
}
