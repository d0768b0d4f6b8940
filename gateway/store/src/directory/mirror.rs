//! The tenants and keys in a replica's own database, with which it can start while PostgreSQL is away.

use super::changes::{ChangeMark, Changes};
use super::{Directory, end_users, keys, tenants};
use crate::facts::{self, Fact};
use crate::sql::{AdvisoryLock, Connection, Json, Result, values};

pub(crate) struct Mirror {
    local: Connection,
    mark: Option<ChangeMark>,
}

impl Mirror {
    /// Fills `directory` from it.
    pub fn open(local: Connection, directory: &Directory) -> Result<Mirror> {
        let snapshot = local.snapshot()?;
        let mark = Mirror::mark(&snapshot)?;
        if let Some(mark) = mark {
            directory.0.add_reading(Changes::rows(&snapshot, None, mark)?);
        }
        drop(snapshot);
        Ok(Mirror { local, mark })
    }

    pub fn is_filled(&self) -> bool {
        self.mark.is_some()
    }

    /// Copies what `directory` has taken in since the last call.
    pub fn follow(&mut self, directory: &Directory, source: &Connection) -> Result<()> {
        if self.mark == *directory.0.seen.lock() {
            return Ok(());
        }
        let Some(changes) = Changes::if_any(source, self.mark)? else { return Ok(()) };
        let transaction = self.local.write(AdvisoryLock::Change)?;
        if changes.is_whole {
            transaction.script(
                "DELETE FROM tenants; DELETE FROM keys; DELETE FROM secrets; DELETE FROM end_users",
            )?;
        }
        for tenant in &changes.tenants {
            tenants::save(&transaction, tenant)?;
            end_users::mirror(&transaction, tenant)?;
        }
        changes.keys.iter().try_for_each(|key| keys::save(&transaction, key))?;
        let secrets = changes
            .secrets
            .iter()
            .map(|(digest, secret)| values![digest, &secret.key_id, secret.expires_at]);
        transaction.execute_each("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?)", secrets)?;
        transaction.script("DELETE FROM drained")?;
        let drained = changes.drained.iter().map(|name| values![name]);
        transaction.execute_each("INSERT INTO drained VALUES (?)", drained)?;
        facts::set(&transaction, Fact::Mirrored, Json(changes.mark))?;
        transaction.commit()?;
        self.mark = Some(changes.mark);
        Ok(())
    }

    fn mark(local: &Connection) -> Result<Option<ChangeMark>> {
        let text: Option<String> = facts::get(local, Fact::Mirrored)?;
        Ok(text.and_then(|text| serde_json::from_str(&text).ok()))
    }
}
