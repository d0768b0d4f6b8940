//! Takes over what dead processes left: receipts in their journals, and requests they had open.

use std::collections::BTreeSet;

use tacho_core::meter::receipt::Receipt;

use super::journal::Journal;
use super::{InsertReceipts, rows};
use crate::sql::{AdvisoryLock, Connection, Result, values};

pub(super) fn recover(
    connection: &Connection,
    journal: &Journal,
    insert_fn: InsertReceipts,
) -> Result<()> {
    let sql = "SELECT DISTINCT process FROM open_requests WHERE process <> ?";
    let noted = connection.all(sql, &values![&journal.process], |row| row.get::<String>(0))?;
    let mut processes = BTreeSet::from_iter(noted);
    processes.extend(journal.other_journals()?);

    for process in processes {
        let Some(orphan) = journal.orphan(&process)? else { continue };
        let finished: Vec<_> = orphan.receipts()?.into_iter().map(Receipt::with_lines).collect();
        let transaction = connection.write_with_shared_lock(AdvisoryLock::Numbering)?;
        let open = rows::take_open(&transaction, &process)?;
        // The first receipt for an id stands, so a request that did finish is not marked interrupted.
        let recovered = insert_fn(&transaction, &Vec::from_iter(&finished))?;
        let interrupted = insert_fn(&transaction, &Vec::from_iter(&open))?;
        transaction.commit()?;
        orphan.remove()?;
        if recovered + interrupted > 0 {
            tracing::warn!(
                "{process} died: {recovered} receipts were recovered and {interrupted} requests were interrupted"
            );
        }
    }
    Ok(())
}
