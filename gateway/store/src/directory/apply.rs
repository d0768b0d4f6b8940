//! Brings tenants, keys and end users in line with a manifest, all or nothing.
//!
//! A dry run makes the same changes and rolls them back, so it finds every fault that the real run would.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::audit::differences;
use super::changes::Changes;
use super::{
    Actor, Change, Directory, DirectoryError, EndUserSettings, Key, KeySettings, Metadata,
    TenantSettings, keys, tenants,
};
use crate::ledger::{AdjustmentError, Correction, adjustments};
use crate::sql::{AdvisoryLock, Connection, values};
use crate::{Digest, StoreError, wall_clock};

/// Each entry has all its settings: what a file leaves out is at its default.
#[derive(Default)]
pub struct Manifest {
    pub tenants: Vec<(String, TenantSettings)>,
    pub keys: Vec<KeyEntry>,
    pub end_users: Vec<EndUserEntry>,
    pub adjustments: Vec<AdjustmentEntry>,
}

/// A key is known by its tenant and its name, or by its secret if it is being renamed.
pub struct KeyEntry {
    pub tenant: String,
    /// `None` leaves an existing key's secret as it is.
    pub digest: Option<Digest>,
    pub settings: KeySettings,
}

pub struct EndUserEntry {
    pub tenant: String,
    pub name: String,
    pub settings: EndUserSettings,
}

/// It is made unless the tenant has one with its reference.
pub struct AdjustmentEntry {
    pub key_name: Option<String>,
    pub correction: Correction,
}

#[derive(Clone, Copy)]
pub struct Options {
    /// Whether what the manifest lacks is deleted.
    pub prune: bool,
    pub dry_run: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Difference {
    pub action: Action,
    pub kind: Kind,
    pub tenant: String,
    /// A key's name, an end user's id or an adjustment's reference.
    pub name: Option<String>,
    /// The id of the key that it concerns. In a dry run, a new key and an adjustment have none.
    pub key_id: Option<Arc<str>>,
    /// Each setting that changes, as `{from, to}`.
    pub changes: Metadata,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "DifferenceAction")]
pub enum Action {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "DifferenceKind")]
pub enum Kind {
    Tenant,
    Key,
    EndUser,
    Adjustment,
}

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    /// `field` is a path such as `keys[2].tenant`, and `problem` completes a sentence about it.
    #[error("{field} {problem}")]
    Entry { field: String, problem: String },
    #[error(transparent)]
    Directory(#[from] DirectoryError),
}

impl From<StoreError> for ApplyError {
    fn from(error: StoreError) -> ApplyError {
        ApplyError::Directory(error.into())
    }
}

/// One run, within its transaction.
struct Run<'a> {
    change: Change<'a>,
    options: Options,
    differences: Vec<Difference>,
    /// The tenants that there will be in the end.
    tenants: HashSet<String>,
}

