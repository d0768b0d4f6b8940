//! The keys of a manifest.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::json;

use super::{Action, KeyEntry, Kind, Place, Result, Run};
use crate::Digest;
use crate::directory::audit::differences;
use crate::directory::{Key, KeySettings, Metadata, keys};
use crate::sql::values;

impl Run<'_> {
    pub(super) fn keys(&mut self, entries: Vec<KeyEntry>) -> Result<()> {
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
}
