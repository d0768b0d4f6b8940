//! Connections to a SQLite file.

use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::functions::FunctionFlags;
use rusqlite::types::{Assign, ToSql, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, params_from_iter};

use tacho_core::meter::unit_totals::UnitTotals;

use super::{Connection, Result, Row, Value};
use crate::StoreError;

pub const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// The file must exist, so that one which has been removed is not silently made again.
pub fn connect(path: &Path) -> Result<Connection> {
    let connection = rusqlite::Connection::open_with_flags(
        path,
        OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE,
    )?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(64);
    // Commits are few, since receipts go in batches, so each can afford to reach the disk.
    connection.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 67108864;",
    )?;
    // What is deleted is overwritten, so that the name of an end user who is erased does not stay in the file.
    connection.execute_batch("PRAGMA secure_delete = ON")?;
    with_functions(connection)
}

#[cfg(test)]
pub fn in_memory() -> Connection {
    with_functions(rusqlite::Connection::open_in_memory().unwrap()).unwrap()
}

/// Defines `add_unit_totals(a, b)`. No table or trigger uses it, so other programs can still read and write the file.
fn with_functions(connection: rusqlite::Connection) -> Result<Connection> {
    connection.create_scalar_function(
        "add_unit_totals",
        2,
        FunctionFlags::SQLITE_DETERMINISTIC,
        |call| {
            let argument = |position| -> rusqlite::Result<UnitTotals> {
                let text = call.get_raw(position).as_str()?;
                text.parse().map_err(|error| rusqlite::Error::UserFunctionError(Box::new(error)))
            };
            let mut sum = argument(0)?;
            sum.add(&argument(1)?);
            Ok(sum.to_string())
        },
    )?;
    Ok(Connection::Sqlite(connection))
}

pub fn wait_at_most(connection: &Connection, max_wait: Duration) -> Result<()> {
    connection.script(&format!("PRAGMA busy_timeout = {}", max_wait.as_millis()))
}

/// SQLite does not apply its busy time-out here, and two processes may start at once.
pub fn enable_write_ahead_log(connection: &Connection) -> Result<()> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match connection.script("PRAGMA journal_mode = WAL") {
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10))
            }
            result => return result,
        }
    }
}

pub fn is_busy(error: &StoreError) -> bool {
    matches!(error, StoreError::Sqlite(cause) if cause.sqlite_error_code() == Some(ErrorCode::DatabaseBusy))
}

pub(super) fn execute_each<'a>(
    connection: &rusqlite::Connection,
    sql: &str,
    sets: impl IntoIterator<Item: AsRef<[Value<'a>]>>,
) -> Result<Vec<u64>> {
    let mut statement = connection.prepare_cached(sql)?;
    let sets = sets.into_iter();
    sets.map(|set| Ok(statement.execute(params_from_iter(set.as_ref()))? as u64)).collect()
}

pub(super) fn each<E: From<StoreError>>(
    connection: &rusqlite::Connection,
    sql: &str,
    values: &[Value<'_>],
    visit: &mut dyn FnMut(&dyn Row) -> Result<(), E>,
) -> Result<(), E> {
    let mut statement = connection.prepare_cached(sql).map_err(StoreError::from)?;
    let mut rows = statement.query(params_from_iter(values)).map_err(StoreError::from)?;
    while let Some(row) = rows.next().map_err(StoreError::from)? {
        visit(row)?;
    }
    Ok(())
}

impl ToSql for Value<'_> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        match self {
            Value::Null => ValueRef::Null,
            Value::Integer(number) => ValueRef::Integer(*number),
            Value::Real(number) => ValueRef::Real(*number),
            Value::Text(text) => ValueRef::Text(text.as_bytes()),
            Value::Blob(bytes) => ValueRef::Blob(bytes),
        }
        .to_sql(column)
    }
}

impl Row for rusqlite::Row<'_> {
    fn value(&self, column: usize) -> Option<Value<'_>> {
        Some(match self.get_ref(column).ok()? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(number) => Value::Integer(number),
            ValueRef::Real(number) => Value::Real(number),
            ValueRef::Text(bytes) => Value::Text(std::str::from_utf8(bytes).ok()?.into()),
            ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_linked_sqlite_is_free_of_the_wal_reset_race() {
        assert!(rusqlite::version_number() >= 3_051_003, "{}", rusqlite::version());
    }
}
