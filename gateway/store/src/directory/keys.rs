//! Keys. A key keeps its id while its secret is rotated, and of a secret only the SHA-256 is stored.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::limits::Limits;

use super::audit::differences;
use super::{Actor, Change, Directory, DirectoryError, Metadata};
use crate::ledger::labels;
use crate::secrets::{Digest, hex_name, random_name, sha256};
use crate::sql::{Connection, Json, Result, Row, Value, values};

const KEY_ID_BYTES: usize = 10;

/// People make their own keys, so the number that one of them has in a tenant is bounded.
pub(super) const MAX_KEYS_OF_AN_OWNER: usize = 50;

/// A secret is kept after it is replaced or revoked, so a person can make only so many for themselves in a day.
pub(super) const MAX_OWN_SECRETS_A_DAY: usize = 100;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Key {
    pub id: Arc<str>,
    pub tenant: Arc<str>,
    #[serde(flatten)]
    pub settings: KeySettings,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
    /// When its latest request that has a receipt began. Like `rotated_at`, it is not in the directory's copy in memory.
    pub last_used_at: Option<Timestamp>,
    pub rotated_at: Option<Timestamp>,
}

// Stored as JSON, so that a setting added later takes its default in older rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KeySettings {
    pub name: Option<String>,
    pub limits: Limits,
    /// Null allows every model that the tenant may use.
    pub models: Option<Vec<String>>,
    pub expires_at: Option<Timestamp>,
    pub disabled: bool,
    pub priority: Priority,
    /// The person whose key it is. Its requests count as that end user's, whatever they say.
    pub owner: Option<String>,
    pub metadata: Metadata,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    #[default]
    Interactive,
    Batch,
}

/// A key at the one moment when its secret is known.
#[derive(Serialize, JsonSchema)]
pub struct NewKey {
    #[serde(flatten)]
    pub details: Arc<Key>,
    /// Null for a key that was adopted by its digest, and in the answer to a repeated call.
    #[serde(rename = "key")]
    pub secret: Option<String>,
}

#[derive(Clone)]
pub(super) struct Secret {
    pub key_id: Arc<str>,
    /// The end of its overlap, once it has been replaced.
    pub expires_at: Option<Timestamp>,
}

impl Key {
    pub(super) fn new(
        id: Arc<str>,
        tenant: Arc<str>,
        settings: KeySettings,
        created_at: Timestamp,
    ) -> Key {
        Key {
            id,
            tenant,
            settings,
            created_at,
            revoked_at: None,
            last_used_at: None,
            rotated_at: None,
        }
    }
}

impl Directory {
    /// `adopted` is the digest of a secret that was made elsewhere.
    pub async fn create_key(
        &self,
        actor: Actor,
        tenant: String,
        settings: KeySettings,
        adopted: Option<Digest>,
    ) -> Result<NewKey, DirectoryError> {
        self.change(actor, move |change| change.create_key(&tenant, settings, adopted)).await
    }

    /// The same, but a repetition gives the key of the first call, without its secret. The key's id is derived from
    /// `idempotency_key`, so nothing more is stored.
    pub async fn create_key_once(
        &self,
        actor: Actor,
        idempotency_key: &[u8],
        tenant: String,
        settings: KeySettings,
        adopted: Option<Digest>,
    ) -> Result<NewKey, DirectoryError> {
        let call = json!([actor.name, actor.is_verified, tenant, idempotency_key]).to_string();
        let id = hex_name("key_", &sha256(call.as_bytes())[..KEY_ID_BYTES]);
        self.change(actor, move |change| match change.live_key(&id) {
            Err(DirectoryError::NoSuchKey) => change.insert_key(id, &tenant, settings, adopted),
            Ok(first)
                if differences(&first.settings, &settings).is_empty()
                    && change.has_secret(&id, adopted)? =>
            {
                Ok(NewKey { details: Arc::new(first), secret: None })
            }
            Ok(first) => Err(DirectoryError::MadeWithOtherSettings(first.id)),
            Err(error) => Err(error),
        })
        .await
    }

    pub async fn key(&self, id: String) -> Result<Key, DirectoryError> {
        self.0.database.run(move |connection| find(connection, &id)).await
    }

