//! The causes of cache misses, ranked by what they lost.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::inference::{CacheCause, UnknownReason};
use tacho_core::meter::time::rounded;
use tacho_core::pricing::Money;

use super::{Filter, Ledger};
use crate::sql::{Connection, Result, Row};

/// What a report of misses or of costs is grouped by.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    Tenant,
    Key,
    Model,
}

/// One cause in one group.
#[derive(Debug, Serialize, JsonSchema)]
pub struct CacheMisses {
    /// The tenant, key or model that the report is grouped by.
    pub name: String,
    pub cause: String,
    /// Why the cause is unknown.
    pub reason: Option<String>,
    pub requests: i64,
    pub lost_tokens: Option<i64>,
    pub lost_ms: Option<f64>,
    pub lost_cost: Option<Money>,
    /// The latest of those requests.
    pub example: String,
}

impl Grouping {
    pub fn choose<T>(self, tenant: T, key: T, model: T) -> T {
        match self {
            Grouping::Tenant => tenant,
            Grouping::Key => key,
            Grouping::Model => model,
        }
    }
}

impl Ledger {
    /// By money, then by time, then by tokens. Hits and first turns lose nothing, and so come last.
    pub async fn cache_misses(
        &self,
        filter: Filter,
        grouping: Grouping,
        most: u32,
    ) -> Result<Vec<CacheMisses>> {
        self.catch_up().await;
        self.primary_database.run(move |connection| rank(connection, &filter, grouping, most)).await
    }
}

fn rank(
    connection: &Connection,
    filter: &Filter,
    grouping: Grouping,
    most: u32,
) -> Result<Vec<CacheMisses>> {
    let group = grouping.choose("tenant", "key_id", "model");
    let (source, values) = filter.source(connection);
    let unknown: &str = CacheCause::Unknown.into();
    let no_count: &str = UnknownReason::NoCachedCount.into();
    // The sums are of floats, which cannot overflow, and are exact up to nine million of any currency.
    let sum = |column: &str| format!("sum(CAST(cache_lost_{column} AS DOUBLE PRECISION))");
    let [tokens, ms, cost] = ["tokens", "ms", "cost"].map(sum);
    let sql = format!(
        "SELECT {group}, coalesce(cache_cause, '{unknown}'), CASE WHEN cache_cause IS NULL THEN '{no_count}' ELSE cache_reason END,
                count(*), {tokens}, {ms}, {cost}, max(id)
         {source} AND (cache_cause IS NOT NULL OR (cached_input_tokens IS NULL AND outcome = 'ok' AND output_tokens > 0))
         GROUP BY 1, 2, 3
         ORDER BY coalesce({cost}, 0) DESC, coalesce({ms}, 0) DESC, coalesce({tokens}, 0) DESC, 1, 2, 3 LIMIT {most}"
    );
    connection.all(&sql, &values, |row: &dyn Row| {
        Ok(CacheMisses {
            name: row.get(0)?,
            cause: row.get(1)?,
            reason: row.get(2)?,
            requests: row.get(3)?,
            lost_tokens: row.get::<Option<f64>>(4)?.map(|tokens| tokens as i64),
            lost_ms: row.get::<Option<f64>>(5)?.map(rounded),
            lost_cost: row
                .get::<Option<f64>>(6)?
                .map(|billionths| Money::from_billionths(billionths as i64)),
            example: row.get(7)?,
        })
    })
}
