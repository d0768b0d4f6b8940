//! The clocks of the request path. The monotonic one is Tokio's, so that a test can pause it.

use std::time::{Duration, Instant};

use tacho_store::wall_clock;

pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub fn unix_seconds() -> i64 {
    wall_clock::now().unix_us() / 1_000_000
}

pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

pub async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