/// An entry of the manifest, as its list and its position there.
#[derive(Clone, Copy)]
struct Place(&'static str, usize);

type Result<T> = std::result::Result<T, ApplyError>;

impl Directory {
    /// After adjustments, what has been spent must be read again.
    pub async fn apply(
        &self,
        actor: Actor,
        manifest: Manifest,
        options: Options,
    ) -> Result<Vec<Difference>> {
        let shared = self.0.clone();
        let apply = move |connection: &Connection| {
            let transaction = connection.write(AdvisoryLock::Change)?;
            let seen = *shared.seen.lock();
            let change = Change { connection, actor: &actor, now: wall_clock::now() };
            let mut run = Run { change, options, differences: Vec::new(), tenants: HashSet::new() };
            run.tenants(manifest.tenants)?;
            run.keys(manifest.keys)?;
            run.end_users(manifest.end_users)?;
            run.adjustments(manifest.adjustments)?;
            if !options.dry_run {
                let changes = Changes::read(connection, seen)?;
                transaction.commit()?;
                shared.add_reading(changes);
            }
            Ok(run.differences)
        };
        self.0.database.run(apply).await
    }
}

impl Run<'_> {
    fn tenants(&mut self, entries: Vec<(String, TenantSettings)>) -> Result<()> {
        let existing =
            tenants::select(self.change.connection, "deleted_at IS NULL ORDER BY name", &[])?;
        let settings_of: HashMap<&str, &TenantSettings> =
            existing.iter().map(|tenant| (&*tenant.name, &tenant.settings)).collect();
        for (position, (name, settings)) in entries.into_iter().enumerate() {
            if let Some(before) = settings_of.get(&*name) {
                if self.note_update(
                    Kind::Tenant,
                    &name,
                    None,
                    None,
                    differences(*before, &settings),
                ) {
                    self.change.update_tenant(&name, |stored| *stored = settings)?;
                }
            } else {
                self.note(
                    Action::Create,
                    Kind::Tenant,
                    &name,
                    None,
                    None,
                    differences(&TenantSettings::default(), &settings),
                );
                self.change
                    .create_tenant(&name, settings)
                    .map_err(|error| Place("tenants", position).blame(error))?;
            }
            self.tenants.insert(name);
        }
        for tenant in &existing {
            if !self.options.prune {
                self.tenants.insert(tenant.name.to_string());
            } else if !self.tenants.contains(&*tenant.name) {
                self.change.delete_tenant(&tenant.name)?;
                self.note(Action::Delete, Kind::Tenant, &tenant.name, None, None, Metadata::new());
            }
        }
        Ok(())
    }

    fn keys(&mut self, entries: Vec<KeyEntry>) -> Result<()> {
        let live = keys::select(self.change.connection, "revoked_at IS NULL ORDER BY seq", &[])?;
        let mut unclaimed: HashMap<&str, &Key> = live.iter().map(|key| (&*key.id, key)).collect();
        // Secrets are matched first, so that two keys can trade names.
        let mut by_secret = Vec::new();
        for (position, entry) in entries.iter().enumerate() {
            self.require_tenant(&entry.tenant, Place("keys", position))?;
            by_secret.push(self.key_with_secret(entry, &mut unclaimed, Place("keys", position))?);
        }
        let mut by_name = HashMap::<_, Vec<&Key>>::new();
        for key in unclaimed.values() {
            by_name
                .entry((key.tenant.to_string(), key.settings.name.clone()))
                .or_default()
                .push(key);
        }
        for (position, (entry, with_secret)) in entries.into_iter().zip(by_secret).enumerate() {
            let place = Place("keys", position);
            if let Some(key) = with_secret {
                self.update_key(key, entry.settings, None)?;
                continue;
            }
            let mut namesakes = by_name
                .remove(&(entry.tenant.clone(), entry.settings.name.clone()))
                .unwrap_or_default();
            // A member's own key may have any name.
            namesakes.retain(|key| {
                key.settings.owner.is_none() || key.settings.owner == entry.settings.owner
            });
            match namesakes[..] {
                [] => self.create_key(entry, place)?,
                [key] => {
                    unclaimed.remove(&*key.id);
                    self.update_key(key, entry.settings, entry.digest)?;
                }
                _ => return Err(place.fault("name", "is that of several keys of the tenant; give the `key_sha256` of the one that is meant")),
            }
        }
        for key in live.iter().filter(|key| unclaimed.contains_key(&*key.id)) {
            if self.options.prune && !self.is_self_service(key)? {
                self.change.revoke_key(&key.id)?;
                self.note(
                    Action::Delete,
                    Kind::Key,
                    &key.tenant,
                    key.settings.name.clone(),
                    Some(key.id.clone()),
                    Metadata::new(),
                );
            }
        }
        Ok(())
    }

    /// Takes the key that has the entry's secret. A secret that was revoked or replaced is never brought back.
    fn key_with_secret<'k>(
        &self,
        entry: &KeyEntry,
        unclaimed: &mut HashMap<&str, &'k Key>,
        place: Place,
    ) -> Result<Option<&'k Key>> {
        let Some(digest) = &entry.digest else { return Ok(None) };
        let Some((_, secret)) =
            keys::secrets(self.change.connection, "sha256 = ?", &values![digest])?.pop()
        else {
            return Ok(None);
        };
        let problem = match unclaimed.remove(&*secret.key_id) {
            None => "is that of a revoked key; take the key out, or give it a new secret",
            Some(key) if *key.tenant != *entry.tenant => "is that of another tenant's key",
            Some(_) if secret.expires_at.is_some() => {
                "is that of a secret which has been rotated; give the new one's, or leave it out"
            }
            Some(key) => return Ok(Some(key)),
        };
        Err(place.fault("key_sha256", problem))
    }

    fn create_key(
        &mut self,
        KeyEntry { tenant, digest, settings }: KeyEntry,
        place: Place,
    ) -> Result<()> {
        let digest = digest.ok_or_else(|| {
            place.fault("key_sha256", "is required, since the tenant has no key of that name")
        })?;
        let changes = differences(
            &KeySettings { name: settings.name.clone(), ..KeySettings::default() },
            &settings,
        );
        let key = self
            .change
            .create_key(&tenant, settings, Some(digest))
            .map_err(|error| place.blame(error))?
            .details;
        self.note(
            Action::Create,
            Kind::Key,
            &tenant,
            key.settings.name.clone(),
            (!self.options.dry_run).then(|| key.id.clone()),
            changes,
        );
        Ok(())
    }

    fn update_key(
        &mut self,
        key: &Key,
        settings: KeySettings,
        new_secret: Option<Digest>,
    ) -> Result<()> {
        let mut changes = differences(&key.settings, &settings);
        if new_secret.is_some() {
            self.change.rotate_key(&key.id, Duration::ZERO, new_secret)?;
            changes.insert(
                "key_sha256".into(),
                json!({"from": "(the former secret)", "to": "(a new secret)"}),
            );
        }
        if self.note_update(
            Kind::Key,
            &key.tenant,
            settings.name.clone(),
            Some(key.id.clone()),
            changes,
        ) {
            self.change.update_key(&key.id, |stored| *stored = settings)?;
        }
        Ok(())
    }

    /// A person's key whose secret Tacho made is in no manifest, and is not pruned.
    fn is_self_service(&self, key: &Key) -> Result<bool> {
        let sql = "SELECT 1 FROM audit WHERE target = ? AND action = 'key.adopt'";
        Ok(key.settings.owner.is_some()
            && !self.change.connection.exists(sql, &values![&key.id])?)
    }

    fn end_users(&mut self, entries: Vec<EndUserEntry>) -> Result<()> {
        let sql = "SELECT tenant, name FROM end_users ORDER BY tenant, name";
        let mut unlisted: Vec<(String, String)> =
            self.change.connection.all(sql, &[], |row| row.take())?;
        let listed: HashSet<_> = entries.iter().map(|entry| (&entry.tenant, &entry.name)).collect();
        unlisted.retain(|(tenant, name)| {
            self.options.prune && self.tenants.contains(tenant) && !listed.contains(&(tenant, name))
        });
        for (position, EndUserEntry { tenant, name, settings }) in entries.into_iter().enumerate() {
            self.require_tenant(&tenant, Place("end_users", position))?;
            let before = self.change.set_end_user(&tenant, &name, &settings)?;
            self.note_update(
                Kind::EndUser,
                &tenant,
                Some(name),
                None,
                differences(&before, &settings),
            );
        }
        for (tenant, name) in unlisted {
            self.change.set_end_user(&tenant, &name, &EndUserSettings::default())?;
            self.note(Action::Delete, Kind::EndUser, &tenant, Some(name), None, Metadata::new());
        }
        Ok(())
    }

    fn adjustments(&mut self, entries: Vec<AdjustmentEntry>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let connection = self.change.connection;
        let mut key_ids = HashMap::<_, Vec<_>>::new();
        for key in keys::select(connection, "revoked_at IS NULL", &[])? {
            key_ids.entry((key.tenant.to_string(), key.settings.name)).or_default().push(key.id);
        }
        for (position, AdjustmentEntry { key_name, mut correction }) in
            entries.into_iter().enumerate()
        {
            let place = Place("adjustments", position);
            let sql = "SELECT tokens, cost FROM adjustments WHERE tenant = ? AND reference = ?";
            match connection.all(sql, &values![&correction.tenant, &correction.reference], |row| row.take())?.pop() {
                None => {}
                Some(amounts) if (correction.tokens, correction.cost.billionths()) == amounts => continue,
                Some(_) => return Err(place.fault("reference", "is that of an adjustment with other amounts; enter the difference under a new one")),
            }
            self.require_tenant(&correction.tenant, place)?;
            if key_name.is_some() {
                let Some([id]) =
                    key_ids.get(&(correction.tenant.clone(), key_name)).map(Vec::as_slice)
                else {
                    return Err(place.fault("key", "must be the name of one key of the tenant"));
                };
                correction.key_id = Some(id.clone());
            }
            let amounts = [
                ("tokens", json!(correction.tokens), correction.tokens != 0),
                ("cost", json!(correction.cost), correction.cost.billionths() != 0),
            ];
            let changes = amounts.into_iter().filter(|(.., is_given)| *is_given);
            let changes = changes
                .map(|(name, amount, _)| (name.into(), json!({"from": Value::Null, "to": amount})))
                .collect();
            self.note(
                Action::Create,
                Kind::Adjustment,
                &correction.tenant,
                correction.reference.clone(),
                correction.key_id.clone().filter(|_| !self.options.dry_run),
                changes,
            );
            match adjustments::check_and_insert(connection, self.change.actor.clone(), correction) {
                Ok(_) => {}
                Err(AdjustmentError::Store(error)) => return Err(error.into()),
                Err(error) => {
                    return Err(place.fault("reference", format!("cannot be entered: {error}")));
                }
            }
        }
        Ok(())
    }

    fn require_tenant(&self, tenant: &str, place: Place) -> Result<()> {
        let problem = if self.options.prune {
            "must be one of the listed tenants, since any other is pruned"
        } else {
            "names no tenant"
        };
        self.tenants.contains(tenant).then_some(()).ok_or_else(|| place.fault("tenant", problem))
    }

    /// Tells whether anything changes.
    fn note_update(
        &mut self,
        kind: Kind,
        tenant: &str,
        name: Option<String>,
        key_id: Option<Arc<str>>,
        changes: Metadata,
    ) -> bool {
        let is_changed = !changes.is_empty();
        if is_changed {
            self.note(Action::Update, kind, tenant, name, key_id, changes);
        }
        is_changed
    }

    fn note(
        &mut self,
        action: Action,
        kind: Kind,
        tenant: &str,
        name: Option<String>,
        key_id: Option<Arc<str>>,
        changes: Metadata,
    ) {
        self.differences.push(Difference {
            action,
            kind,
            tenant: tenant.into(),
            name,
            key_id,
            changes,
        });
    }
}

impl Place {
    fn fault(self, field: &str, problem: impl Into<String>) -> ApplyError {
        ApplyError::Entry {
            field: format!("{}[{}].{field}", self.0, self.1),
            problem: problem.into(),
        }
    }

    fn blame(self, error: DirectoryError) -> ApplyError {
        match error {
            DirectoryError::NameTaken => {
                self.fault("name", "was that of a deleted tenant, and a name is never reused")
            }
            DirectoryError::TooManyKeys => {
                self.fault("owner", format!("cannot have another key: {error}"))
            }
            other => other.into(),
        }
    }
}
