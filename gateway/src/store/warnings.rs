//! The record of budgets that have passed a share, which is also the webhook's outbox.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, Row, TransactionBehavior, params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::StoreError;
use super::columns::Json;
use super::database::Database;
use super::secrets::random_name;
use crate::meter::time::Timestamp;
use crate::quota::Passed;

/// After the end of its period.
const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);

pub struct Warnings(pub(super) Arc<Database>);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Warning {
    pub id: String,
    pub at: Timestamp,
    pub tenant: Arc<str>,
    /// Null for a budget of the tenant's.
    pub key_id: Option<Arc<str>>,
    #[serde(flatten)]
    pub passed: Passed,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct StoredWarning {
    #[serde(flatten)]
    pub warning: Warning,
    /// How often the webhook has been tried.
    pub attempts: u32,
    pub delivered_at: Option<Timestamp>,
    #[serde(skip)]
    pub seq: i64,
}

impl Warning {
    pub fn new(tenant: Arc<str>, key_id: Option<Arc<str>>, passed: Passed) -> Warning {
        let (id, at) = (random_name::<10>("warn_"), SystemTime::now().into());
        Warning { id, at, tenant, key_id, passed }
    }
}

impl Warnings {
    /// Stores and hands back those that have not been given before.
    pub async fn keep_new(
        &self,
        warnings: Vec<Warning>,
        is_for_webhook: bool,
    ) -> Result<Vec<Warning>, StoreError> {
        let keep = move |connection: &mut Connection| {
            let mut new = Vec::new();
            for warning in warnings {
                let known = "SELECT 1 FROM warnings WHERE tenant = ? AND occasion = ?";
                let values = params![warning.tenant, occasion(&warning)];
                if !connection.prepare_cached(known)?.exists(values)? {
                    new.push(warning);
                }
            }
            if new.is_empty() { Ok(new) } else { Ok(insert(connection, new, is_for_webhook)?) }
        };
        self.0.run(keep).await
    }

    /// Newest first.
    pub async fn list(
        &self,
        tenant: Option<String>,
        before_seq: i64,
        limit: u32,
    ) -> Result<Vec<StoredWarning>, StoreError> {
        let of_tenant = if tenant.is_some() { "tenant = ?1" } else { "?1 IS NULL" };
        let tests = format!("{of_tenant} AND seq < ?2 ORDER BY seq DESC LIMIT ?3");
        self.0.query(move |it| select(it, &tests, params![tenant, before_seq, limit])).await
    }

    /// The one that has been due for the webhook the longest.
    pub async fn next_due(&self) -> Result<Option<StoredWarning>, StoreError> {
        let (tests, now) =
            ("due_at <= ? ORDER BY due_at LIMIT 1", Timestamp::from(SystemTime::now()));
        self.0.query(move |connection| Ok(select(connection, tests, [now])?.pop())).await
    }

    pub async fn note_attempt(
        &self,
        seq: i64,
        delivered_at: Option<Timestamp>,
        again_at: Option<Timestamp>,
    ) -> Result<(), StoreError> {
        let sql = "UPDATE warnings SET attempts = attempts + 1, delivered_at = ?, due_at = ? WHERE seq = ?";
        self.0
            .query(move |it| it.execute(sql, params![delivered_at, again_at, seq]).map(drop))
            .await
    }
}

/// What makes two warnings the same one.
fn occasion(Warning { key_id, passed, .. }: &Warning) -> String {
    let Passed { budget, share, period_start, .. } = passed;
    json!([key_id, budget.amount, budget.per, budget.count_cached, period_start, share]).to_string()
}

fn insert(
    connection: &mut Connection,
    warnings: Vec<Warning>,
    is_for_webhook: bool,
) -> rusqlite::Result<Vec<Warning>> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let long_ago = Timestamp::from(SystemTime::now() - KEPT_FOR);
    transaction.execute("DELETE FROM warnings WHERE period_end < ?", [long_ago])?;
    let sql = "INSERT INTO warnings (tenant, occasion, warning, period_end, due_at)
               VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
    let mut inserted = Vec::new();
    for warning in warnings {
        let (period_end, due_at) = (warning.passed.resets_at, is_for_webhook.then_some(warning.at));
        let values =
            params![warning.tenant, occasion(&warning), Json(&warning), period_end, due_at];
        if transaction.prepare_cached(sql)?.execute(values)? > 0 {
            inserted.push(warning);
        }
    }
    transaction.commit()?;
    Ok(inserted)
}

fn select(
    connection: &Connection,
    tests: &str,
    values: impl rusqlite::Params,
) -> rusqlite::Result<Vec<StoredWarning>> {
    let read = |row: &Row<'_>| {
        let (Json(warning), attempts, delivered_at, seq) = row.try_into()?;
        Ok(StoredWarning { warning, attempts, delivered_at, seq })
    };
    let sql = format!("SELECT warning, attempts, delivered_at, seq FROM warnings WHERE {tests}");
    connection.prepare_cached(&sql)?.query_map(values, read)?.collect()
}
