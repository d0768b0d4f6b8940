//! Deletes old receipts. Their totals stay, since those were added up when they were stored.

use std::time::{Duration, SystemTime};

use tacho_core::meter::time::Timestamp;

use crate::facts::{self, Fact};
use crate::replicas;
use crate::sql::{AdvisoryLock, Connection, Result, values};

/// Few enough that a round stays short.
const PRUNED_IN_A_ROUND: usize = 2_000;

/// How long before it is stored a receipt may have started.
const LONGEST_REQUEST_US: i64 = 24 * 3_600_000_000;

pub(super) struct Retention {
    kept_for: Option<Duration>,
    is_failing: bool,
}

impl Retention {
    pub fn new(kept_for: Option<Duration>) -> Retention {
        Retention { kept_for, is_failing: false }
    }

    /// Deletes more receipts than were just `stored`, so that pruning never falls behind.
    pub fn prune_some(&mut self, connection: &Connection, stored: usize) {
        let horizon = self.kept_for.and_then(|kept| SystemTime::now().checked_sub(kept));
        let Some(horizon) = horizon else { return };
        let result = cutoff_before_unshipped(connection, horizon.into())
            .and_then(|horizon| prune(connection, horizon, PRUNED_IN_A_ROUND + stored));
        if let (Err(error), false) = (&result, self.is_failing) {
            tracing::warn!("old receipts cannot be deleted yet: {error}");
        }
        self.is_failing = result.is_err();
    }
}

/// A stalled replica may ship again what it has shipped, which would count twice if it had been deleted.
fn cutoff_before_unshipped(connection: &Connection, horizon: Timestamp) -> Result<Timestamp> {
    let Connection::Postgres(_) = connection else { return Ok(horizon) };
    let since = replicas::stalled_since(connection)?;
    Ok(since
        .map_or(horizon, |since| horizon.min(Timestamp::from_unix_us(since - LONGEST_REQUEST_US))))
}

/// Deletes the oldest receipts that started before `horizon`, up to `most` of them.
pub(super) fn prune(connection: &Connection, horizon: Timestamp, most: usize) -> Result<()> {
    const OLDEST: &str =
        "SELECT seq FROM receipts WHERE started_at < ?1 ORDER BY started_at LIMIT ?2";
    let values = values![horizon, most as i64];
    // Asked first, so that a round with nothing to do takes no lock.
    if !connection.exists(OLDEST, &values)? {
        return Ok(());
    }
    let transaction = connection.write(AdvisoryLock::Tidying)?;
    transaction.execute(&format!("DELETE FROM receipts WHERE seq IN ({OLDEST})"), &values)?;
    let horizon = pruned_before(&transaction)?.map_or(horizon, |earlier| earlier.max(horizon));
    facts::set(&transaction, Fact::PrunedBefore, horizon)?;
    transaction.commit()
}

/// The time from which every receipt is still there, if any was ever deleted.
pub(super) fn pruned_before(connection: &Connection) -> Result<Option<Timestamp>> {
    Ok(facts::get(connection, Fact::PrunedBefore)?.map(Timestamp::from_unix_us))
}
