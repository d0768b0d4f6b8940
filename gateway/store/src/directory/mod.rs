//! Tenants and their keys, and the record of who changed them.
//!
//! Requests are checked against a copy in memory. A change is committed and copied before its
//! caller is answered, so it applies to the very next request. Other processes learn of it from the audit trail.

mod audit;
mod changes;
mod drains;
mod keys;
mod mirror;
mod tenants;

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use tacho_core::api::dialect::is_name_of;
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::limits::Limits;

pub use self::audit::{Actor, AuditEntry};
use self::changes::{ChangeMark, Changes};
use self::keys::Secret;
pub use self::keys::{Key, KeySettings, NewKey, Priority};
pub(super) use self::mirror::Mirror;
pub use self::tenants::{Tenant, TenantSettings, Weight};
use super::StoreError;
use super::database::Database;
use super::secrets::{Digest, sha256};
use super::sql::{AdvisoryLock, Connection};
use crate::wall_clock;

const FIRST_TENANT: &str = "default";

pub type Metadata = serde_json::Map<String, serde_json::Value>;

#[derive(Clone)]
pub struct Directory(Arc<Shared>);

struct Shared {
    database: Arc<Database>,
    tenants: DashMap<Arc<str>, Arc<Tenant>>,
    keys: DashMap<Arc<str>, Arc<Key>>,
    secrets: DashMap<Digest, Secret>,
    drained: Mutex<HashSet<String>>,
    /// The entry of the audit trail that memory is as of. It is held while memory is changed.
    seen: Mutex<Option<ChangeMark>>,
}

/// The holder of a key that exists, whether or not it may be used.
#[derive(Clone)]
pub struct Caller {
    pub key: Arc<Key>,
    pub tenant: Arc<Tenant>,
    secret_expires_at: Option<Timestamp>,
}

/// A tenant or one of its keys, as something that has limits.
#[derive(Clone)]
pub struct Holder {
    pub tenant: Arc<Tenant>,
    pub key: Option<Arc<Key>>,
}

/// A change in the making. Nothing of it is seen unless all of it is committed.
struct Change<'a> {
    connection: &'a Connection,
    actor: &'a Actor,
    now: Timestamp,
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("a tenant has or had that name")]
    NameTaken,
    #[error("a key has or had that secret")]
    SecretTaken,
    #[error("there is no such tenant")]
    NoSuchTenant,
    #[error("there is no such key")]
    NoSuchKey,
    #[error("the key is revoked")]
    Revoked,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Directory {
    /// The directory is empty until it has caught up.
    pub(super) fn new(database: Arc<Database>) -> Directory {
        let (tenants, keys, secrets, drained, seen) = Default::default();
        Directory(Arc::new(Shared { database, tenants, keys, secrets, drained, seen }))
    }

    /// Takes in what another process on the same store has changed.
    pub(super) async fn catch_up(&self) -> Result<(), StoreError> {
        let directory = self.clone();
        self.0.database.run(move |connection| directory.catch_up_on(connection)).await
    }

    pub(super) fn catch_up_on(&self, connection: &Connection) -> Result<(), StoreError> {
        let seen = *self.0.seen.lock();
        if let Some(changes) = Changes::if_any(connection, seen)? {
            self.0.add_reading(changes);
        }
        Ok(())
    }

    pub fn identify(&self, presented: &[u8]) -> Option<Caller> {
        let secret = self.0.secrets.get(&sha256(presented))?.clone();
        let key = self.0.keys.get(&secret.key_id)?.clone();
        let tenant = self.0.tenants.get(&key.tenant)?.clone();
        Some(Caller { key, tenant, secret_expires_at: secret.expires_at })
    }

    /// A tenant that has not been deleted, or one of its keys.
    pub fn holder(&self, tenant: &str, key_id: Option<&str>) -> Option<Holder> {
        let tenant =
            self.0.tenants.get(tenant).filter(|tenant| tenant.deleted_at.is_none())?.clone();
        let key = match key_id {
            Some(id) => Some(self.0.keys.get(id)?.clone()),
            None => None,
        };
        Some(Holder { tenant, key })
    }

    /// A revoked key keeps its name.
    pub fn key_name(&self, key_id: &str) -> Option<String> {
        self.0.keys.get(key_id)?.settings.name.clone()
    }

    pub fn is_deleted(&self, tenant: &str) -> bool {
        self.0.tenants.get(tenant).is_none_or(|tenant| tenant.deleted_at.is_some())
    }

    /// Whether a key is neither revoked nor expired.
    pub fn is_usable(&self, key_id: &str) -> bool {
        self.0.keys.get(key_id).is_some_and(|key| {
            key.revoked_at.is_none()
                && key.settings.expires_at.is_none_or(|time| time > wall_clock::now())
        })
    }

    /// The time zone of a tenant that exists or once did.
    pub fn zone_of(&self, tenant: &str) -> Option<Zone> {
        Some(self.0.tenants.get(tenant)?.settings.timezone.clone())
    }

    pub fn tenants_with_budgets(&self) -> Vec<Holder> {
        let has_budgets =
            |tenant: &Tenant| tenant.deleted_at.is_none() && tenant.settings.limits.has_budgets();
        let tenants = self.0.tenants.iter().filter(|tenant| has_budgets(tenant));
        tenants.map(|tenant| Holder { tenant: tenant.clone(), key: None }).collect()
    }

    /// Each key that has a budget, with its tenant.
    pub fn keys_with_budgets(&self) -> Vec<(Arc<str>, Arc<str>)> {
        let has_budgets = |key: &Key| key.revoked_at.is_none() && key.settings.limits.has_budgets();
        let keys = self.0.keys.iter().filter(|key| has_budgets(key));
        keys.map(|key| (key.tenant.clone(), key.id.clone())).collect()
    }

    /// Makes a tenant and a key, if the store has never had a tenant.
    pub async fn create_first_key(&self) -> Result<Option<NewKey>, DirectoryError> {
        if !self.0.tenants.is_empty() {
            return Ok(None);
        }
        let created = self.change(Actor::first_start(), |change| {
            change.create_tenant(FIRST_TENANT, TenantSettings::default())?;
            let settings = KeySettings { name: Some("first key".into()), ..KeySettings::default() };
            change.create_key(FIRST_TENANT, settings, None)
        });
        match created.await {
            // Another process on the same store was first.
            Err(DirectoryError::NameTaken) => Ok(None),
            other => other.map(Some),
        }
    }

    async fn change<T: Send + 'static>(
        &self,
        actor: Actor,
        work: impl FnOnce(&Change<'_>) -> Result<T, DirectoryError> + Send + 'static,
    ) -> Result<T, DirectoryError> {
        let shared = self.0.clone();
        let change = move |connection: &Connection| {
            let transaction = connection.write(AdvisoryLock::Change)?;
            let now = wall_clock::now();
            let seen = *shared.seen.lock();
            let result = work(&Change { connection, actor: &actor, now })?;
            let changes = Changes::read(connection, seen)?;
            transaction.commit()?;
            shared.add_reading(changes);
            Ok(result)
        };
        self.0.database.run(change).await
    }
}

