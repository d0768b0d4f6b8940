//! Reads another program's PostgreSQL database, for an import.

use std::time::Duration;

use super::sql::postgres::{CallTimeout, Server};
use super::sql::{Result, values};
use crate::PostgresSettings;

const TIMEOUT: Duration = Duration::from_secs(600);

/// Runs each query, all at one moment and with no right to write, and gives the text in the first column of its rows.
/// Each comes after the name of its table in `schema`, and gives `None` if there is no such table. It blocks.
pub fn query_foreign_database(
    settings: &PostgresSettings,
    schema: Option<&str>,
    queries: &[(&str, String)],
) -> Result<Vec<Option<Vec<String>>>> {
    let connection = Server::new(settings)?.connect(CallTimeout::Alone(TIMEOUT))?;
    let snapshot = connection.snapshot()?;
    if let Some(schema) = schema {
        snapshot
            .exists("SELECT set_config('search_path', quote_ident(?), true)", &values![schema])?;
    }
    let run = |(table, sql): &(&str, String)| {
        let exists = snapshot
            .exists("SELECT 1 WHERE to_regclass(quote_ident(?)) IS NOT NULL", &values![*table])?;
        exists.then(|| snapshot.all(sql, &[], |row| row.get(0))).transpose()
    };
    queries.iter().map(run).collect()
}
