//! The results of benchmarks. They belong to no tenant, so they are kept apart from the ledger.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::receipt::{EngineTimes, Method, Word};
use tacho_core::meter::time::Timestamp;

use super::StoreError;
use super::database::Database;
use super::secrets::random_name;
use super::sql::{AdvisoryLock, Connection, Json, Row, values};

const KEPT: i64 = 10_000;

pub struct Benchmarks(pub(super) Arc<Database>);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Benchmark {
    pub id: String,
    pub at: Timestamp,
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    /// How many other requests the upstream had from this gateway when it began.
    pub in_flight: u32,
    /// This field and the next three are a receipt's `speed`.
    pub method: Method,
    pub tokens: u64,
    pub ms: f64,
    pub tokens_per_second: f64,
    pub input_tokens: Option<u64>,
    pub ttft_ms: Option<f64>,
    pub itl_ms: Option<f64>,
    pub engine: EngineTimes,
    pub flags: Vec<Word>,
}

impl Benchmark {
    pub fn new_id() -> String {
        random_name::<10>("bench_")
    }
}

impl Benchmarks {
    pub async fn keep(&self, benchmark: Benchmark) -> Result<(), StoreError> {
        let keep = move |connection: &Connection| {
            let transaction = connection.write(AdvisoryLock::Tidying)?;
            let insert = "INSERT INTO benchmarks (benchmark) VALUES (?)";
            transaction.execute(insert, &values![Json(&benchmark)])?;
            let prune = "DELETE FROM benchmarks WHERE seq <= (SELECT max(seq) FROM benchmarks) - ?";
            transaction.execute(prune, &values![KEPT])?;
            transaction.commit()
        };
        self.0.run(keep).await
    }

    /// Newest first, each with its number.
    pub async fn list(&self, before: i64, limit: u32) -> Result<Vec<(Benchmark, i64)>, StoreError> {
        let sql = "SELECT benchmark, seq FROM benchmarks WHERE seq < ? ORDER BY seq DESC LIMIT ?";
        let read = |row: &dyn Row| row.take().map(|(Json(benchmark), seq)| (benchmark, seq));
        self.0.run(move |connection| connection.all(sql, &values![before, limit], read)).await
    }
}
