//! Deletes old receipts. Their totals stay, since those were added up when they were stored.

use rusqlite::{Connection, Result, TransactionBehavior, params};

use crate::meter::time::Timestamp;
use crate::store::facts::{self, Fact};

/// Deletes the oldest receipts that started before `horizon`, up to `most` of them.
pub(super) fn prune(connection: &mut Connection, horizon: Timestamp, most: usize) -> Result<()> {
    const OLDEST: &str =
        "SELECT seq FROM receipts WHERE started_at < ?1 ORDER BY started_at LIMIT ?2";
    let values = params![horizon, most as i64];
    // Asked first, so that a round with nothing to do takes no lock.
    if !connection.prepare_cached(OLDEST)?.exists(values)? {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    transaction.execute(&format!("DELETE FROM receipts WHERE seq IN ({OLDEST})"), values)?;
    let horizon = pruned_before(&transaction)?.map_or(horizon, |earlier| earlier.max(horizon));
    facts::set(&transaction, Fact::PrunedBefore, horizon)?;
    transaction.commit()
}

/// The time from which every receipt is still there, if any was ever deleted.
pub(super) fn pruned_before(connection: &Connection) -> Result<Option<Timestamp>> {
    facts::get(connection, Fact::PrunedBefore)
}
