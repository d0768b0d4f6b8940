//! What has changed since some entry of the audit trail.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::keys::{self, Secret};
use super::{Key, Tenant, drains, end_users, tenants};
use crate::Digest;
use crate::sql::{Connection, Result, values};

/// An entry of the audit trail. A store that is restored gives its numbers again, but not at the same times.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ChangeMark {
    id: i64,
    at: i64,
}

pub(super) struct Changes {
    pub asked_after: Option<ChangeMark>,
    pub mark: ChangeMark,
    /// Whether this is all that there is, and not only what has changed.
    pub is_whole: bool,
    pub tenants: Vec<Tenant>,
    pub keys: Vec<Key>,
    pub secrets: Vec<(Digest, Secret)>,
    pub drained: HashSet<String>,
}

impl Changes {
    pub fn if_any(connection: &Connection, after: Option<ChangeMark>) -> Result<Option<Changes>> {
        if after == Some(last_mark(connection)?) {
            return Ok(None);
        }
        Changes::read(&*connection.snapshot()?, after).map(Some)
    }

    /// Nothing must be able to change meanwhile.
    pub fn read(connection: &Connection, after: Option<ChangeMark>) -> Result<Changes> {
        let sql = "SELECT 1 FROM audit WHERE id = ? AND at = ?";
        let since = match after {
            Some(ChangeMark { id, at }) if connection.exists(sql, &values![id, at])? => Some(id),
            _ => None,
        };
        Ok(Changes {
            asked_after: after,
            ..Changes::rows(connection, since, last_mark(connection)?)?
        })
    }

    pub fn rows(connection: &Connection, since: Option<i64>, mark: ChangeMark) -> Result<Changes> {
        const TARGETS: &str = "SELECT target FROM audit WHERE id > ?1";
        let values = Vec::from_iter(since.map(Into::into));
        let only = |test: String| since.map_or("TRUE".into(), |_| test);
        let changed_keys = format!(
            "id IN ({TARGETS} UNION ALL SELECT id FROM keys WHERE tenant IN ({TARGETS} AND action = 'tenant.delete'))"
        );
        let mut tenants =
            tenants::select(connection, &only(format!("name IN ({TARGETS})")), &values)?;
        end_users::attach(
            connection,
            &mut tenants,
            &only(format!("tenant IN ({TARGETS})")),
            &values,
        )?;
        Ok(Changes {
            asked_after: None,
            mark,
            is_whole: since.is_none(),
            tenants,
            keys: keys::select(connection, &only(changed_keys), &values)?,
            secrets: keys::secrets(connection, &only(format!("key_id IN ({TARGETS})")), &values)?,
            drained: drains::load(connection)?,
        })
    }
}

fn last_mark(connection: &Connection) -> Result<ChangeMark> {
    let sql = "SELECT id, at FROM audit ORDER BY id DESC LIMIT 1";
    let last = connection.all(sql, &[], |row| row.take().map(|(id, at)| ChangeMark { id, at }))?;
    Ok(last.into_iter().next().unwrap_or_default())
}
