//! Lets a burst of first requests share readings of the ledger.

use std::collections::HashSet;

use parking_lot::Mutex;
use tacho_core::quota::Scope;

/// One tenant's requests that wait for what their scopes have spent. Each reads for the others too, in its turn.
#[derive(Default)]
pub struct LoadQueue {
    turn: tokio::sync::Mutex<()>,
    wanted: Mutex<HashSet<Scope>>,
}

pub struct Turn<'a> {
    queue: &'a LoadQueue,
    _guard: tokio::sync::MutexGuard<'a, ()>,
}

/// Takes a request's scopes off the list when it stops waiting, for whatever reason.
struct Listed<'a>(&'a LoadQueue, &'a [Scope]);

impl LoadQueue {
    /// By the time that this returns, an earlier request may have loaded `scopes`.
    pub async fn wait_for_turn(&self, scopes: &[Scope]) -> Turn<'_> {
        self.wanted.lock().extend(scopes.iter().cloned());
        let _listed = Listed(self, scopes);
        Turn { queue: self, _guard: self.turn.lock().await }
    }
}

impl Turn<'_> {
    /// `own`, and up to `most` of the scopes that others wait for.
    pub fn batch(&self, own: Vec<Scope>, most: usize) -> Vec<Scope> {
        let mut wanted = self.queue.wanted.lock();
        let batch: HashSet<Scope> = wanted.extract_if(|_| true).take(most).chain(own).collect();
        batch.into_iter().collect()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let mut wanted = self.0.wanted.lock();
        for scope in self.1 {
            wanted.remove(scope);
        }
    }
}
