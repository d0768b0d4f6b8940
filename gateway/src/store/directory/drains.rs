//! Which upstreams an operator has taken out of service.

use std::collections::HashSet;

use rusqlite::Connection;
use serde_json::json;

use super::{Actor, Directory, DirectoryError};

impl Directory {
    /// No change is made while `read` runs.
    pub fn with_drained(&self, read: impl FnOnce(&HashSet<String>)) {
        read(&self.0.drained.lock());
    }

    pub async fn set_drained(
        &self,
        actor: Actor,
        upstream: String,
        is_drained: bool,
    ) -> Result<(), DirectoryError> {
        let (sql, action) = match is_drained {
            true => ("INSERT OR IGNORE INTO drained VALUES (?)", "upstream.drain"),
            false => ("DELETE FROM drained WHERE upstream = ?", "upstream.resume"),
        };
        self.change(actor, move |change| {
            if change.connection.execute(sql, [&upstream])? > 0 {
                change.audit(action, &upstream, json!({}))?;
            }
            change.drained = Some(load(change.connection)?);
            Ok(())
        })
        .await
    }
}

pub(super) fn load(connection: &Connection) -> rusqlite::Result<HashSet<String>> {
    connection.prepare("SELECT upstream FROM drained")?.query_map([], |row| row.get(0))?.collect()
}
