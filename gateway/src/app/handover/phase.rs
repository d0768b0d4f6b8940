//! During an upgrade only one process admits requests, so that budgets hold. From the handover on, the old
//! one passes what still reaches it to the new one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;

#[derive(Default)]
pub struct Handover {
    /// Spares every request a look at `phase`.
    is_underway: AtomicBool,
    phase: watch::Sender<Phase>,
}

#[derive(Default)]
pub(super) enum Phase {
    #[default]
    Serving,
    /// Requests wait to learn whether the new process takes over.
    Paused,
    /// With the socket on which the new process takes requests.
    HandedOver(Arc<PathBuf>),
}

impl Handover {
    pub fn is_underway(&self) -> bool {
        self.is_underway.load(Ordering::SeqCst)
    }

    pub(super) fn enter(&self, phase: Phase) {
        let is_underway = !matches!(phase, Phase::Serving);
        self.phase.send_replace(phase);
        self.is_underway.store(is_underway, Ordering::SeqCst);
    }

    /// Where the process that has taken over takes requests, if one has. It waits while that is being decided.
    pub async fn new_process_socket(&self) -> Option<Arc<PathBuf>> {
        if !self.is_underway() {
            return None;
        }
        let mut phase = self.phase.subscribe();
        match &*Box::pin(phase.wait_for(|phase| !matches!(phase, Phase::Paused))).await.ok()? {
            Phase::HandedOver(socket) => Some(socket.clone()),
            _ => None,
        }
    }
}