    pub async fn update_key(
        &self,
        actor: Actor,
        id: String,
        edit: impl FnOnce(&mut KeySettings) + Send + 'static,
    ) -> Result<Arc<Key>, DirectoryError> {
        self.change(actor, move |change| change.update_key(&id, edit)).await
    }

    /// Revoking a key again changes nothing.
    pub async fn revoke_key(&self, actor: Actor, id: String) -> Result<Arc<Key>, DirectoryError> {
        self.change(actor, move |change| change.revoke_key(&id)).await
    }

    /// Gives a key a new secret. Its earlier ones work for at most `overlap` more.
    pub async fn rotate_key(
        &self,
        actor: Actor,
        id: String,
        overlap: Duration,
    ) -> Result<NewKey, DirectoryError> {
        self.change(actor, move |change| change.rotate_key(&id, overlap, None)).await
    }
}

impl Change<'_> {
    pub(super) fn update_key(
        &self,
        id: &str,
        edit: impl FnOnce(&mut KeySettings),
    ) -> Result<Arc<Key>, DirectoryError> {
        let before = self.live_key(id)?;
        let mut key = before.clone();
        edit(&mut key.settings);
        self.audit_edit("key.update", id, &before.settings, &key.settings)?;
        self.save_key(key)
    }

    pub(super) fn revoke_key(&self, id: &str) -> Result<Arc<Key>, DirectoryError> {
        let key = find(self.connection, id)?;
        if key.revoked_at.is_some() {
            return Ok(Arc::new(key));
        }
        self.audit("key.revoke", id, json!({}))?;
        self.save_key(Key { revoked_at: Some(self.now), ..key })
    }

    pub(super) fn rotate_key(
        &self,
        id: &str,
        overlap: Duration,
        adopted: Option<Digest>,
    ) -> Result<NewKey, DirectoryError> {
        let key = Arc::new(Key { rotated_at: Some(self.now), ..self.live_key(id)? });
        // With no overlap the end lies long ago, so that a clock set back cannot undo it.
        let ends_at =
            if overlap.is_zero() { Timestamp::default() } else { self.now.after(overlap) };
        let sql = "UPDATE secrets SET expires_at = ?2 WHERE key_id = ?1 AND (expires_at IS NULL OR expires_at > ?2)";
        self.connection.execute(sql, &values![id, ends_at])?;
        self.audit("key.rotate", id, json!({"overlap_seconds": overlap.as_secs()}))?;
        self.add_secret(key, adopted)
    }

    pub(super) fn create_key(
        &self,
        tenant: &str,
        settings: KeySettings,
        adopted: Option<Digest>,
    ) -> Result<NewKey, DirectoryError> {
        self.insert_key(random_name::<KEY_ID_BYTES>("key_"), tenant, settings, adopted)
    }

    fn insert_key(
        &self,
        id: String,
        tenant: &str,
        settings: KeySettings,
        adopted: Option<Digest>,
    ) -> Result<NewKey, DirectoryError> {
        let tenant = self.tenant(tenant)?.name;
        if settings.owner.is_some() {
            let live =
                select(self.connection, "tenant = ? AND revoked_at IS NULL", &values![&tenant])?;
            if live.iter().filter(|key| key.settings.owner == settings.owner).count()
                >= MAX_KEYS_OF_AN_OWNER
            {
                return Err(DirectoryError::TooManyKeys);
            }
        }
        let key = self.save_key(Key::new(id.into(), tenant, settings, self.now))?;
        self.audit(if adopted.is_some() { "key.adopt" } else { "key.create" }, &key.id, &key)?;
        self.add_secret(key, adopted)
    }

    /// Tells how many there were.
    pub(super) fn revoke_keys_of(&self, tenant: &str) -> Result<usize, DirectoryError> {
        let keys = select(self.connection, "tenant = ? AND revoked_at IS NULL", &values![tenant])?;
        let count = keys.len();
        for key in keys {
            self.save_key(Key { revoked_at: Some(self.now), ..key })?;
        }
        Ok(count)
    }

    /// It is true of no digest at all.
    fn has_secret(&self, id: &str, digest: Option<Digest>) -> Result<bool> {
        let sql = "SELECT 1 FROM secrets WHERE sha256 = ? AND key_id = ?";
        digest.map_or(Ok(true), |digest| self.connection.exists(sql, &values![&digest, id]))
    }

    fn live_key(&self, id: &str) -> Result<Key, DirectoryError> {
        let key = find(self.connection, id)?;
        if key.revoked_at.is_some() { Err(DirectoryError::Revoked) } else { Ok(key) }
    }

    fn save_key(&self, key: Key) -> Result<Arc<Key>, DirectoryError> {
        save(self.connection, &key)?;
        labels::register_limited_tags(self.connection, &key.tenant, &key.settings.limits)?;
        if let Some(owner) = key.settings.owner.as_ref().filter(|_| key.revoked_at.is_none()) {
            labels::register_end_user(self.connection, &key.tenant, owner, Some(self.now))?;
        }
        Ok(Arc::new(key))
    }

    fn add_secret(&self, key: Arc<Key>, adopted: Option<Digest>) -> Result<NewKey, DirectoryError> {
        if self.actor.is_verified && key.settings.owner.as_ref() == Some(&self.actor.name) {
            let sql = "SELECT count(*) FROM audit WHERE target IN (SELECT id FROM keys WHERE tenant = ?) AND actor = ? AND at > ?
                       AND action IN ('key.create', 'key.rotate')";
            let since = self.now.before(Duration::from_secs(24 * 3_600));
            let made: Option<i64> =
                self.connection.value(sql, &values![&key.tenant, &self.actor.name, since])?;
            if made > Some(MAX_OWN_SECRETS_A_DAY as i64) {
                return Err(DirectoryError::TooManySecrets);
            }
        }
        let (secret, digest) = match adopted {
            Some(digest) => (None, digest),
            None => {
                let secret = random_name::<32>("tacho_");
                let digest = sha256(secret.as_bytes());
                (Some(secret), digest)
            }
        };
        let sql = "INSERT INTO secrets (sha256, key_id) VALUES (?, ?) ON CONFLICT DO NOTHING";
        if self.connection.execute(sql, &values![&digest, &key.id])? == 0 {
            return Err(DirectoryError::SecretTaken);
        }
        Ok(NewKey { details: key, secret })
    }
}

