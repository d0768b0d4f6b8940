//! Corrections of tokens or cost. Like a receipt, one is never edited.

use std::ops::Range;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::Totals;
use tacho_core::pricing::Money;
use tacho_core::quota::Labels;

use super::usage::{self, Entry, Sums};
use super::{Ledger, label_spend, labels};
use crate::secrets::random_name;
use crate::sql::{AdvisoryLock, Connection, Result, Row, Value, optional_filter, places, values};
use crate::wall_clock;
use crate::{Actor, StoreError};

const COLUMNS: &str =
    "id, created_at, actor, at, tenant, key_id, end_user, model, tokens, cost, reason, reference";

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Adjustment {
    pub id: String,
    pub created_at: Timestamp,
    pub actor: String,
    #[serde(flatten)]
    pub correction: Correction,
    /// The month that it counts in, if that was closed before it was made. A later month's statement then has it.
    pub corrects: Option<String>,
    #[serde(skip)]
    pub seq: i64,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Correction {
    /// The time at which it counts, in reports and budgets.
    pub at: Timestamp,
    pub tenant: String,
    pub key_id: Option<Arc<str>>,
    pub end_user: Option<String>,
    pub model: Option<String>,
    pub tokens: i64,
    pub cost: Money,
    pub reason: String,
    pub reference: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum AdjustmentError {
    #[error("there never was such a tenant")]
    NoSuchTenant,
    #[error("the tenant never had such a key")]
    NoSuchKey,
    #[error("the adjustment {0} has that reference")]
    Repeated(String),
    #[error("a total would be more than can be kept")]
    Overflow,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Ledger {
    /// `count` sees it either before or after any one [`Ledger::read_spend`] does, never during.
    pub async fn adjust(
        self: &Arc<Self>,
        actor: Actor,
        correction: Correction,
        count: impl FnOnce(&Correction) + Send + 'static,
    ) -> Result<Adjustment, AdjustmentError> {
        let ledger = self.clone();
        let adjust = move |connection: &Connection| {
            let _still = ledger.pause_writes();
            let transaction = connection.write(AdvisoryLock::Change)?;
            let adjustment = check_and_insert(&transaction, actor, correction)?;
            transaction.commit()?;
            count(&adjustment.correction);
            Ok(adjustment)
        };
        self.primary_database.run(adjust).await
    }

    pub async fn adjustment(&self, id: String) -> Result<Option<Adjustment>, StoreError> {
        self.primary_database
            .run(|connection| {
                select(connection, "id = ?", &values![id]).map(|mut found| found.pop())
            })
            .await
    }

    /// Newest first.
    pub async fn adjustments(
        &self,
        tenant: Option<String>,
        before_seq: i64,
        limit: u32,
    ) -> Result<Vec<Adjustment>, StoreError> {
        let of_tenant = optional_filter("tenant", &tenant);
        let tests = format!("{of_tenant} AND seq < ?2 ORDER BY seq DESC LIMIT ?3");
        self.primary_database
            .run(move |connection| select(connection, &tests, &values![tenant, before_seq, limit]))
            .await
    }
}

impl Adjustment {
    pub(super) fn entry(&self) -> Entry<'_> {
        let Correction { at, tenant, key_id, end_user, model, .. } = &self.correction;
        let [key_id, end_user, model] = [key_id.as_deref(), end_user.as_deref(), model.as_deref()]
            .map(Option::unwrap_or_default);
        let tags = String::new();
        let sums = Sums { totals: self.correction.totals(), ..Sums::default() };
        Entry {
            at: *at,
            tenant,
            key_id,
            end_user,
            tags,
            model,
            upstream: "",
            served_model: model,
            session: "",
            sums,
        }
    }
}

impl Correction {
    pub fn labels(&self) -> Labels<'_> {
        Labels {
            end_user: self.end_user.as_deref(),
            model: self.model.as_deref(),
            ..Labels::of_owner(self.key_id.as_ref())
        }
    }

    pub fn totals(&self) -> Totals {
        Totals::adjusting(self.tokens, self.cost.billionths())
    }
}

pub(super) fn within(connection: &Connection, times: Range<i64>) -> Result<Vec<Adjustment>> {
    select(connection, "at >= ? AND at < ?", &values![times.start, times.end])
}

pub(crate) fn with_reference(
    connection: &Connection,
    tenant: &str,
    reference: &str,
) -> Result<Option<Adjustment>> {
    Ok(select(connection, "tenant = ? AND reference = ?", &values![tenant, reference])?.pop())
}

pub(crate) fn check_and_insert(
    connection: &Connection,
    actor: Actor,
    correction: Correction,
) -> Result<Adjustment, AdjustmentError> {
    check(connection, &correction)?;
    let adjustment = insert(connection, actor, correction)?;
    if usage::is_at_limit(connection, &adjustment.entry())? {
        Err(AdjustmentError::Overflow)
    } else {
        Ok(adjustment)
    }
}

/// A deleted tenant or a revoked key will do, since its last bill may need correcting.
fn check(connection: &Connection, correction: &Correction) -> Result<(), AdjustmentError> {
    let Correction { tenant, key_id, reference, .. } = correction;
    if !connection.exists("SELECT 1 FROM tenants WHERE name = ?", &values![tenant])? {
        return Err(AdjustmentError::NoSuchTenant);
    }
    let owned = "SELECT 1 FROM keys WHERE id = ? AND tenant = ?";
    if key_id.is_some() && !connection.exists(owned, &values![key_id.as_ref(), tenant])? {
        return Err(AdjustmentError::NoSuchKey);
    }
    let earlier = "SELECT id FROM adjustments WHERE tenant = ? AND reference = ?";
    let earlier = connection.value(earlier, &values![tenant, reference])?;
    earlier.map_or(Ok(()), |id| Err(AdjustmentError::Repeated(id)))
}

pub(super) fn insert(
    connection: &Connection,
    actor: Actor,
    correction: Correction,
) -> Result<Adjustment> {
    let id = random_name::<10>("adj_");
    let created_at = wall_clock::now();
    let Correction { at, tenant, key_id, end_user, model, tokens, cost, reason, reference } =
        &correction;
    let cost = cost.billionths();
    let values = values![
        &id,
        created_at,
        &actor.name,
        *at,
        tenant,
        key_id.as_ref(),
        end_user,
        model,
        *tokens,
        cost,
        reason,
        reference
    ];
    let sql = format!(
        "INSERT INTO adjustments ({COLUMNS}) VALUES ({}) RETURNING seq",
        places(values.len())
    );
    let seq = connection.value(&sql, &values)?.unwrap_or_default();
    let closed = "SELECT month FROM statements WHERE starts_at <= ?1 AND ends_at > ?1";
    let corrects = connection.value(closed, &values![correction.at])?;
    let adjustment =
        Adjustment { id, created_at, actor: actor.name.clone(), correction, corrects, seq };
    let correction @ Correction { at, tenant, end_user, .. } = &adjustment.correction;
    if let Some(name) = end_user {
        labels::register_end_user(connection, tenant, name, Some(created_at))?;
    }
    let spent = label_spend::Entry {
        at: *at,
        tenant,
        labels: correction.labels(),
        spend: correction.totals().into(),
    };
    label_spend::add(connection, [spent].into_iter())?;
    usage::add(connection, &[adjustment.entry()])?;
    actor.audit(connection, created_at, "adjustment.create", tenant, &adjustment)?;
    Ok(adjustment)
}

fn select(connection: &Connection, tests: &str, values: &[Value<'_>]) -> Result<Vec<Adjustment>> {
    let read = |row: &dyn Row| {
        let (id, created_at, actor, at, tenant, key_id) = row.take()?;
        let correction = Correction {
            at,
            tenant,
            key_id,
            end_user: row.get(6)?,
            model: row.get(7)?,
            tokens: row.get(8)?,
            cost: Money::from_billionths(row.get(9)?),
            reason: row.get(10)?,
            reference: row.get(11)?,
        };
        Ok(Adjustment {
            id,
            created_at,
            actor,
            correction,
            seq: row.get(12)?,
            corrects: row.get(13)?,
        })
    };
    let corrects = "SELECT month FROM statements
                    WHERE starts_at <= at AND ends_at > at AND last_adjustment < adjustments.seq";
    connection.all(
        &format!("SELECT {COLUMNS}, seq, ({corrects}) FROM adjustments WHERE {tests}"),
        values,
        read,
    )
}
