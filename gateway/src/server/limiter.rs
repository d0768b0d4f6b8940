//! What a listener asks of its connections, and how many it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use tacho_core::api::error::{ApiError, Code};
use tokio_rustls::TlsAcceptor;

use crate::config::Timeouts;

/// Beyond the limit, this many more connections are kept for long enough to be told why. Any others are closed at once.
const MAX_REFUSED: usize = 256;

pub(super) struct ConnectionLimiter {
    pub rules: ArcSwap<ListenerRules>,
    /// Whether another process has the socket, so that a client who is told to reconnect is served.
    pub is_handed_over: AtomicBool,
    /// How many connections are being served.
    served: AtomicUsize,
    /// How many connections are open only to be told that they are refused.
    refused: AtomicUsize,
    note_refusal: Box<dyn Fn(&ApiError) + Send + Sync>,
}

/// A listener's settings. A connection keeps the ones that it was opened under.
pub(super) struct ListenerRules {
    pub tls: Option<TlsAcceptor>,
    pub connections: usize,
    pub timeouts: Timeouts,
}

/// One open connection.
pub(super) struct ConnectionPermit<'a> {
    count: &'a AtomicUsize,
    pub is_refused: bool,
}

impl ConnectionLimiter {
    pub fn new(
        rules: ListenerRules,
        note_refusal: impl Fn(&ApiError) + Send + Sync + 'static,
    ) -> Arc<ConnectionLimiter> {
        Arc::new(ConnectionLimiter {
            rules: ArcSwap::from_pointee(rules),
            is_handed_over: false.into(),
            served: AtomicUsize::new(0),
            refused: AtomicUsize::new(0),
            note_refusal: Box::new(note_refusal),
        })
    }

    pub fn connections(&self) -> usize {
        self.served.load(Ordering::Acquire)
    }

    pub fn try_acquire(&self, rules: &ListenerRules) -> Option<ConnectionPermit<'_>> {
        let take = |is_refused: bool, most| {
            let count = if is_refused { &self.refused } else { &self.served };
            let more = |open: usize| (open < most).then_some(open + 1);
            count.fetch_update(Ordering::AcqRel, Ordering::Acquire, more).ok()?;
            Some(ConnectionPermit { count, is_refused })
        };
        take(false, rules.connections).or_else(|| {
            (self.note_refusal)(&overloaded());
            take(true, MAX_REFUSED)
        })
    }
}

impl Drop for ConnectionPermit<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Ordering::AcqRel);
    }
}

pub(super) fn overloaded() -> ApiError {
    let message = "The gateway has as many connections as its limit (limits.connections) allows.";
    ApiError::new(Code::Overloaded, message)
}
