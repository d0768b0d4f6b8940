//! Brings a database of any earlier format up to the current one.

use rusqlite::{Connection, TransactionBehavior};

use super::StoreError;

/// A database's format is the number of these that it has had. Once released, one is never edited.
pub(super) const MIGRATIONS: &[&str] = &[
    include_str!("migrations/0001_ledger.sql"),
    include_str!("migrations/0002_usage.sql"),
    include_str!("migrations/0003_drains.sql"),
    include_str!("migrations/0004_benchmarks.sql"),
];

/// "Tach", in the place that SQLite keeps for saying whose file this is.
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Tach");

/// Tells the format of a database that this release can use, changing nothing.
pub(super) fn check_format(connection: &Connection) -> Result<usize, StoreError> {
    format_among(connection, MIGRATIONS)
}

pub(super) fn run(connection: &mut Connection) -> Result<(), StoreError> {
    apply(connection, MIGRATIONS)
}

fn format_among(connection: &Connection, migrations: &[&str]) -> Result<usize, StoreError> {
    let (format, application, tables): (u32, i32, u32) = connection.query_row(
        "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_user_version, pragma_application_id",
        [],
        |row| row.try_into(),
    )?;
    match format as usize {
        _ if application != APPLICATION_ID && tables > 0 => Err(StoreError::Foreign),
        found if found > migrations.len() => {
            Err(StoreError::FromTheFuture { found, known: migrations.len() })
        }
        format => Ok(format),
    }
}

pub(super) fn apply(connection: &mut Connection, migrations: &[&str]) -> Result<(), StoreError> {
    if format_among(connection, migrations)? == migrations.len() {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Asked again under the write lock, in case another process has just done the work.
    for migration in &migrations[format_among(&transaction, migrations)?..] {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", migrations.len() as u32)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "CREATE TABLE t (a); INSERT INTO t VALUES (1);";
    const SECOND: &str = "ALTER TABLE t ADD COLUMN b DEFAULT 2;";

    fn at_first_format() -> Connection {
        let mut connection = Connection::open_in_memory().unwrap();
        apply(&mut connection, &[FIRST]).unwrap();
        connection
    }

    #[test]
    fn only_the_missing_migrations_run_and_data_survives() {
        let mut connection = at_first_format();
        apply(&mut connection, &[FIRST, SECOND]).unwrap();
        apply(&mut connection, &[FIRST, SECOND]).unwrap();
        let row: (u32, u32) =
            connection.query_one("SELECT a, b FROM t", [], |row| row.try_into()).unwrap();
        assert_eq!(row, (1, 2));
    }

    #[test]
    fn a_failed_migration_leaves_the_database_as_it_was() {
        let mut connection = at_first_format();
        assert!(apply(&mut connection, &[FIRST, SECOND, "nonsense"]).is_err());
        assert_eq!(format_among(&connection, &[FIRST]).unwrap(), 1);
        assert!(connection.prepare("SELECT b FROM t").is_err());
    }

    #[test]
    fn a_newer_or_foreign_database_is_refused() {
        let newer = apply(&mut at_first_format(), &[]);
        assert!(matches!(newer, Err(StoreError::FromTheFuture { found: 1, known: 0 })));

        let mut foreign = Connection::open_in_memory().unwrap();
        foreign.execute_batch(FIRST).unwrap();
        assert!(matches!(run(&mut foreign), Err(StoreError::Foreign)));
    }
}
