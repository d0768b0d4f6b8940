//! Bounds the sequences that are running or waiting, so that one tenant's flood leaves room for the others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::schedule::TenantId;

/// Tokenising takes much memory for a moment, so only so many requests do it at once.
const PREPARING_AT_ONCE: usize = 2;

/// A tenant may hold no more places than it leaves free, of twice `per_tenant` in all. A tenant alone
/// therefore has `per_tenant`, and tenants that flood together tend to equal parts with one part free.
pub(super) struct Places {
    pub per_tenant: usize,
    tenants: Mutex<HashMap<TenantId, TenantPlaces>>,
    preparing: Arc<Semaphore>,
}

struct TenantPlaces {
    held: usize,
    /// Taken before the shared semaphore, so that a tenant has only so many requests ahead of another's.
    preparing: Arc<Semaphore>,
}

/// Places that are given back when it is dropped.
pub(super) struct Reservation {
    places: Arc<Places>,
    pub tenant: TenantId,
    count: usize,
}

impl Places {
    pub fn new(per_tenant: usize) -> Arc<Places> {
        let preparing = Arc::new(Semaphore::new(PREPARING_AT_ONCE));
        Arc::new(Places { per_tenant, tenants: Mutex::default(), preparing })
    }

    pub fn reserve(self: &Arc<Self>, tenant: TenantId, count: usize) -> Option<Reservation> {
        let mut tenants = self.tenants();
        let in_all = count + tenants.values().map(|places| places.held).sum::<usize>();
        let own = count + tenants.get(&tenant).map_or(0, |places| places.held);
        if count > 0 {
            if own + in_all > 2 * self.per_tenant {
                return None;
            }
            let new =
                || TenantPlaces { held: 0, preparing: Arc::new(Semaphore::new(PREPARING_AT_ONCE)) };
            tenants.entry(tenant).or_insert_with(new).held = own;
        }
        Some(Reservation { places: self.clone(), tenant, count })
    }

    fn tenants(&self) -> MutexGuard<'_, HashMap<TenantId, TenantPlaces>> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation {
    /// Waits until the request may be tokenised, which it may while it has the permits.
    pub async fn wait_to_prepare(&self) -> Option<[OwnedSemaphorePermit; 2]> {
        let own = self.places.tenants().get(&self.tenant)?.preparing.clone();
        let own = own.acquire_owned().await.ok()?;
        Some([own, self.places.preparing.clone().acquire_owned().await.ok()?])
    }

    /// A reservation for each place, so that each choice frees its own as it ends.
    pub fn split(mut self) -> impl Iterator<Item = Reservation> {
        std::iter::from_fn(move || {
            self.count = self.count.checked_sub(1)?;
            Some(Reservation { places: self.places.clone(), tenant: self.tenant, count: 1 })
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut tenants = self.places.tenants();
        let Some(places) = tenants.get_mut(&self.tenant) else { return };
        places.held -= self.count;
        if places.held == 0 {
            tenants.remove(&self.tenant);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn each_flood_leaves_room_for_the_next_tenant() {
        let places = Places::new(320);
        let flood = |name: &[u8]| {
            std::iter::from_fn(|| places.reserve(TenantId::named(name), 1)).collect::<Vec<_>>()
        };
        let floods = [b"a", b"b", b"c"].map(|name| flood(name));
        assert_eq!(floods.each_ref().map(Vec::len), [320, 160, 80]);
        drop(floods);
        assert!(places.tenants().is_empty());

        let mut choices = places.reserve(TenantId::named(b"a"), 320).unwrap().split();
        drop(choices.next());
        assert_eq!(flood(b"a").len(), 1);
    }

    #[tokio::test]
    async fn a_tenant_s_backlog_is_not_tokenised_before_another_s_request() {
        let places = Places::new(8);
        let [flood, other] = [b"a", b"b"].map(|name| places.reserve(TenantId::named(name), 1));
        let (flood, other) = (flood.unwrap(), other.unwrap());
        let [first, _second] = [flood.wait_to_prepare().await, flood.wait_to_prepare().await];
        let mut third = Box::pin(flood.wait_to_prepare());
        let mut other = Box::pin(other.wait_to_prepare());
        assert!((&mut third).now_or_never().is_none() && (&mut other).now_or_never().is_none());
        drop(first);
        assert!(third.now_or_never().is_none() && other.now_or_never().flatten().is_some());
    }
}
