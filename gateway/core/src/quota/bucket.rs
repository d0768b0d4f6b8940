//! A token bucket that holds a minute's worth and may go into debt.

use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy)]
pub(super) struct Bucket {
    per_minute: u64,
    level: f64,
    filled_at: Instant,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct RateStatus {
    pub limit: u64,
    pub remaining: u64,
    /// The time until it is full again.
    #[serde(skip)]
    pub reset: Duration,
}

/// The status of each rate that has a limit.
pub struct Rates {
    pub requests: Option<RateStatus>,
    pub tokens: Option<RateStatus>,
}

impl Bucket {
    pub fn at(per_minute: u64, used: f64, now: Instant) -> Bucket {
        Bucket { per_minute, level: per_minute as f64 - used, filled_at: now }
    }

    /// `earlier` as it stands at `now`, under a rate that may have changed.
    pub fn refilled(earlier: Option<Bucket>, per_minute: u64, now: Instant) -> Bucket {
        let capacity = per_minute as f64;
        let used = earlier.map_or(0.0, |earlier| {
            let minutes = now.saturating_duration_since(earlier.filled_at).as_secs_f64() / 60.0;
            (earlier.per_minute as f64 - earlier.level - minutes * earlier.per_minute as f64)
                .max(0.0)
        });
        Bucket {
            per_minute,
            level: capacity - used,
            filled_at: earlier.map_or(now, |earlier| earlier.filled_at.max(now)),
        }
    }

    /// A negative amount gives back.
    pub fn take(&mut self, amount: f64) {
        self.level = (self.level - amount).min(self.per_minute as f64);
    }

    /// How long until one can be taken, if it could not be now even after a `refund`.
    pub fn wait(&self, refund: f64) -> Option<Duration> {
        (self.level + refund < 1.0).then(|| self.time_to_reach(1.0))
    }

    pub fn is_full_at(&self, now: Instant) -> bool {
        Bucket::refilled(Some(*self), self.per_minute, now).level >= self.per_minute as f64
    }

    pub fn status(&self) -> RateStatus {
        RateStatus {
            limit: self.per_minute,
            remaining: self.level as u64,
            reset: self.time_to_reach(self.per_minute as f64),
        }
    }

    fn time_to_reach(&self, level: f64) -> Duration {
        Duration::from_millis(
            ((level - self.level) * 60_000.0 / self.per_minute as f64).ceil() as u64
        )
    }
}
