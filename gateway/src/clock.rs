//! The monotonic clock of the request path. It is Tokio's, so that a test can pause it.

use std::time::{Duration, Instant};

pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}
