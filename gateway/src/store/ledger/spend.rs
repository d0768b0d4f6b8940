//! What tenants and keys have spent, by the quarter of an hour: every time zone's midnight falls on one.

use std::collections::HashMap;

use rusqlite::{Connection, Result, params};

use crate::meter::receipt::Receipt;
use crate::meter::time::Timestamp;
use crate::quota::Spend;
use crate::quota::calendar::Window;

const SLOT_US: i64 = 15 * 60 * 1_000_000;

/// Stands for the key in the rows that cover a whole tenant.
const ALL_KEYS: &str = "";

/// A tenant, or one of its keys.
pub struct Spender {
    pub tenant: std::sync::Arc<str>,
    pub key_id: Option<std::sync::Arc<str>>,
}

/// Adds receipts that have just been inserted, in the same transaction.
pub(super) fn add(connection: &Connection, receipts: &[&Receipt]) -> Result<()> {
    let mut sums = HashMap::<_, Spend>::new();
    for receipt in receipts {
        let slot = receipt.started_at.unix_us().div_euclid(SLOT_US) * SLOT_US;
        for key_id in [ALL_KEYS, &receipt.key_id] {
            sums.entry((&*receipt.tenant, key_id, slot)).or_default().add(Spend::of(receipt));
        }
    }
    // A sum that overflows becomes a float, which the table would refuse for ever after.
    let mut statement = connection.prepare_cached(
        "INSERT INTO spend VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE
         SET tokens = min(tokens + ?4, ?7), cached_tokens = min(cached_tokens + ?5, ?7), cost = min(cost + ?6, ?7)",
    )?;
    for ((tenant, key_id, slot), sum) in sums {
        let [tokens, cached, cost] =
            [sum.tokens, sum.cached, sum.cost].map(|sum| i64::try_from(sum).unwrap_or(i64::MAX));
        statement.execute(params![tenant, key_id, slot, tokens, cached, cost, i64::MAX])?;
    }
    Ok(())
}

/// Sums for each of some windows.
pub(super) struct Sums<'a> {
    spender: &'a Spender,
    windows: [Window; 4],
    pub spent: [Spend; 4],
}

impl<'a> Sums<'a> {
    pub fn stored(
        connection: &Connection,
        spender: &'a Spender,
        windows: [Window; 4],
    ) -> Result<Sums<'a>> {
        let mut sums = Sums { spender, windows, spent: Default::default() };
        let sql =
            "SELECT slot, tokens, cached_tokens, cost FROM spend WHERE tenant = ? AND key_id = ?";
        let mut statement = connection.prepare_cached(sql)?;
        let rows = statement.query_map(
            params![spender.tenant, spender.key_id.as_deref().unwrap_or(ALL_KEYS)],
            |row| row.try_into(),
        )?;
        for row in rows {
            let (slot, tokens, cached, cost) = row?;
            let [tokens, cached, cost] = [tokens, cached, cost].map(i64::unsigned_abs);
            sums.add(slot, Spend { tokens, cached, cost });
        }
        Ok(sums)
    }

    /// Adds a receipt that is not stored yet, if it is this spender's.
    pub fn include(&mut self, receipt: &Receipt) {
        let Spender { tenant, key_id } = self.spender;
        if receipt.tenant == *tenant && key_id.as_ref().is_none_or(|id| receipt.key_id == *id) {
            self.add(receipt.started_at, Spend::of(receipt));
        }
    }

    fn add(&mut self, at: Timestamp, spend: Spend) {
        let sums = self.spent.iter_mut().zip(&self.windows);
        sums.filter(|(_, window)| window.contains(at)).for_each(|(sum, _)| sum.add(spend));
    }
}
