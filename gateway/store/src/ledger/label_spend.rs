//! What each end user and each tag has spent, for their budgets.
//!
//! It has every end user, folded or not, by the quarter of an hour. Quarters that no month reaches any more are merged
//! into one row. Those of a folded name are dropped instead, unless a total budget needs them.

use std::collections::BTreeMap;
use std::time::Duration;

use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Windows;
use tacho_core::quota::{Labels, Spend};

use super::labels::Kind;
use crate::StoreError;
use crate::directory::has_total_budget_for_end_users;
use crate::sql::{AdvisoryLock, Connection, Result, Row, saturated, saturating_sum, values};

const QUARTER_US: i64 = 15 * 60 * 1_000_000;

/// Longer than any month, in any zone.
const QUARTERS_KEPT_FOR: Duration = Duration::from_secs(40 * 24 * 3_600);

/// One receipt or one adjustment.
pub(super) struct Entry<'a> {
    pub at: Timestamp,
    pub tenant: &'a str,
    pub labels: Labels<'a>,
    pub spend: Spend,
}

impl<'a> Entry<'a> {
    pub fn of(receipt: &'a Receipt) -> Entry<'a> {
        Entry {
            at: receipt.started_at,
            tenant: &receipt.tenant,
            labels: Labels::of(receipt),
            spend: Spend::of(receipt),
        }
    }
}

/// Adds what has just been stored, in the same transaction.
pub(super) fn add<'a>(
    connection: &Connection,
    entries: impl Iterator<Item = Entry<'a>>,
) -> Result<()> {
    let mut sums = BTreeMap::<_, Spend>::new();
    for Entry { at, tenant, labels, spend } in
        entries.filter(|entry| entry.spend != Spend::default())
    {
        let start = at.unix_us() - at.unix_us().rem_euclid(QUARTER_US);
        let key_id = labels.key_id.map_or("", |id| id);
        let end_user = labels.end_user.map(|name| (Kind::EndUser, name.to_owned()));
        for (kind, name) in
            end_user.into_iter().chain(labels.tag_pairs().map(|pair| (Kind::Tag, pair)))
        {
            sums.entry((tenant, kind.into(), name, key_id, start)).or_default().add(spend);
        }
    }
    upsert(connection, sums)
}

/// The sums are by tenant, kind, name, key and start.
fn upsert(
    connection: &Connection,
    sums: BTreeMap<(&str, &str, String, &str, i64), Spend>,
) -> Result<()> {
    if sums.is_empty() {
        return Ok(());
    }
    let sum = |column| {
        let [in_sqlite, in_postgres] =
            saturating_sum(&format!("label_spend.{column}"), &format!("excluded.{column}"));
        format!("{column} = {}", connection.either(in_sqlite, in_postgres))
    };
    let sql = format!(
        "INSERT INTO label_spend VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, kind, name, key_id, start) DO UPDATE SET {}",
        ["tokens", "cached_tokens", "cost"].map(sum).join(", ")
    );
    let rows = sums.into_iter().map(|((tenant, kind, name, key_id, start), spend)| {
        let [tokens, cached, cost] = [spend.tokens, spend.cached, spend.cost].map(saturated);
        values![tenant, kind, name, key_id, start, tokens, cached, cost]
    });
    connection.execute_each(&sql, rows).map(drop)
}

/// What a name has spent in each of the windows, with one key or with all.
pub(super) fn read(
    connection: &Connection,
    (tenant, kind, name): (&str, Kind, &str),
    key_id: Option<&str>,
    windows: &Windows,
) -> Result<[Spend; 4]> {
    let of_key = if key_id.is_some() { " AND key_id = ?" } else { "" };
    let sql = format!(
        "SELECT tokens, cached_tokens, cost, start FROM label_spend WHERE tenant = ? AND kind = ? AND name = ?{of_key}"
    );
    let mut values = Vec::from(values![tenant, <&str>::from(kind), name]);
    values.extend(key_id.map(Into::into));
    let mut sums = [Spend::default(); 4];
    connection.each(&sql, &values, |row| {
        let (spend, start) = (spend_in(row)?, row.get(3)?);
        for (sum, _) in
            sums.iter_mut().zip(windows.each).filter(|(_, window)| window.contains(start))
        {
            sum.add(spend);
        }
        Ok::<_, StoreError>(())
    })?;
    Ok(sums)
}

