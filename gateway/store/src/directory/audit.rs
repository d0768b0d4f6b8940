//! Who changed what. An entry is written in the same transaction as its change.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tacho_core::meter::time::Timestamp;

use super::{Change, Directory, DirectoryError};
use crate::StoreError;
use crate::sql::{Connection, Json, Result, Row, optional_filter, values};

/// There is one admin token, so a person is known only by the name that their call gives.
#[derive(Clone, Debug)]
pub struct Actor(pub String);

#[derive(Debug, Serialize, JsonSchema)]
pub struct AuditEntry {
    pub id: i64,
    pub at: Timestamp,
    pub actor: String,
    pub action: String,
    /// A tenant's name, a key's id, a request's id, an upstream's or a model's name, or a month.
    pub target: String,
    pub details: Value,
}

impl Actor {
    pub(super) fn first_start() -> Actor {
        Actor("first start".into())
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
        let sql = "INSERT INTO audit (at, actor, action, target, details) VALUES (?, ?, ?, ?, ?)";
        connection.execute(sql, &values![at, &self.0, action, target, Json(details)]).map(drop)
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
        target: Option<String>,
        before_id: i64,
        limit: u32,
    ) -> Result<Vec<AuditEntry>, StoreError> {
        let of_target = optional_filter("target", &target);
        let sql = format!(
            "SELECT id, at, actor, action, target, details FROM audit WHERE {of_target} AND id < ?2 ORDER BY id DESC LIMIT ?3"
        );
        let read = |row: &dyn Row| {
            let (id, at, actor, action, target, Json(details)) = row.take()?;
            Ok(AuditEntry { id, at, actor, action, target, details })
        };
        self.0
            .database
            .run(move |connection| connection.all(&sql, &values![target, before_id, limit], read))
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
        let before = json!(before);
        let after = json!(after);
        let differing =
            after.as_object().into_iter().flatten().filter(|(name, value)| before[name] != **value);
        let changes = differing
            .map(|(name, value)| (name.clone(), json!({"from": before[name], "to": value})))
            .collect::<super::Metadata>();
        if changes.is_empty() { Ok(()) } else { self.audit(action, target, changes) }
    }
}
