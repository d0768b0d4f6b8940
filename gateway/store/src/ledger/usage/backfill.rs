//! Adds the receipts of earlier formats to the totals by unit, by served model and by label, a batch at a time, while the
//! gateway serves.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;

use super::rollups;
use super::scope::Entry;
use crate::facts::{self, Fact};
use crate::ledger::{label_spend, labels, rows, search};
use crate::sql::{AdvisoryLock, Connection, Json, Result, values};
use crate::wall_clock;

/// Few enough that new receipts do not wait long for the database.
const BATCH: i64 = 4_000;

/// An older process may go on storing receipts while it drains, or until a rolling upgrade reaches it.
const OLDER_PROCESSES_GONE_AFTER: Duration = Duration::from_secs(7 * 24 * 3_600);

/// It is in `facts` for as long as there may be work.
#[derive(Serialize, Deserialize)]
struct Progress {
    /// The `seq` up to which every receipt has been looked at.
    done: i64,
    /// The last `seq` when the store was migrated.
    needed: i64,
    /// In microseconds.
    migrated_at: i64,
}

#[derive(Default)]
pub(in crate::ledger) struct Backfill {
    is_over: bool,
    is_failing: bool,
    is_behind: bool,
}

impl Backfill {
    /// Does one batch, if there is any work. Tells whether old receipts may be deleted, which loses their lines.
    pub fn advance(&mut self, connection: &Connection) -> bool {
        if self.is_over {
            return true;
        }
        let result = add_batch(connection);
        if let (Err(error), false) = (&result, self.is_failing) {
            tracing::warn!("older receipts cannot be added to the totals by unit yet: {error}");
        }
        self.is_failing = result.is_err();
        self.is_over = matches!(result, Ok(None));
        let Ok(progress) = result else { return false };
        let is_behind = progress.is_some_and(|progress| progress.done < progress.needed);
        self.is_behind = is_behind;
        !is_behind
    }

    /// Whether budgets that are read now lack some of what was spent before the migration.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }
}

/// The share of the older receipts that has been added, in percent, unless that is all of them.
pub(in crate::ledger) fn unfinished(connection: &Connection) -> Result<Option<i64>> {
    let progress = facts::get_json::<Progress>(connection, Fact::Backfill)?;
    let unfinished = progress.filter(|progress| progress.done < progress.needed);
    Ok(unfinished.map(|progress| progress.done * 100 / progress.needed))
}

/// Returns `None` once nothing can be left to do.
fn add_batch(connection: &Connection) -> Result<Option<Progress>> {
    let Some(progress) = facts::get_json::<Progress>(connection, Fact::Backfill)? else {
        return Ok(None);
    };
    let is_due_to_end = wall_clock::now()
        > Timestamp::from_unix_us(progress.migrated_at).after(OLDER_PROCESSES_GONE_AFTER);
    // Asked first, so that a round with little to do takes no lock. The cursor may lag by a batch of new receipts.
    let pending = "SELECT 1 FROM receipts WHERE seq > ?1 AND (lines IS NULL OR seq > ?2)";
    let is_pending = progress.done < progress.needed
        || connection.exists(pending, &values![progress.done, progress.done + BATCH])?;
    if !is_pending && !is_due_to_end {
        return Ok(Some(progress));
    }

    let last = search::last_number(connection)?;
    let transaction = connection.write(AdvisoryLock::Tidying)?;
    // Read again under the lock, since another process may have done this batch.
    let Some(progress) = facts::get_json::<Progress>(&transaction, Fact::Backfill)? else {
        return Ok(None);
    };
    let first = transaction
        .value("SELECT min(seq) FROM receipts WHERE seq > ?", &values![progress.done])?;
    let end = first.map_or(last, |first: i64| last.min(first + BATCH - 1)).max(progress.done);
    let sql = format!(
        "SELECT {} FROM receipts WHERE seq > ? AND seq <= ? AND lines IS NULL",
        rows::COLUMNS
    );
    let receipts = transaction.all(&sql, &values![progress.done, end], rows::read)?;
    labels::register_unfolded(&transaction, &receipts)?;
    label_spend::add(&transaction, receipts.iter().map(label_spend::Entry::of))?;
    rollups::add_units_and_fallbacks(
        &transaction,
        &receipts.iter().map(Entry::of).collect::<Vec<_>>(),
    )?;

    let progress = (end < last || !is_due_to_end).then_some(Progress { done: end, ..progress });
    match &progress {
        Some(progress) => facts::set(&transaction, Fact::Backfill, Json(progress))?,
        None => facts::remove(&transaction, Fact::Backfill)?,
    }
    transaction.commit().map(|()| progress)
}
