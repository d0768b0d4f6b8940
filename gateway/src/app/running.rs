//! The requests that have been admitted and have not ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;
use tacho_core::api::error::Code;
use tacho_core::meter::id::RequestId;

/// Ends a request from outside its task. The request still gets its receipt.
pub trait Cancel: Send + Sync {
    fn cancel(&self, reason: Code);
}

#[derive(Default)]
pub struct RunningRequests {
    by_id: DashMap<RequestId, Arc<dyn Cancel>>,
    /// The map's own length would take all its locks.
    count: AtomicUsize,
    /// These, and the requests that wait to be admitted.
    slots_taken: Arc<AtomicUsize>,
}

/// One of the requests that `limits.requests` allows. Dropping it makes room for another.
pub struct RequestSlot(Arc<AtomicUsize>);

impl Drop for RequestSlot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl RunningRequests {
    pub(super) fn take_slot(&self, limit: usize) -> Option<RequestSlot> {
        let one_more = |taken: usize| (taken < limit).then_some(taken + 1);
        self.slots_taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok()?;
        Some(RequestSlot(self.slots_taken.clone()))
    }

    pub fn add(&self, id: RequestId, request: Arc<dyn Cancel>) {
        self.by_id.insert(id, request);
        self.count.fetch_add(1, Ordering::AcqRel);
    }

    pub fn remove(&self, id: RequestId) {
        self.by_id.remove(&id);
        self.count.fetch_sub(1, Ordering::AcqRel);
    }

    pub(super) fn contains(&self, id: RequestId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn count(&self) -> usize {
        self.count.load(Ordering::Acquire)
    }

    /// Tells whether the request was running.
    pub(super) fn cancel(&self, id: RequestId, reason: Code) -> bool {
        self.by_id.get(&id).inspect(|request| request.cancel(reason)).is_some()
    }

    pub(super) fn cancel_all(&self, reason: Code) {
        for request in &self.by_id {
            request.cancel(reason);
        }
    }
}
