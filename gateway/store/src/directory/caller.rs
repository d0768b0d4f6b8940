//! Who makes a request, and the limits that it is under.

use std::borrow::Cow;
use std::sync::Arc;

use tacho_core::api::dialect::is_name_of;
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::{EffectiveLimits, Labels, Scope};

use super::holder::limited_parts;
use super::keys::Secret;
use super::{Directory, Holder, Key, KeySettings, Tenant};
use crate::secrets::{Digest, sha256};

/// What receipts have as the key's id for a request with a JWT, and for one with nothing.
pub const JWT_KEY_ID: &str = "jwt";
pub const ANONYMOUS_KEY_ID: &str = "anonymous";

/// The holder of a key that exists, whether or not it may be used, or someone who needs no key.
#[derive(Clone)]
pub struct Caller {
    pub key: Arc<Key>,
    pub tenant: Arc<Tenant>,
    /// `None` for a caller with no key.
    secret: Option<Digest>,
    secret_expires_at: Option<Timestamp>,
}

impl Directory {
    pub fn identify(&self, presented: &[u8]) -> Option<Caller> {
        self.identify_by(sha256(presented))
    }

    /// A caller of the tenant who has shown something else than a key, or nothing. `key_id` stands for that in receipts.
    pub fn caller_without_key(
        &self,
        tenant: &str,
        key_id: &str,
        end_user: Option<String>,
    ) -> Option<Caller> {
        let tenant =
            self.0.tenants.get(tenant).filter(|tenant| tenant.deleted_at.is_none())?.clone();
        let settings = KeySettings { owner: end_user, ..KeySettings::default() };
        let key =
            Arc::new(Key::new(key_id.into(), tenant.name.clone(), settings, tenant.created_at));
        Some(Caller { key, tenant, secret: None, secret_expires_at: None })
    }

    /// The caller that the key's latest secret would be, for someone who may use the key without showing it.
    pub fn caller_with_key(&self, key_id: &str) -> Option<Caller> {
        let is_latest = |secret: &Secret| *secret.key_id == *key_id && secret.expires_at.is_none();
        let digest = *self.0.secrets.iter().find(|entry| is_latest(entry.value()))?.key();
        self.identify_by(digest)
    }

    /// The same caller, as the directory has it now.
    pub fn refresh(&self, caller: &Caller) -> Option<Caller> {
        match caller.secret {
            Some(digest) => self.identify_by(digest),
            None => Some(Caller {
                tenant: self.0.tenants.get(&caller.tenant.name)?.clone(),
                ..caller.clone()
            }),
        }
    }

    fn identify_by(&self, digest: Digest) -> Option<Caller> {
        let secret = self.0.secrets.get(&digest)?.clone();
        let key = self.0.keys.get(&secret.key_id)?.clone();
        let tenant = self.0.tenants.get(&key.tenant)?.clone();
        Some(Caller { key, tenant, secret: Some(digest), secret_expires_at: secret.expires_at })
    }
}

impl Caller {
    /// The end user who tells its requests from those of others with the same key id, as the holders of tokens have.
    pub fn distinguishing_end_user(&self) -> Option<&str> {
        self.key.settings.owner.as_deref().filter(|_| self.secret.is_none())
    }

    pub fn has_made(&self, receipt: &Receipt) -> bool {
        receipt.key_id == self.key.id
            && receipt.tenant == self.tenant.name
            && self
                .distinguishing_end_user()
                .is_none_or(|name| receipt.end_user.as_deref() == Some(name))
    }

    /// One of the scopes of its tenant or its key.
    pub fn holder(&self, scope: Scope) -> Holder {
        Holder { tenant: self.tenant.clone(), key: scope.key_id().map(|_| self.key.clone()), scope }
    }

    /// The limits of a request with these labels.
    pub fn limits<'a>(&'a self, labels: &Labels<'a>) -> EffectiveLimits<'a> {
        let Caller { tenant, key, .. } = self;
        let mut limits = EffectiveLimits::new(
            &tenant.settings.limits,
            &key.id,
            &key.settings.limits,
            &tenant.settings.timezone,
        );
        for owner in [None, Some(&**key)] {
            limits.scopes.extend(
                limited_parts(tenant, owner, labels)
                    .map(|(scope, limits)| (scope, Cow::Borrowed(limits))),
            );
        }
        limits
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

    /// Whether both the key's list of models and its tenant's allow a model that has these names.
    pub fn may_use(&self, names: &[&str]) -> bool {
        let names_it = |listed: &String| names.iter().any(|name| is_name_of(listed, name));
        let lists = [&self.key.settings.models, &self.tenant.settings.models];
        lists.into_iter().flatten().all(|list| list.iter().any(names_it))
    }
}
