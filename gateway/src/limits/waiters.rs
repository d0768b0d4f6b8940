//! The order of one tenant's requests that wait for room under a limit.
//!
//! A request waits under the limits of one of its scopes, and holds up only the younger requests that share those.
//! Ids sort by age.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tacho_core::meter::id::RequestId;
use tacho_core::quota::{EffectiveLimits, Scope, WaitersAhead};
use tokio::sync::Notify;

type Queue = BTreeMap<RequestId, Waiter>;

struct Waiter {
    woken: Arc<Notify>,
    /// What it takes of the tenant's admission queue.
    units: u32,
}

#[derive(Default)]
pub(super) struct Waiters(Mutex<HashMap<Scope, Queue>>);

/// A request's place among the waiters. Dropping it lets the next one ask.
pub(super) struct Place<'a> {
    waiters: &'a Waiters,
    id: RequestId,
    pub scope: Scope,
    pub woken: Arc<Notify>,
}

impl Waiters {
    pub fn ahead_of(&self, id: RequestId, limits: &EffectiveLimits<'_>) -> WaitersAhead {
        let queues = self.0.lock();
        if queues.is_empty() {
            return WaitersAhead::default();
        }
        let has_older = |position: &usize| {
            let queue = queues.get(&limits.scopes[*position].0);
            queue.is_some_and(|queue| queue.range(..id).next().is_some())
        };
        WaitersAhead::at((0..limits.scopes.len()).filter(has_older))
    }

    /// What the requests that wait under a scope's limits take of the tenant's admission queue.
    pub fn units_under(&self, scope: &Scope) -> u32 {
        self.0.lock().get(scope).map_or(0, |queue| queue.values().map(|waiter| waiter.units).sum())
    }

    pub fn join(&self, id: RequestId, scope: Scope, units: u32) -> Place<'_> {
        let woken = Arc::<Notify>::default();
        self.0
            .lock()
            .entry(scope.clone())
            .or_default()
            .insert(id, Waiter { woken: woken.clone(), units });
        Place { waiters: self, id, scope, woken }
    }

    /// Has the oldest request of each queue ask again.
    pub fn wake_all(&self) {
        for queue in self.0.lock().values() {
            wake_oldest(queue);
        }
    }

    /// The same, for the scopes in which room has been freed.
    pub fn wake(&self, scopes: impl Iterator<Item = Scope>) {
        let queues = self.0.lock();
        if !queues.is_empty() {
            for queue in scopes.filter_map(|scope| queues.get(&scope)) {
                wake_oldest(queue);
            }
        }
    }
}

fn wake_oldest(queue: &Queue) {
    if let Some(oldest) = queue.values().next() {
        oldest.woken.notify_one();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut queues = self.waiters.0.lock();
        let Some(queue) = queues.get_mut(&self.scope) else { return };
        queue.remove(&self.id);
        wake_oldest(queue);
        if queue.is_empty() {
            queues.remove(&self.scope);
        }
        drop(queues);
        // A waiter under another scope may have been behind this one too. That is rare for an end user's scope, and
        // there may be thousands of those.
        if !self.scope.is_of_an_end_user() {
            self.waiters.wake_all();
        }
    }
}
