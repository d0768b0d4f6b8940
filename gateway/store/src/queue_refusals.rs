//! Counts of the requests that an upstream had no room for. They have no receipts, but count against its capacity.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tacho_core::meter::time::Timestamp;

use super::database::Database;
use super::sql::{AdvisoryLock, Connection, Result, Row, values};
use crate::wall_clock;

const KEPT_FOR: Duration = Duration::from_secs(92 * 24 * 3_600);

/// The most rows that wait while the database is away, and the most that are read for one report.
const MAX_UNSTORED: usize = 10_000;
const MAX_READ: u32 = 500_000;

pub struct QueueRefusals {
    database: Arc<Database>,
    unstored: Mutex<HashMap<Key, QueueRefusal>>,
}

/// A model, an upstream and a second.
type Key = (Arc<str>, Arc<str>, i64);

/// Those of one second.
#[derive(Clone)]
pub struct QueueRefusal {
    /// The time of the first.
    pub at: Timestamp,
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    pub requests: u32,
}

impl QueueRefusals {
    pub(super) fn new(database: Arc<Database>) -> QueueRefusals {
        QueueRefusals { database, unstored: Mutex::default() }
    }

    pub fn note(&self, model: &Arc<str>, upstream: &Arc<str>) {
        let at = wall_clock::now();
        self.add(QueueRefusal {
            at,
            model: model.clone(),
            upstream: upstream.clone(),
            requests: 1,
        });
    }

    /// Stores what has been noted, and deletes what is old. After an error, they wait for the next call.
    pub async fn store(&self) -> Result<()> {
        let noted: Vec<QueueRefusal> =
            std::mem::take(&mut *self.unstored.lock()).into_values().collect();
        if noted.is_empty() {
            return Ok(());
        }
        let rows = noted.clone();
        let insert = move |connection: &Connection| {
            let transaction = connection.write(AdvisoryLock::Tidying)?;
            let rows =
                rows.iter().map(|row| values![row.at, &row.model, &row.upstream, row.requests]);
            transaction.execute_each("INSERT INTO queue_refusals VALUES (?, ?, ?, ?)", rows)?;
            let horizon = wall_clock::now().before(KEPT_FOR);
            transaction.execute("DELETE FROM queue_refusals WHERE at < ?", &values![horizon])?;
            transaction.commit()
        };
        self.database.run(insert).await.inspect_err(|_| {
            for refusal in noted {
                self.add(refusal);
            }
        })
    }

    pub async fn within(&self, times: Range<Timestamp>) -> Result<Vec<QueueRefusal>> {
        self.store().await?;
        let sql = "SELECT at, model, upstream, requests FROM queue_refusals WHERE at >= ? AND at < ? ORDER BY at DESC LIMIT ?";
        let read = |row: &dyn Row| {
            Ok(QueueRefusal {
                at: row.get(0)?,
                model: row.get(1)?,
                upstream: row.get(2)?,
                requests: row.get(3)?,
            })
        };
        self.database
            .run(move |connection| {
                connection.all(sql, &values![times.start, times.end, MAX_READ], read)
            })
            .await
    }

    fn add(&self, refusal: QueueRefusal) {
        let key =
            (refusal.model.clone(), refusal.upstream.clone(), refusal.at.unix_us() / 1_000_000);
        let mut unstored = self.unstored.lock();
        if let Some(known) = unstored.get_mut(&key) {
            known.requests = known.requests.saturating_add(refusal.requests);
        } else if unstored.len() < MAX_UNSTORED {
            unstored.insert(key, refusal);
        }
    }
}
