//! Erases names from the shipped receipts that an outbox still keeps, after any replica has erased them in PostgreSQL.
//!
//! The names are nowhere any more, so it goes by the ids of the receipts that have lost theirs. After a long stop
//! those may be millions, so it takes a page at a time, and the shipper ships in between.

use tacho_core::meter::receipt::Receipt;

use super::erasure::ERASED;
use crate::facts::{self, Fact};
use crate::sql::{AdvisoryLock, Connection, Json, Result, values};

const RECEIPTS_AT_ONCE: usize = 2_000;

/// A receipt's `started_at` and `seq`, by which the index of end users is ordered.
type Position = (i64, i64);

#[derive(Default)]
pub(super) struct OutboxErasure {
    /// The time of the latest erasure that a pass has begun for.
    followed: Option<i64>,
    /// Where the pass that is under way has got to.
    position: Option<Position>,
    /// Whether that pass has erased a name, which the write-ahead log may still hold.
    has_erased: bool,
}

impl OutboxErasure {
    /// Erases one page, if an erasure is yet to be followed. It tells whether there may be more.
    pub fn advance(&mut self, primary: &Connection, local: &Connection) -> Result<bool> {
        let after = match self.position {
            Some(position) => position,
            None => {
                let latest = facts::get(primary, Fact::ErasedAt)?;
                if latest == std::mem::replace(&mut self.followed, latest) {
                    return Ok(false);
                }
                *self.position.insert((i64::MIN, 0))
            }
        };
        let page = erased_after(primary, local, after)?;
        self.has_erased |= erase(local, page.iter().map(|(id, _)| id))? > 0;
        self.position = page.get(RECEIPTS_AT_ONCE - 1).map(|(_, position)| *position);
        if self.position.is_none() && std::mem::take(&mut self.has_erased) {
            // The write-ahead log has the pages as they were. If a reader is in the way, they are overwritten in time.
            let _ = local.script("PRAGMA wal_checkpoint(TRUNCATE)");
        }
        Ok(true)
    }
}

/// A page of the erased receipts that started within the time that the outbox covers.
fn erased_after(
    primary: &Connection,
    local: &Connection,
    after: Position,
) -> Result<Vec<(String, Position)>> {
    let end = |order| {
        let sql = format!("SELECT receipt FROM outbox ORDER BY id {order} LIMIT 1");
        local.value::<Json<Receipt>>(&sql, &[])
    };
    let (Some(Json(first)), Some(Json(last))) = (end("ASC")?, end("DESC")?) else {
        return Ok(Vec::new());
    };
    let (started_at, seq) = after.max((first.started_at.unix_us(), 0));
    // The bounds on `id` spare PostgreSQL the other partitions.
    let sql = "SELECT id, started_at, seq FROM receipts
               WHERE end_user = ? AND (started_at, seq) > (?, ?) AND started_at <= ? AND id BETWEEN ? AND ?
               ORDER BY started_at, seq LIMIT ?";
    let (from, to, most) = (first.id.as_str(), last.id.as_str(), RECEIPTS_AT_ONCE as i64);
    let values = values![ERASED, started_at, seq, last.started_at, from, to, most];
    primary.all(sql, &values, |row| row.take().map(|(id, started_at, seq)| (id, (started_at, seq))))
}

/// Tells how many of these receipts still had a name.
fn erase<'a>(local: &Connection, ids: impl ExactSizeIterator<Item = &'a String>) -> Result<u64> {
    if ids.len() == 0 {
        return Ok(0);
    }
    let sql = "UPDATE outbox SET receipt = json_set(receipt, '$.end_user', ?1)
               WHERE id = ?2 AND receipt ->> 'end_user' <> ?1";
    let transaction = local.write(AdvisoryLock::Tidying)?;
    let counts = transaction.execute_each(sql, ids.map(|id| values![ERASED, id]))?;
    transaction.commit()?;
    Ok(counts.iter().sum())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::fixtures::{database, in_memory};
    use crate::ledger::{outbox, rows, tests};
    use crate::migrations::REPLICA;

    fn of(name: &str, started_at_ms: i64) -> Receipt {
        let (tenant, key_id, end_user) = ("a".into(), "a1".into(), Some(name.into()));
        Receipt { tenant, key_id, end_user, ..tests::receipt(started_at_ms) }
    }

    fn names_in(local: &Connection) -> Vec<String> {
        let sql = "SELECT receipt ->> 'end_user' FROM outbox ORDER BY seq";
        local.all(sql, &[], |row| row.get(0)).unwrap()
    }

    #[test]
    fn an_erasure_is_followed_a_page_at_a_time_and_so_is_one_that_comes_meanwhile() {
        let (primary, local) = (database(), in_memory(REPLICA));
        let kept = [of("ann", 10), of("bob", 11), of("ann", 12), of("cy", 13)];
        // Other replicas' receipts: a page from before the outbox, and one that starts in the same millisecond as one of its own.
        let others = [5, 12].map(|time| (0..RECEIPTS_AT_ONCE).map(move |_| of("ann", time)));
        let others: Vec<_> = others.into_iter().flatten().collect();
        rows::insert(&primary, &others.iter().chain(&kept).collect::<Vec<_>>()).unwrap();
        outbox::insert(&local, &kept.each_ref()).unwrap();
        let erase_in_primary = |name: &str, time: i64| {
            let sql = "UPDATE receipts SET end_user = ? WHERE end_user = ?";
            primary.execute(sql, &values![ERASED, name]).unwrap();
            facts::set(&primary, Fact::ErasedAt, time).unwrap();
        };
        let mut erasure = OutboxErasure::default();
        assert!(!erasure.advance(&primary, &local).unwrap());

        erase_in_primary("ann", 1);
        assert!(erasure.advance(&primary, &local).unwrap());
        assert_eq!(names_in(&local), [ERASED, "bob", "ann", "cy"]);
        erase_in_primary("bob", 2);
        assert!(erasure.advance(&primary, &local).unwrap());
        assert_eq!(names_in(&local), [ERASED, "bob", ERASED, "cy"]);
        let pages = (0..9).take_while(|_| erasure.advance(&primary, &local).unwrap()).count();
        assert_eq!(pages, 2);
        assert_eq!(names_in(&local), [ERASED, ERASED, ERASED, "cy"]);
    }
}
