//! What the reports of costs and capacity share: a request's times at each upstream, and a queue of events in time.
//!
//! Receipts are read in order of their start, so all that happens before the latest start is final. Only the requests
//! that ran at that moment are in memory, however long the period is. Times are Unix microseconds.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use crate::meter::receipt::{AttemptRecord, Receipt};

/// No figure is inferred from fewer requests.
pub const MIN_SAMPLES: u64 = 20;

/// How long before a period receipts are read, for the requests that were still running when it began.
pub const LOOK_BACK: Duration = Duration::from_secs(3_600);

/// Each concurrency up to this has a level of its own. Above it, each doubling is cut into four levels.
const EXACT_LEVELS: u32 = 16;

pub(super) struct EventQueue<T>(BinaryHeap<Timed<T>>);

struct Timed<T>(i64, T);

/// One request's stay at one upstream.
pub(super) struct Stay<'a> {
    pub upstream: &'a Arc<str>,
    /// The model that it was tried as.
    pub model: &'a Arc<str>,
    /// When it began to wait for the upstream, and when it was sent.
    pub queued: i64,
    pub start: i64,
    pub end: i64,
    /// Set for an attempt that another followed.
    pub superseded: Option<&'a AttemptRecord>,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        EventQueue(BinaryHeap::new())
    }
}

impl<T> EventQueue<T> {
    pub fn push(&mut self, at: i64, event: T) {
        self.0.push(Timed(at, event));
    }

    /// The earliest event, if it is no later than `until`.
    pub fn pop(&mut self, until: i64) -> Option<(i64, T)> {
        self.0.peek().filter(|earliest| earliest.0 <= until)?;
        self.0.pop().map(|Timed(at, event)| (at, event))
    }
}

/// A receipt has the length of each attempt and the end of the last, so the earlier ones are laid end to end before it.
/// A request that was never sent only waits.
pub(super) fn stays(receipt: &Receipt) -> Vec<Stay<'_>> {
    let us = |ms: f64| (ms.clamp(0.0, 1e12) * 1000.0) as i64;
    let admitted = receipt.started_at.unix_us() + us(receipt.latency.budget_wait_ms.unwrap_or(0.0));
    let mut end = admitted.max(receipt.ended_at().unix_us());
    let first_fallback =
        receipt.attempts.iter().position(|attempt| attempt.reason.starts_with("fallback"));
    let mut stays = Vec::with_capacity(receipt.attempts.len().max(1));
    for (position, attempt) in receipt.attempts.iter().enumerate().rev() {
        let start = (end - us(attempt.ms)).max(admitted);
        let is_fallback = first_fallback.is_some_and(|first| position >= first);
        stays.push(Stay {
            upstream: &attempt.upstream,
            model: if is_fallback { &receipt.served_model } else { &receipt.model },
            queued: if position == 0 { admitted } else { start },
            start,
            end,
            superseded: (position + 1 < receipt.attempts.len()).then_some(attempt),
        });
        end = start;
    }
    if stays.is_empty() {
        let Receipt { upstream, model, .. } = receipt;
        stays.push(Stay { upstream, model, queued: admitted, start: end, end, superseded: None });
    }
    stays
}

/// The lowest and the highest concurrency of the level that `concurrency` is in.
pub(super) fn level_of(concurrency: u32) -> (u32, u32) {
    if concurrency <= EXACT_LEVELS {
        return (concurrency, concurrency);
    }
    let width = 1 << ((concurrency - 1).ilog2() - 2);
    let lowest = (concurrency - 1) / width * width + 1;
    (lowest, lowest.saturating_add(width - 1))
}

impl<T> Ord for Timed<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.0.cmp(&self.0)
    }
}

impl<T> PartialOrd for Timed<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Timed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Timed<T> {}
