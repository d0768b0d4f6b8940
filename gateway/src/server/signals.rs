//! The signals that end a process, and waiting until it may end.

use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::clock::until;

pub(super) struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> std::io::Result<Signals> {
        Ok(Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Waits until `is_so`, for `limit`, or for another signal, whichever ends first.
    pub async fn wait_for(&mut self, is_so: impl Fn() -> bool, limit: Duration) {
        tokio::select! {
            _ = tokio::time::timeout(limit, until(is_so)) => {}
            () = self.next() => {}
        }
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
