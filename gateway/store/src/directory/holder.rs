//! Finds the limits of a scope.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Period;
use tacho_core::quota::limits::Limits;
use tacho_core::quota::{Labels, Part, Scope};

use super::{Directory, Key, Tenant};
use crate::wall_clock;

static NO_LIMITS: LazyLock<Limits> = LazyLock::new(Limits::default);

/// One scope of a tenant, as something that has limits.
#[derive(Clone)]
pub struct Holder {
    pub tenant: Arc<Tenant>,
    /// The scope's owner, unless that is the tenant.
    pub(super) key: Option<Arc<Key>>,
    pub scope: Scope,
}

impl Holder {
    pub fn limits(&self) -> &Limits {
        let key = self.key.as_deref();
        match self.scope.part() {
            None => own_limits(&self.tenant, key),
            Some(part) => limits_of_part(&self.tenant, key, part).unwrap_or(&NO_LIMITS),
        }
    }

    /// The person whose key it is, if it is a key of someone's.
    pub fn key_owner(&self) -> Option<&str> {
        self.key.as_ref()?.settings.owner.as_deref()
    }

    /// A part of the same owner.
    pub fn with(&self, part: Part<'_>) -> Holder {
        Holder { scope: self.scope.with(part), ..self.clone() }
    }
}

impl Directory {
    /// `None` if the tenant has been deleted, or the scope's key does not exist.
    pub fn holder(&self, tenant: &str, scope: Scope) -> Option<Holder> {
        let tenant =
            self.0.tenants.get(tenant).filter(|tenant| tenant.deleted_at.is_none())?.clone();
        let key = match scope.key_id() {
            Some(id) => Some(self.cached_key(id)?),
            None => None,
        };
        Some(Holder { tenant, key, scope })
    }

    pub fn has_budgets(&self, tenant: &str, scope: &Scope) -> bool {
        self.holder(tenant, scope.clone()).is_some_and(|holder| holder.limits().has_budgets())
    }

    /// The scopes that cover `labels` and have budgets.
    pub fn budgeted_scopes(&self, tenant: &str, labels: &Labels<'_>) -> Vec<Scope> {
        let mut scopes = Vec::new();
        for owner in labels.owners().filter_map(|owner| self.holder(tenant, owner)) {
            let parts = limited_parts(&owner.tenant, owner.key.as_deref(), labels);
            let all = [(owner.scope.clone(), owner.limits())].into_iter().chain(parts);
            scopes.extend(all.filter(|(_, limits)| limits.has_budgets()).map(|(scope, _)| scope));
        }
        scopes
    }

    /// Whether no request can be in the scope any more: its key is revoked or has expired, or it is a part with no limits.
    pub fn is_gone(&self, tenant: &str, scope: &Scope) -> bool {
        let is_over = |key: &Key| {
            key.revoked_at.is_some()
                || key.settings.expires_at.is_some_and(|time| time <= wall_clock::now())
        };
        self.holder(tenant, scope.clone()).is_none_or(|holder| {
            holder.key.as_deref().is_some_and(is_over)
                || (scope.part().is_some() && holder.limits().is_none())
        })
    }

    /// Every tenant and live key, and every model and tag of theirs, that has a budget.
    pub fn holders_with_budgets(&self) -> Vec<Holder> {
        let tenants = self.0.tenants.iter().map(|tenant| (tenant.name.clone(), Scope::tenant()));
        let keys = self
            .0
            .keys
            .iter()
            .filter(|key| key.revoked_at.is_none() && !key.settings.limits.is_none());
        let owners: Vec<_> =
            tenants.chain(keys.map(|key| (key.tenant.clone(), Scope::key(&key.id)))).collect();
        let mut holders = Vec::new();
        for owner in owners.into_iter().filter_map(|(tenant, scope)| self.holder(&tenant, scope)) {
            holders.extend(owner.limits().named_parts().map(|part| owner.with(part)));
            holders.push(owner);
        }
        holders.retain(|holder| holder.limits().has_budgets());
        holders
    }

    /// For each tenant with budgets for its end users, the start of the longest period that those count.
    pub fn starts_of_end_user_budgets(&self, now: Timestamp) -> HashMap<Arc<str>, Timestamp> {
        let of_tenants = self
            .0
            .tenants
            .iter()
            .map(|tenant| (tenant.name.clone(), tenant.settings.limits.per_end_user.clone()));
        let live_keys = self.0.keys.iter().filter(|key| key.revoked_at.is_none());
        let of_keys =
            live_keys.map(|key| (key.tenant.clone(), key.settings.limits.per_end_user.clone()));
        let all: Vec<_> = of_tenants
            .chain(of_keys)
            .filter_map(|(tenant, limits)| Some((tenant, limits?)))
            .collect();
        let mut starts = HashMap::new();
        for (tenant, limits) in all {
            let windows = self.zone_of(&tenant).unwrap_or_default().windows_at(now);
            // A total would keep every name for ever, so it is held to the month.
            let periods = limits
                .budgets
                .iter()
                .map(|budget| if budget.per == Period::Total { Period::Month } else { budget.per });
            for period in periods {
                let start = starts.entry(tenant.clone()).or_insert(now);
                *start = windows.each[period as usize].start.min(*start);
            }
        }
        starts
    }

    pub fn tenants_with_budgets(&self) -> Vec<Holder> {
        let has_budgets =
            |tenant: &Tenant| tenant.deleted_at.is_none() && tenant.settings.limits.has_budgets();
        let tenants = self.0.tenants.iter().filter(|tenant| has_budgets(tenant));
        tenants
            .map(|tenant| Holder { tenant: tenant.clone(), key: None, scope: Scope::tenant() })
            .collect()
    }
}

/// The parts of the tenant, or of one of its keys, that cover `labels` and have limits.
pub(super) fn limited_parts<'a>(
    tenant: &'a Tenant,
    key: Option<&'a Key>,
    labels: &Labels<'a>,
) -> impl Iterator<Item = (Scope, &'a Limits)> {
    own_limits(tenant, key).parts_for(labels).filter_map(move |part| {
        let limits = limits_of_part(tenant, key, part).filter(|limits| !limits.is_none())?;
        Some((key.map_or_else(Scope::tenant, |key| Scope::key(&key.id)).with(part), limits))
    })
}

fn own_limits<'a>(tenant: &'a Tenant, key: Option<&'a Key>) -> &'a Limits {
    key.map_or(&tenant.settings.limits, |key| &key.settings.limits)
}

fn limits_of_part<'a>(
    tenant: &'a Tenant,
    key: Option<&'a Key>,
    part: Part<'_>,
) -> Option<&'a Limits> {
    let personal = match (key, part) {
        (None, Part::EndUser(name)) => {
            tenant.end_users.get(name).and_then(|person| person.limits.as_ref())
        }
        _ => None,
    };
    personal.map(|limits| &limits.0).or_else(|| own_limits(tenant, key).of_part(part))
}
