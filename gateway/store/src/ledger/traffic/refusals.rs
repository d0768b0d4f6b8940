//! Counts the requests that were refused, which have no receipts, into the rollups of traffic.
//!
//! A refusal costs an addition in memory. What a flood writes follows its tenants and models, and not its size.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tacho_core::api::error::Code;
use tacho_core::meter::summary::Summary;
use tacho_core::meter::traffic::TrafficSummary;

use super::progress::Progress;
use super::rows::{Batch, Group};
use super::spans::Span;
use crate::database::Database;
use crate::sql::{AdvisoryLock, Connection, Result, Transaction};
use crate::wall_clock;

/// The most groups, each of a second, a tenant and a model, that wait while the database is away.
const MAX_UNSTORED: usize = 20_000;

pub struct RefusalCounts {
    database: Arc<Database>,
    unstored: Arc<Unstored>,
    /// Held while counts are on their way, so that a later call to store them does not end before those have arrived.
    storing: Arc<tokio::sync::Mutex<()>>,
}

/// Its labels are configured names, and never a client's text.
pub struct CountedRefusal<'a> {
    pub tenant: Option<&'a Arc<str>>,
    pub model: Option<&'a Arc<str>>,
    pub code: Code,
    pub status: u16,
    /// How long it had waited for its first token, if it timed out in a queue.
    pub waited: Option<Duration>,
}

#[derive(Default)]
struct Unstored {
    groups: Mutex<HashMap<Group, TrafficSummary>>,
    has_overflowed: AtomicBool,
}

impl RefusalCounts {
    pub(crate) fn new(database: Arc<Database>) -> RefusalCounts {
        RefusalCounts { database, unstored: Arc::default(), storing: Arc::default() }
    }

    /// It counts in the second in which it began, as a receipt does.
    pub fn count(
        &self,
        CountedRefusal { tenant, model, code, status, waited }: CountedRefusal<'_>,
    ) {
        let began = wall_clock::now().before(waited.unwrap_or_default());
        let group = Group {
            second: Span::Second.floor(began.unix_us()),
            tenant: tenant.cloned(),
            model: model.cloned(),
            upstream: None,
        };
        self.unstored.update(group, |summary| summary.add_refusal(code, status, waited));
    }

    /// Stores what has been counted. After an error, that waits for the next call.
    pub async fn store(&self) -> Result<()> {
        let storing = self.storing.clone().lock_owned().await;
        if self.unstored.groups.lock().is_empty() {
            return Ok(());
        }
        let unstored = self.unstored.clone();
        let store = move |connection: &Connection| {
            let _storing = storing;
            unstored.store(connection)
        };
        self.database.run(store).await
    }
}

impl Unstored {
    fn update(&self, group: Group, edit: impl FnOnce(&mut TrafficSummary)) {
        let mut groups = self.groups.lock();
        if groups.len() < MAX_UNSTORED || groups.contains_key(&group) {
            edit(groups.entry(group).or_default());
        } else if !self.has_overflowed.swap(true, Ordering::Relaxed) {
            drop(groups);
            tracing::warn!(
                "too many counts of refusals wait for the database, so traffic will lack some"
            );
        }
    }

    fn store(&self, connection: &Connection) -> Result<()> {
        let transaction = connection.write(AdvisoryLock::Traffic)?;
        let mut batch = Batch::default();
        batch.traffic = std::mem::take(&mut *self.groups.lock());
        if let Err(error) = add(&transaction, &batch) {
            for (group, counted) in batch.traffic {
                self.update(group, |summary| summary.merge(&counted));
            }
            return Err(error);
        }
        self.has_overflowed.store(false, Ordering::Relaxed);
        // A commit that gives an error may have been made, so its counts are not tried again.
        transaction.commit()
    }
}

fn add(transaction: &Transaction<'_>, batch: &Batch) -> Result<()> {
    let mut progress = Progress::read(transaction)?;
    progress.horizons = progress.horizons.at(wall_clock::now().unix_us());
    batch.store(transaction, progress.horizons)?;
    progress.write(transaction)
}
