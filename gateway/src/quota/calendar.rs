//! Calendar periods in a time zone. A period follows from the instant, so nothing has to be reset.

use jiff::ToSpan;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::meter::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Period {
    Day,
    Week,
    Month,
    Total,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Zone(TimeZone);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: Timestamp,
    /// `None` for the total, which has no end.
    pub end: Option<Timestamp>,
}

/// The window of each period that an instant lies in.
#[derive(Clone, Debug)]
pub struct Windows {
    pub zone: Zone,
    /// In the order of [`Period`].
    pub each: [Window; 4],
}

impl Zone {
    pub fn windows_at(&self, instant: Timestamp) -> Windows {
        let instant = jiff::Timestamp::from_microsecond(instant.unix_us()).unwrap_or_default();
        let day = self.0.to_datetime(instant).date();
        let monday = day.saturating_sub(i64::from(day.weekday().to_monday_zero_offset()).days());
        // Where a change of clocks skips midnight, this gives the day's first instant.
        let dawn = |date: Date| {
            Some(Timestamp::from_unix_us(self.0.to_timestamp(date.into()).ok()?.as_microsecond()))
        };
        let window = |first: Date, length| Window {
            start: dawn(first).unwrap_or_default(),
            end: dawn(first.saturating_add(length)),
        };
        let total = Window { start: Timestamp::default(), end: None };
        let each = [
            window(day, 1.day()),
            window(monday, 1.week()),
            window(day.first_of_month(), 1.month()),
            total,
        ];
        Windows { zone: self.clone(), each }
    }
}

impl Window {
    pub fn contains(&self, instant: Timestamp) -> bool {
        self.start <= instant && self.end.is_none_or(|end| instant < end)
    }
}

impl Default for Zone {
    fn default() -> Self {
        Zone(TimeZone::UTC)
    }
}

impl TryFrom<String> for Zone {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let zone = TimeZone::get(&name).ok().filter(|zone| zone.iana_name().is_some());
        zone.map(Zone).ok_or("expected the IANA name of a time zone, such as Europe/Paris or UTC")
    }
}

impl From<Zone> for String {
    fn from(zone: Zone) -> String {
        zone.0.iana_name().unwrap_or("UTC").into()
    }
}
