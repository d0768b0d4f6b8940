//! What has changed since some entry of the audit trail, and a replica's copy of it all.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::keys::{self, Secret};
use super::{Directory, Key, Tenant, drains, tenants};
use crate::store::Digest;
use crate::store::facts::{self, Fact};
use crate::store::sql::{Connection, Json, Result, Turn, values};

/// An entry of the audit trail. A store that is restored gives its numbers again, but not at the same times.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Mark {
    id: i64,
    at: i64,
}

pub(super) struct News {
    pub asked_after: Option<Mark>,
    pub mark: Mark,
    /// Whether this is all that there is, and not only what has changed.
    pub is_whole: bool,
    pub tenants: Vec<Tenant>,
    pub keys: Vec<Key>,
    pub secrets: Vec<(Digest, Secret)>,
    pub drained: HashSet<String>,
}

/// The tenants and keys in a replica's own database, with which it can start while PostgreSQL is away.
pub(in crate::store) struct Mirror {
    local: Connection,
    mark: Option<Mark>,
}

impl News {
    pub fn if_any(connection: &Connection, after: Option<Mark>) -> Result<Option<News>> {
        if after == Some(last_mark(connection)?) {
            return Ok(None);
        }
        News::read(&*connection.snapshot()?, after).map(Some)
    }

    /// Nothing must be able to change meanwhile.
    pub fn read(connection: &Connection, after: Option<Mark>) -> Result<News> {
        let sql = "SELECT 1 FROM audit WHERE id = ? AND at = ?";
        let since = match after {
            Some(Mark { id, at }) if connection.exists(sql, &values![id, at])? => Some(id),
            _ => None,
        };
        Ok(News { asked_after: after, ..News::rows(connection, since, last_mark(connection)?)? })
    }

    fn rows(connection: &Connection, since: Option<i64>, mark: Mark) -> Result<News> {
        const TARGETS: &str = "SELECT target FROM audit WHERE id > ?1";
        let values = Vec::from_iter(since.map(Into::into));
        let only = |test: String| since.map_or("TRUE".into(), |_| test);
        let changed_keys = format!(
            "id IN ({TARGETS} UNION ALL SELECT id FROM keys WHERE tenant IN ({TARGETS} AND action = 'tenant.delete'))"
        );
        Ok(News {
            asked_after: None,
            mark,
            is_whole: since.is_none(),
            tenants: tenants::select(connection, &only(format!("name IN ({TARGETS})")), &values)?,
            keys: keys::select(connection, &only(changed_keys), &values)?,
            secrets: keys::secrets(connection, &only(format!("key_id IN ({TARGETS})")), &values)?,
            drained: drains::load(connection)?,
        })
    }
}

impl Mirror {
    /// Fills `directory` from it.
    pub fn open(local: Connection, directory: &Directory) -> Result<Mirror> {
        let snapshot = local.snapshot()?;
        let mark = Mirror::mark(&snapshot)?;
        if let Some(mark) = mark {
            directory.0.take_in(News::rows(&snapshot, None, mark)?);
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
        let Some(news) = News::if_any(source, self.mark)? else { return Ok(()) };
        let transaction = self.local.write(Turn::Change)?;
        if news.is_whole {
            transaction.script("DELETE FROM tenants; DELETE FROM keys; DELETE FROM secrets")?;
        }
        news.tenants.iter().try_for_each(|tenant| tenants::save(&transaction, tenant))?;
        news.keys.iter().try_for_each(|key| keys::save(&transaction, key))?;
        let secrets =
            news.secrets.iter().map(|(digest, it)| values![digest, &it.key_id, it.expires_at]);
        transaction.execute_each("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?)", secrets)?;
        transaction.script("DELETE FROM drained")?;
        let drained = news.drained.iter().map(|name| values![name]);
        transaction.execute_each("INSERT INTO drained VALUES (?)", drained)?;
        facts::set(&transaction, Fact::Mirrored, Json(news.mark))?;
        transaction.commit()?;
        self.mark = Some(news.mark);
        Ok(())
    }

    fn mark(local: &Connection) -> Result<Option<Mark>> {
        let text: Option<String> = facts::get(local, Fact::Mirrored)?;
        Ok(text.and_then(|text| serde_json::from_str(&text).ok()))
    }
}

fn last_mark(connection: &Connection) -> Result<Mark> {
    let sql = "SELECT id, at FROM audit ORDER BY id DESC LIMIT 1";
    let last = connection.all(sql, &[], |row| row.take().map(|(id, at)| Mark { id, at }))?;
    Ok(last.into_iter().next().unwrap_or_default())
}
