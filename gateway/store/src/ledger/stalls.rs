//! The stalls of a period: their sums, the streams that stood still longest, and the prompts that held up the most.

use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::rounded;

use super::rows::{self, COLUMNS};
use super::{Filter, Ledger};
use crate::sql::{Connection, Result, Row};

const MAX_RANKED: u32 = 20;

#[derive(Serialize, JsonSchema)]
pub struct StallRanking {
    /// The requests for which it is known how long they stood still.
    timed_requests: i64,
    stalled_requests: i64,
    stalled_ms: f64,
    unexplained_ms: f64,
    /// Up to 20, by `stalls.ms`.
    stalled: Vec<Receipt>,
    /// Up to 20, by `stalls.caused_ms`.
    causes: Vec<Receipt>,
}

impl Ledger {
    /// Its receipts are as a tenant may see them.
    pub async fn stalls(&self, filter: Filter) -> Result<StallRanking> {
        self.catch_up().await;
        self.primary_database.run(move |connection| rank(&*connection.snapshot()?, &filter)).await
    }
}

fn rank(connection: &Connection, filter: &Filter) -> Result<StallRanking> {
    let (source, values) = filter.source(connection);
    let json = connection.either("stalls", "CAST(stalls AS JSON)");
    let [ms, caused, unexplained] = ["ms", "caused_ms", "unexplained_ms"]
        .map(|member| format!("CAST({json} ->> '{member}' AS DOUBLE PRECISION)"));
    let worst = |figure: &str, found: i64| -> Result<Vec<Receipt>> {
        // Each ranking reads the whole period again.
        if found == 0 {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT {COLUMNS} {source} AND {figure} > 0 ORDER BY {figure} DESC, seq LIMIT {MAX_RANKED}"
        );
        connection.all(&sql, &values, |row| rows::read(row).map(Receipt::published))
    };
    let sql = format!(
        "SELECT count({ms}), count(CASE WHEN {ms} > 0 THEN 1 END), count(CASE WHEN {caused} > 0 THEN 1 END),
                sum({ms}), sum({unexplained}) {source} AND stalls IS NOT NULL"
    );
    let sums: (i64, i64, i64, Option<f64>, Option<f64>) =
        connection.all(&sql, &values, |row: &dyn Row| row.take())?.pop().unwrap_or_default();
    let (timed_requests, stalled_requests, causing_requests, stalled_ms, unexplained_ms) = sums;
    Ok(StallRanking {
        timed_requests,
        stalled_requests,
        stalled_ms: rounded(stalled_ms.unwrap_or(0.0)),
        unexplained_ms: rounded(unexplained_ms.unwrap_or(0.0)),
        stalled: worst(&ms, stalled_requests)?,
        causes: worst(&caused, causing_requests)?,
    })
}
