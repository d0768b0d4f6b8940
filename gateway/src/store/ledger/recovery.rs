//! Takes over what dead processes left: receipts in their journals, and requests they had open.

use std::collections::BTreeSet;

use rusqlite::{Connection, TransactionBehavior};

use super::journal::Journal;
use super::rows;
use crate::store::StoreError;

pub(super) fn recover(connection: &mut Connection, journal: &Journal) -> Result<(), StoreError> {
    let mut processes: BTreeSet<String> = connection
        .prepare_cached("SELECT DISTINCT process FROM open_requests WHERE process <> ?")?
        .query_map([&journal.process], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    processes.extend(journal.neighbours()?);

    for process in processes {
        let Some(orphan) = journal.orphan(&process)? else { continue };
        let finished = orphan.receipts()?;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let open = rows::take_open(&transaction, &process)?;
        // The first receipt for an id stands, so a request that did finish is not marked interrupted.
        let recovered = rows::insert(&transaction, &finished)?;
        let interrupted = rows::insert(&transaction, &open)?;
        transaction.commit()?;
        orphan.remove()?;
        if recovered + interrupted > 0 {
            log::warn!(
                "{process} died: {recovered} receipts were recovered and {interrupted} requests were interrupted"
            );
        }
    }
    Ok(())
}
