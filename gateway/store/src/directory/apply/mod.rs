//! Brings tenants, keys and end users in line with a manifest, all or nothing.
//!
//! A dry run makes the same changes and rolls them back, so it finds every fault that the real run would.

mod adjustments;
mod keys;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::audit::differences;
use super::changes::Changes;
use super::{
    Actor, Change, Directory, DirectoryError, EndUserSettings, KeySettings, Metadata,
    TenantSettings, tenants,
};
use crate::ledger::Correction;
use crate::sql::{AdvisoryLock, Connection};
use crate::{Digest, StoreError, wall_clock};

/// Each entry has all its settings: what a file leaves out is at its default.
#[derive(Default)]
pub struct Manifest {
    pub tenants: Vec<(String, TenantSettings)>,
    pub keys: Vec<KeyEntry>,
    /// `None` leaves end users' settings to the admin API, even when pruning.
    pub end_users: Option<Vec<EndUserEntry>>,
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

/// An adjustment is known by its tenant and its reference.
pub struct AdjustmentEntry {
    /// Whether the manifest gives its time, which is otherwise that of the run that enters it.
    pub is_dated: bool,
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
            manifest.end_users.map(|entries| run.end_users(entries)).transpose()?;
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
            let before = self.change.set_end_user(&tenant, &name, &EndUserSettings::default())?;
            self.note(
                Action::Delete,
                Kind::EndUser,
                &tenant,
                Some(name),
                None,
                differences(&before, &EndUserSettings::default()),
            );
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
