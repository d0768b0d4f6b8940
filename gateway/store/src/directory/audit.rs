//! Who changed what. An entry is written in the same transaction as its change.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tacho_core::meter::time::Timestamp;

use super::{Change, Directory, DirectoryError};
use crate::StoreError;
use crate::sql::{Connection, Json, Result, Row, optional_filter, values};

#[derive(Clone, Debug)]
pub struct Actor {
    pub name: String,
    /// Whether an identity provider vouches for the name. Whoever has the admin token may give any.
    pub is_verified: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct AuditEntry {
    pub id: i64,
    pub at: Timestamp,
    pub actor: String,
    /// Whether the actor had signed in, as opposed to giving a name with the admin token.
    pub verified: bool,
    pub action: String,
    /// A tenant's name, a key's id, a request's id, an upstream's or a model's name, or a month.
    pub target: String,
    pub details: Value,
}

/// The entries that have all of these.
pub struct AuditFilter {
    pub target: Option<String>,
    pub actor: Option<String>,
    pub action: Option<String>,
}

impl Actor {
    pub fn named(name: impl Into<String>) -> Actor {
        Actor { name: name.into(), is_verified: false }
    }

    pub(super) fn first_start() -> Actor {
        Actor::named("first start")
    }

    /// Enters a change in the audit trail, as part of the transaction that makes it.
    pub(crate) fn audit(
        &self,
        connection: &Connection,
        at: Timestamp,
        action: &str,
        target: &str,
        details: impl Serialize,
    ) -> Result<()> {
        let sql = "INSERT INTO audit (at, actor, action, target, details, verified) VALUES (?, ?, ?, ?, ?, ?)";
        connection
            .execute(sql, &values![at, &self.name, action, target, Json(details), self.is_verified])
            .map(drop)
    }
}

impl Directory {
    /// Records something that changed no tenant or key.
    pub async fn record_action(
        &self,
        actor: Actor,
        action: &'static str,
        target: String,
    ) -> Result<(), DirectoryError> {
        self.change(actor, move |change| change.audit(action, &target, json!({}))).await
    }

    /// Newest first.
    pub async fn audit_trail(
        &self,
        AuditFilter { target, actor, action }: AuditFilter,
        before_id: i64,
        limit: u32,
    ) -> Result<Vec<AuditEntry>, StoreError> {
        let of_target = optional_filter("target", &target);
        let sql = format!(
            "SELECT id, at, actor, action, target, details, verified FROM audit WHERE {of_target} AND id < ?2
             AND actor = coalesce(?4, actor) AND action = coalesce(?5, action) ORDER BY id DESC LIMIT ?3"
        );
        let read = |row: &dyn Row| {
            let (id, at, actor, action, target, Json(details)) = row.take()?;
            Ok(AuditEntry { id, at, actor, verified: row.get(6)?, action, target, details })
        };
        self.0
            .database
            .run(move |connection| {
                connection.all(&sql, &values![target, before_id, limit, actor, action], read)
            })
            .await
    }
}

impl Change<'_> {
    pub(super) fn audit(
        &self,
        action: &str,
        target: &str,
        details: impl Serialize,
    ) -> Result<(), DirectoryError> {
        Ok(self.actor.audit(self.connection, self.now, action, target, details)?)
    }

    /// Records each setting that differs, as `{from, to}`. An edit that changes nothing leaves no entry.
    pub(super) fn audit_edit<T: Serialize>(
        &self,
        action: &str,
        target: &str,
        before: &T,
        after: &T,
    ) -> Result<(), DirectoryError> {
        let changes = differences(before, after);
        if changes.is_empty() { Ok(()) } else { self.audit(action, target, changes) }
    }
}

/// Each setting that differs, as `{from, to}`.
pub(super) fn differences<T: Serialize>(before: &T, after: &T) -> super::Metadata {
    let before = json!(before);
    let after = json!(after);
    let differing =
        after.as_object().into_iter().flatten().filter(|(name, value)| before[name] != **value);
    differing
        .map(|(name, value)| (name.clone(), json!({"from": before[name], "to": value})))
        .collect()
}