/// Merges up to `most` of the quarters that are too old for any budget but a total.
pub(super) fn merge_old_quarters(
    connection: &Connection,
    now: Timestamp,
    most: usize,
) -> Result<()> {
    const KEY: &str = "tenant, kind, name, key_id, start";
    let oldest = format!(
        "SELECT {KEY} FROM label_spend WHERE start > 0 AND start < ?1 ORDER BY start LIMIT ?2"
    );
    let values = values![now.before(QUARTERS_KEPT_FOR), most as i64];
    // Asked first, so that a round with nothing to do takes no lock.
    if !connection.exists(&oldest, &values)? {
        return Ok(());
    }
    let transaction = connection.write(AdvisoryLock::Tidying)?;
    // The rows are deleted one by one, since for a key that is `IN` a subquery SQLite would scan the whole table.
    let sql = format!(
        "DELETE FROM label_spend WHERE ({KEY}) = (?, ?, ?, ?, ?) RETURNING tokens, cached_tokens, cost, tenant, kind, name, key_id,
         name = '' OR EXISTS (
             SELECT 1 FROM labels WHERE (labels.tenant, labels.kind, labels.name) = (label_spend.tenant, label_spend.kind, label_spend.name)
         )"
    );
    let read = |row: &dyn Row| {
        Ok((spend_in(row)?, [row.get(3)?, row.get(4)?, row.get(5)?, row.get(6)?], row.get(7)?))
    };
    let keys: Vec<(String, String, String, String, i64)> =
        transaction.all(&oldest, &values, |row| row.take())?;
    let mut deleted: Vec<(Spend, [String; 4], bool)> = Vec::new();
    for (tenant, kind, name, key_id, start) in keys {
        deleted.extend(transaction.all(&sql, &values![tenant, kind, name, key_id, start], read)?);
    }
    let mut sums = BTreeMap::<_, Spend>::new();
    let mut keeps_all = BTreeMap::new();
    for (_, [tenant, ..], _) in deleted.iter().filter(|(.., is_unfolded)| !is_unfolded) {
        if !keeps_all.contains_key(tenant) {
            keeps_all.insert(tenant, has_total_budget_for_end_users(&transaction, tenant)?);
        }
    }
    let kept =
        deleted.iter().filter(|(_, [tenant, ..], is_unfolded)| *is_unfolded || keeps_all[tenant]);
    for (spend, [tenant, kind, name, key_id], _) in kept {
        sums.entry((&**tenant, &**kind, name.clone(), &**key_id, 0)).or_default().add(*spend);
    }
    upsert(&transaction, sums)?;
    transaction.commit()
}

fn spend_in(row: &dyn Row) -> Result<Spend> {
    let (tokens, cached, cost): (i64, i64, i64) = row.take()?;
    Ok(Spend { tokens: tokens.into(), cached: cached.into(), cost: cost.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::fixtures::{DAY_MS, FIRST_MS, database};

    #[test]
    fn old_quarters_are_merged_a_few_at_a_time_and_the_total_stays() {
        let connection = database();
        let day = |number: i64| Timestamp::from_unix_us((FIRST_MS + number * DAY_MS) * 1000);
        for (number, tokens) in [(0, 1), (1, 20), (2, 300), (50, 4_000)] {
            let sql =
                "INSERT INTO label_spend VALUES ('acme', 'end_user', '', 'key_1', ?, ?, 0, 0)";
            connection.execute(sql, &values![day(number), i64::from(tokens)]).unwrap();
        }
        let after_a_round = || -> Vec<i64> {
            merge_old_quarters(&connection, day(60), 2).unwrap();
            let sql = "SELECT tokens FROM label_spend ORDER BY start";
            connection.all(sql, &[], |row| row.get(0)).unwrap()
        };
        assert_eq!(after_a_round(), [21, 300, 4_000]);
        assert_eq!(after_a_round(), [321, 4_000]);
        assert_eq!(after_a_round(), [321, 4_000]);
    }
}
