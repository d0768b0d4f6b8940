//! The time that receipts, budgets and keys go by.
//!
//! A single node has only its machine's clock. A replica takes the time from its cluster's stores and carries it
//! forward by the monotonic clock, so one machine's wrong clock can neither date a receipt nor open a period.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Instant, SystemTime};

use tacho_core::meter::time::Timestamp;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The cluster's time at [`ORIGIN`], in Unix microseconds.
static TIME_AT_ORIGIN: AtomicI64 = AtomicI64::new(UNKNOWN);
const UNKNOWN: i64 = i64::MIN;

pub fn now() -> Timestamp {
    match TIME_AT_ORIGIN.load(Ordering::Relaxed) {
        UNKNOWN => SystemTime::now().into(),
        at_origin => Timestamp::from_unix_us(at_origin + micros_until(Instant::now())),
    }
}

pub fn follows_a_store() -> bool {
    TIME_AT_ORIGIN.load(Ordering::Relaxed) != UNKNOWN
}

/// Takes the time that a store has just told, when it was asked at `asked`. The clock moves as little as that
/// allows, so that a slow answer does not shake it.
pub fn follow(store_time: Timestamp, asked: Instant) {
    let elapsed = micros_until(Instant::now());
    let earliest = store_time.unix_us() - elapsed;
    let latest = store_time.unix_us() - micros_until(asked);
    TIME_AT_ORIGIN.store((now().unix_us() - elapsed).clamp(earliest, latest), Ordering::Relaxed);
}

/// How many seconds this machine's clock is ahead of [`now`].
pub(crate) fn seconds_ahead() -> i64 {
    (Timestamp::from(SystemTime::now()).unix_us() - now().unix_us()) / 1_000_000
}

fn micros_until(instant: Instant) -> i64 {
    instant.saturating_duration_since(*ORIGIN).as_micros() as i64
}
