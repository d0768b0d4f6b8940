//! What is true of the store as a whole.

use rusqlite::types::{FromSql, ToSql};
use rusqlite::{Connection, OptionalExtension, Result, params};

use super::StoreError;

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Fact {
    Currency,
    PrunedBefore,
}

pub(super) fn get<T: FromSql>(connection: &Connection, fact: Fact) -> Result<Option<T>> {
    let mut statement = connection.prepare_cached("SELECT value FROM facts WHERE name = ?")?;
    statement.query_one([<&str>::from(fact)], |row| row.get(0)).optional()
}

pub(super) fn set(connection: &Connection, fact: Fact, value: impl ToSql) -> Result<()> {
    let mut statement = connection.prepare_cached("INSERT OR REPLACE INTO facts VALUES (?, ?)")?;
    statement.execute(params![<&str>::from(fact), value]).map(drop)
}

/// Amounts carry no currency of their own, so a change would add one currency to another.
pub(super) fn keep_currency(
    connection: &Connection,
    currency: &str,
    former: Option<&str>,
) -> Result<(), StoreError> {
    let stored: Option<String> = get(connection, Fact::Currency)?;
    let has_costs = "SELECT 1 FROM usage WHERE detail = 0 AND cost <> 0";
    match stored {
        Some(stored) if stored == currency => Ok(()),
        Some(stored) if former != Some(&stored) && connection.prepare(has_costs)?.exists([])? => {
            Err(StoreError::OtherCurrency { stored, configured: currency.into() })
        }
        _ => Ok(set(connection, Fact::Currency, currency)?),
    }
}
