//! The spans of time that traffic is summed over, and how long the short ones are kept.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tacho_core::meter::steps::SECOND_US;

/// Enough for 60 steps over the last two hours, and over the last week, which begin up to a step earlier.
const SECONDS_KEPT_US: i64 = 123 * Span::Minute.us();
const MINUTES_KEPT_US: i64 = 173 * Span::Hour.us();

/// The period of a rollup, in UTC. The numbers are seconds, and are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Span {
    Second = 1,
    Minute = 60,
    Quarter = 900,
    Hour = 3_600,
    Day = 86_400,
}

/// The times from which the short spans have all their rows. Both are on a quarter of an hour.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Horizons {
    seconds: i64,
    minutes: i64,
}

impl Span {
    /// From long to short.
    pub const ALL: [Span; 5] = [Span::Day, Span::Hour, Span::Quarter, Span::Minute, Span::Second];

    pub const fn us(self) -> i64 {
        self as i64 * SECOND_US
    }

    pub fn floor(self, us: i64) -> i64 {
        us - us.rem_euclid(self.us())
    }

    pub fn ceil(self, us: i64) -> i64 {
        self.floor(us + self.us() - 1)
    }
}

impl Horizons {
    /// As they are once the clock says `now`. They go back only after a clock that was ahead has been set right.
    pub fn at(self, now: i64) -> Horizons {
        let moved = |horizon: i64, kept| {
            horizon.max(Span::Quarter.floor(now - kept)).min(Span::Quarter.ceil(now))
        };
        Horizons {
            seconds: moved(self.seconds, SECONDS_KEPT_US),
            minutes: moved(self.minutes, MINUTES_KEPT_US),
        }
    }

    /// `None` for a span that is kept for ever.
    pub fn of(self, span: Span) -> Option<i64> {
        match span {
            Span::Second => Some(self.seconds),
            Span::Minute => Some(self.minutes),
            Span::Quarter | Span::Hour | Span::Day => None,
        }
    }

    /// The shortest span that is kept at this time.
    pub fn resolution(self, us: i64) -> Span {
        let is_kept = |span: &Span| self.of(*span).is_none_or(|horizon| us >= horizon);
        Span::ALL.into_iter().rfind(is_kept).unwrap_or(Span::Quarter)
    }

    pub fn floor(self, us: i64) -> i64 {
        self.resolution(us).floor(us)
    }

    pub fn ceil(self, us: i64) -> i64 {
        self.resolution(us).ceil(us)
    }
}

/// Visits the fewest whole spans that make up `times`, each with its start.
pub(super) fn cover(times: Range<i64>, mut visit: impl FnMut(Span, i64)) {
    let mut at = times.start;
    while let Some(span) =
        Span::ALL.into_iter().find(|span| span.floor(at) == at && at + span.us() <= times.end)
    {
        visit(span, at);
        at += span.us();
    }
}
