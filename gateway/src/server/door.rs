//! What a listener asks of its connections, and how many it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use tokio_rustls::TlsAcceptor;

use crate::config::Timeouts;
use crate::protocol::api_error::{ApiError, Code};

/// Beyond the limit, so many more are kept for long enough to be told why. Any others are closed at once.
const MOST_TURNED_AWAY: usize = 256;

pub(super) struct Door {
    pub rules: ArcSwap<Rules>,
    /// Whether another process has the socket, so that a client who is told to reconnect is served.
    pub is_handed_over: AtomicBool,
    /// Those that are served, and those that are turned away.
    open: [AtomicUsize; 2],
    note_refusal: Box<dyn Fn(&ApiError) + Send + Sync>,
}

/// A connection keeps those that it was opened under.
pub(super) struct Rules {
    pub tls: Option<TlsAcceptor>,
    pub connections: usize,
    pub timeouts: Timeouts,
}

/// One open connection.
pub(super) struct Pass<'a> {
    count: &'a AtomicUsize,
    pub is_turned_away: bool,
}

impl Door {
    pub fn new(
        rules: Rules,
        note_refusal: impl Fn(&ApiError) + Send + Sync + 'static,
    ) -> Arc<Door> {
        Arc::new(Door {
            rules: ArcSwap::from_pointee(rules),
            is_handed_over: false.into(),
            open: Default::default(),
            note_refusal: Box::new(note_refusal),
        })
    }

    pub fn connections(&self) -> usize {
        self.open[0].load(Ordering::Acquire)
    }

    pub fn let_in(&self, rules: &Rules) -> Option<Pass<'_>> {
        let take = |is_turned_away: bool, most| {
            let count = &self.open[usize::from(is_turned_away)];
            let more = |open: usize| (open < most).then_some(open + 1);
            count.fetch_update(Ordering::AcqRel, Ordering::Acquire, more).ok()?;
            Some(Pass { count, is_turned_away })
        };
        take(false, rules.connections).or_else(|| {
            (self.note_refusal)(&overloaded());
            take(true, MOST_TURNED_AWAY)
        })
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Ordering::AcqRel);
    }
}

pub(super) fn overloaded() -> ApiError {
    let message = "The gateway has as many connections as its limit (limits.connections) allows.";
    ApiError::new(Code::Overloaded, message)
}