impl Shared {
    fn add_reading(&self, changes: Changes) {
        fn copy<K: Eq + Hash, V>(from: Vec<(K, V)>, to: &DashMap<K, V>, is_whole: bool) {
            if is_whole {
                let kept = from.iter().map(|(key, _)| key).collect::<HashSet<_>>();
                to.retain(|key, _| kept.contains(key));
            }
            for (key, value) in from.into_iter() {
                _ = to.insert(key, value)
            }
        }
        let mut seen = self.seen.lock();
        // Later news has come first.
        if *seen != changes.asked_after && *seen >= Some(changes.mark) {
            return;
        }
        let tenants =
            changes.tenants.into_iter().map(|tenant| (tenant.name.clone(), Arc::new(tenant)));
        copy(tenants.collect(), &self.tenants, changes.is_whole);
        let keys = changes.keys.into_iter().map(|key| (key.id.clone(), Arc::new(key)));
        copy(keys.collect(), &self.keys, changes.is_whole);
        copy(changes.secrets, &self.secrets, changes.is_whole);
        *self.drained.lock() = changes.drained;
        *seen = Some(changes.mark);
    }
}

impl Holder {
    pub fn key_id(&self) -> Option<&Arc<str>> {
        self.key.as_ref().map(|key| &key.id)
    }

    pub fn limits(&self) -> &Limits {
        self.key.as_ref().map_or(&self.tenant.settings.limits, |key| &key.settings.limits)
    }
}

impl Caller {
    /// The tenant, then the key.
    pub fn as_tenant(&self) -> Holder {
        Holder { tenant: self.tenant.clone(), key: None }
    }

    pub fn as_key(&self) -> Holder {
        Holder { tenant: self.tenant.clone(), key: Some(self.key.clone()) }
    }

    /// Why the key may not be used now, as the end of "The API key …".
    pub fn unusable_reason(&self, now: impl Fn() -> Timestamp) -> Option<&'static str> {
        let has_passed = |time: Option<Timestamp>| time.is_some_and(|time| time <= now());
        if self.key.revoked_at.is_some() || self.tenant.deleted_at.is_some() {
            Some("has been revoked")
        } else if self.key.settings.disabled {
            Some("is disabled")
        } else if has_passed(self.key.settings.expires_at) {
            Some("has expired")
        } else if has_passed(self.secret_expires_at) {
            Some("has been replaced by a newer one")
        } else {
            None
        }
    }

    /// Whether both the key's list of models and its tenant's allow this one.
    pub fn may_use(&self, model: &str) -> bool {
        let names_it = |listed: &String| is_name_of(listed, model);
        let lists = [&self.key.settings.models, &self.tenant.settings.models];
        lists.into_iter().flatten().all(|list| list.iter().any(names_it))
    }
}
