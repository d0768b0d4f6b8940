//! Times and durations as receipts show them.

use std::fmt;
use std::time::{Duration, SystemTime};

use schemars::json_schema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::schema;

/// A wall-clock time. It is kept to the microsecond, for ordering, and shown to the millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(jiff::Timestamp);

impl Timestamp {
    pub fn from_unix_us(us: i64) -> Timestamp {
        Timestamp(jiff::Timestamp::from_microsecond(us).unwrap_or_default())
    }

    pub fn before(self, duration: Duration) -> Timestamp {
        Timestamp::from_unix_us(
            self.unix_us().saturating_sub(duration.as_micros().try_into().unwrap_or(i64::MAX)),
        )
    }

    pub fn after(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.checked_add(duration).unwrap_or(jiff::Timestamp::MAX))
    }

    /// As it is after it has been written as JSON and read again.
    pub fn to_millisecond(self) -> Timestamp {
        Timestamp::from_unix_us(self.unix_us() / 1_000 * 1_000)
    }

    pub fn unix_us(self) -> i64 {
        self.0.as_microsecond()
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        jiff::Timestamp::try_from(time).unwrap_or_default().into()
    }
}

impl From<jiff::Timestamp> for Timestamp {
    fn from(time: jiff::Timestamp) -> Self {
        Timestamp::from_unix_us(time.as_microsecond())
    }
}

impl From<Timestamp> for jiff::Timestamp {
    fn from(time: Timestamp) -> Self {
        time.0
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.3}", self.0)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        jiff::Timestamp::deserialize(deserializer).map(Timestamp)
    }
}

/// A duration in milliseconds, to the microsecond.
pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// Rounds to three decimal places, and finite whatever an engine claimed.
pub fn rounded(value: f64) -> f64 {
    let rounded = (value * 1000.0).round() / 1000.0;
    if rounded.is_finite() { rounded } else { value.min(f64::MAX) }
}

schema!(Timestamp, |_| json_schema!({"type": "string", "format": "date-time"}));
