//! Which upstreams an operator has taken out of service.

use std::collections::HashSet;

use serde_json::json;

use super::{Actor, Directory, DirectoryError};
use crate::sql::{Connection, Result, values};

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
        let (sql, action) = if is_drained {
            ("INSERT INTO drained VALUES (?) ON CONFLICT DO NOTHING", "upstream.drain")
        } else {
            ("DELETE FROM drained WHERE upstream = ?", "upstream.resume")
        };
        self.change(actor, move |change| {
            if change.connection.execute(sql, &values![&upstream])? > 0 {
                change.audit(action, &upstream, json!({}))?;
            }
            Ok(())
        })
        .await
    }
}

pub(super) fn load(connection: &Connection) -> Result<HashSet<String>> {
    connection.all("SELECT upstream FROM drained", &[], |row| row.get(0)).map(HashSet::from_iter)
}