pub(super) fn save(connection: &Connection, key: &Key) -> Result<()> {
    let sql = "INSERT INTO keys (id, tenant, settings, created_at, revoked_at) VALUES (?1, ?2, ?3, ?4, ?5)
               ON CONFLICT (id) DO UPDATE SET settings = ?3, revoked_at = ?5";
    let Key { id, tenant, settings, created_at, revoked_at, .. } = key;
    connection
        .execute(sql, &values![id, tenant, Json(settings), *created_at, *revoked_at])
        .map(drop)
}

pub(super) fn select(
    connection: &Connection,
    tests: &str,
    values: &[Value<'_>],
) -> Result<Vec<Key>> {
    let read = |row: &dyn Row| {
        let (id, tenant, Json(settings), created_at, revoked_at) = row.take()?;
        Ok(Key { revoked_at, ..Key::new(id, tenant, settings, created_at) })
    };
    let sql =
        format!("SELECT id, tenant, settings, created_at, revoked_at FROM keys WHERE {tests}");
    connection.all(&sql, values, read)
}

pub(super) fn secrets(
    connection: &Connection,
    tests: &str,
    values: &[Value<'_>],
) -> Result<Vec<(Digest, Secret)>> {
    let read = |row: &dyn Row| {
        let (digest, key_id, expires_at) = row.take()?;
        Ok((digest, Secret { key_id, expires_at }))
    };
    connection.all(
        &format!("SELECT sha256, key_id, expires_at FROM secrets WHERE {tests}"),
        values,
        read,
    )
}

fn find(connection: &Connection, id: &str) -> Result<Key, DirectoryError> {
    let key = select(connection, "id = ?", &values![id])?.pop().ok_or(DirectoryError::NoSuchKey)?;
    Ok(with_history(connection, key)?)
}

pub(super) fn with_history(connection: &Connection, key: Key) -> Result<Key> {
    let sql = "SELECT coalesce((SELECT max(started_at) FROM receipts WHERE key_id = ?1), (SELECT last_pruned_use FROM keys WHERE id = ?1)),
                      (SELECT max(at) FROM audit WHERE target = ?1 AND action = 'key.rotate')";
    let (last_used_at, rotated_at) =
        connection.all(sql, &values![&key.id], |row| row.take())?.pop().unwrap_or_default();
    Ok(Key { last_used_at, rotated_at, ..key })
}
