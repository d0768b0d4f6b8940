//! The responses that are kept in memory so that a conversation can go on from them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

/// What an entry takes beside its JSON.
const ENTRY_BYTES: usize = 256;

/// A digest of an entry's owner, kind and id. Nobody else's request has the same, so entries are private to their owner.
pub type Name = [u8; 32];

#[derive(Default)]
pub struct KeptResponses {
    entries: HashMap<Name, Entry>,
    tenants: HashMap<Arc<str>, Tenant>,
    bytes: usize,
    uses: u64,
}

struct Entry {
    json: Bytes,
    tenant: Arc<str>,
    used_at: Instant,
    /// Its key in its tenant's `by_use`.
    last_use: u64,
}

#[derive(Default)]
struct Tenant {
    bytes: usize,
    by_use: BTreeMap<u64, Name>,
}

impl KeptResponses {
    /// Over `max_bytes`, the tenant that has the most loses what it has used least lately, so that one busy tenant
    /// does not end the others' conversations.
    pub fn insert(
        &mut self,
        tenant: &Arc<str>,
        name: Name,
        json: Bytes,
        now: Instant,
        max_bytes: usize,
    ) {
        self.remove(&name);
        let bytes = json.len() + ENTRY_BYTES;
        if bytes > max_bytes {
            return;
        }
        self.uses += 1;
        self.bytes += bytes;
        let owner = self.tenants.entry(tenant.clone()).or_default();
        owner.bytes += bytes;
        owner.by_use.insert(self.uses, name);
        self.entries.insert(
            name,
            Entry { json, tenant: tenant.clone(), used_at: now, last_use: self.uses },
        );
        self.shrink_to(max_bytes);
    }

    /// A use keeps an entry for longer.
    pub fn get(&mut self, name: &Name, now: Instant) -> Option<Bytes> {
        let entry = self.entries.get_mut(name)?;
        let by_use = &mut self.tenants.get_mut(&entry.tenant)?.by_use;
        self.uses += 1;
        by_use.remove(&entry.last_use);
        by_use.insert(self.uses, *name);
        entry.last_use = self.uses;
        entry.used_at = now;
        Some(entry.json.clone())
    }

    pub fn remove(&mut self, name: &Name) {
        let Some(entry) = self.entries.remove(name) else { return };
        let bytes = entry.json.len() + ENTRY_BYTES;
        self.bytes -= bytes;
        let Some(tenant) = self.tenants.get_mut(&entry.tenant) else { return };
        tenant.bytes -= bytes;
        tenant.by_use.remove(&entry.last_use);
        if tenant.by_use.is_empty() {
            self.tenants.remove(&entry.tenant);
        }
    }

    /// Drops what has not been used for `keep_for`.
    pub fn expire(&mut self, now: Instant, keep_for: Duration) {
        let is_old =
            |name: &&Name| now.saturating_duration_since(self.entries[*name].used_at) >= keep_for;
        let old =
            self.tenants.values().flat_map(|tenant| tenant.by_use.values().take_while(is_old));
        for name in old.copied().collect::<Vec<_>>() {
            self.remove(&name);
        }
    }

    pub fn shrink_to(&mut self, max_bytes: usize) {
        while self.bytes > max_bytes
            && let Some(largest) = self.tenants.values().max_by_key(|tenant| tenant.bytes)
            && let Some((_, &name)) = largest.by_use.first_key_value()
        {
            self.remove(&name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_tenant_evicts_only_its_own_and_what_it_has_not_used() {
        let (mut kept, now) = (KeptResponses::default(), Instant::now());
        let (busy, quiet) = (Arc::from("busy"), Arc::from("quiet"));
        let json = Bytes::from(vec![0; 1_000 - ENTRY_BYTES]);
        kept.insert(&quiet, [0; 32], json.clone(), now, 4_000);
        for number in 1..=50 {
            kept.insert(&busy, [number; 32], json.clone(), now, 4_000);
            kept.get(&[1; 32], now);
            assert!(kept.bytes <= 4_000);
        }
        let left: Vec<u8> =
            (0..=50).filter(|&number| kept.get(&[number; 32], now).is_some()).collect();
        assert_eq!(left, [0, 1, 49, 50]);
    }

    #[test]
    fn an_entry_expires_after_its_last_use_and_leaves_nothing() {
        let (mut kept, start) = (KeptResponses::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for number in [1, 2] {
            kept.insert(&Arc::from("t"), [number; 32], Bytes::new(), start, 4_000);
        }
        kept.get(&[1; 32], at(50));
        kept.expire(at(60), Duration::from_secs(60));
        assert_eq!(kept.entries.keys().collect::<Vec<_>>(), [&[1; 32]]);
        kept.expire(at(110), Duration::from_secs(60));
        assert_eq!((kept.bytes, kept.tenants.len()), (0, 0));
    }
}
