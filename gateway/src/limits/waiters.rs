//! The order of one tenant's requests that wait for room under a limit.
//!
//! A request waits under the tenant's limits or under its key's, and holds up only the younger requests that share
//! those. Ids sort by age.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tacho_core::meter::id::RequestId;
use tacho_core::quota::WaitersAhead;
use tokio::sync::Notify;

/// A key's id, or `None` for the tenant.
type QueueName = Option<Arc<str>>;

#[derive(Default)]
pub(super) struct Waiters(Mutex<HashMap<QueueName, BTreeMap<RequestId, Arc<Notify>>>>);

/// A request's place among the waiters. Dropping it lets the next one ask.
pub(super) struct Place<'a> {
    waiters: &'a Waiters,
    id: RequestId,
    pub queue: QueueName,
    pub woken: Arc<Notify>,
}

impl Waiters {
    pub fn ahead_of(&self, id: RequestId, key_id: &Arc<str>) -> WaitersAhead {
        let queues = self.0.lock();
        if queues.is_empty() {
            return WaitersAhead::default();
        }
        let has_older = |name: QueueName| {
            queues.get(&name).is_some_and(|queue| queue.range(..id).next().is_some())
        };
        WaitersAhead { tenant: has_older(None), key: has_older(Some(key_id.clone())) }
    }

    pub fn join(&self, id: RequestId, queue: QueueName) -> Place<'_> {
        let woken = Arc::<Notify>::default();
        self.0.lock().entry(queue.clone()).or_default().insert(id, woken.clone());
        Place { waiters: self, id, queue, woken }
    }

    /// Has the oldest request of each queue ask again.
    pub fn wake(&self) {
        for oldest in self.0.lock().values().filter_map(|queue| queue.values().next()) {
            oldest.notify_one();
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut queues = self.waiters.0.lock();
        let Some(queue) = queues.get_mut(&self.queue) else { return };
        queue.remove(&self.id);
        match queue.values().next() {
            Some(oldest) => oldest.notify_one(),
            None => drop(queues.remove(&self.queue)),
        }
        drop(queues);
        // A waiter under a key may have been behind this one under the tenant.
        if self.queue.is_none() {
            self.waiters.wake();
        }
    }
}
