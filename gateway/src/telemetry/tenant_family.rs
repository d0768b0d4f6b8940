//! A family of metrics with a tenant among its labels, whose series go when the tenant does.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;

use super::labels::Name;

pub(super) struct TenantFamily<L, M> {
    family: Family<L, M>,
    /// A family cannot list its own series.
    by_tenant: Mutex<HashMap<Arc<str>, HashSet<L>>>,
}

impl<L: Clone + Eq + Hash, M> TenantFamily<L, M> {
    pub fn new(family: Family<L, M>) -> Self {
        TenantFamily { family, by_tenant: Mutex::default() }
    }

    pub fn record<T>(&self, tenant: Option<&Name>, labels: &L, record: impl FnOnce(&M) -> T) -> T {
        if let Some(metric) = self.family.get(labels) {
            return record(&metric);
        }
        let mut by_tenant = self.by_tenant.lock();
        if let Some(Name(tenant)) = tenant {
            by_tenant.entry(tenant.clone()).or_default().insert(labels.clone());
        }
        record(&self.family.get_or_create(labels))
    }

    pub fn forget(&self, is_deleted: &dyn Fn(&str) -> bool) {
        for (_, series) in self.by_tenant.lock().extract_if(|tenant, _| is_deleted(tenant)) {
            for labels in series {
                self.family.remove(&labels);
            }
        }
    }
}
