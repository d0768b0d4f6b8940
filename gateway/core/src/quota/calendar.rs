//! Calendar periods in a time zone. A period follows from the instant, so nothing has to be reset.

use jiff::ToSpan;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use schemars::{JsonSchema, json_schema};
use serde::{Deserialize, Serialize};

use crate::meter::time::Timestamp;
use crate::schema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Period {
    Day,
    Week,
    Month,
    Total,
}

/// The length of a report's rows.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Step {
    Hour,
    Day,
    Month,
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
    /// A window for each period, in the order of [`Period`].
    pub each: [Window; 4],
}

impl Zone {
    pub fn windows_at(&self, instant: Timestamp) -> Windows {
        let day = self.0.to_datetime(instant.into()).date();
        let monday = day.saturating_sub(i64::from(day.weekday().to_monday_zero_offset()).days());
        let window = |first: Date, length| Window {
            start: self.start_of_day(first).unwrap_or_default(),
            end: self.start_of_day(first.saturating_add(length)),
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

    /// Where a change of clocks skips midnight, this gives the day's first instant.
    pub fn start_of_day(&self, date: Date) -> Option<Timestamp> {
        self.0.to_timestamp(date.into()).ok().map(Timestamp::from)
    }

    /// When the zone's clock shows so many seconds after the midnight that began the day of `instant`.
    pub fn clock_time(&self, instant: Timestamp, seconds: i64) -> Option<Timestamp> {
        let midnight = self.0.to_datetime(instant.into()).start_of_day();
        let shown = midnight.checked_add(jiff::SignedDuration::from_secs(seconds)).ok()?;
        self.0.to_timestamp(shown).ok().map(Timestamp::from)
    }

    /// A change of clocks ends an hour, so the hour that is lived twice is two.
    pub fn step_at(&self, step: Step, instant: Timestamp) -> Window {
        const HOUR_US: i64 = 3_600_000_000;
        match step {
            Step::Day => self.windows_at(instant).each[Period::Day as usize],
            Step::Month => self.windows_at(instant).each[Period::Month as usize],
            Step::Hour => {
                let us = instant.unix_us();
                let at = Timestamp::from_unix_us;
                let offset_us = i64::from(self.0.to_offset(instant.into()).seconds()) * 1_000_000;
                let start = us - (us + offset_us).rem_euclid(HOUR_US);
                let before = self
                    .0
                    .preceding(at(us + 1).into())
                    .next()
                    .map(|transition| transition.timestamp().into());
                let after = self
                    .0
                    .following(instant.into())
                    .next()
                    .map(|transition| transition.timestamp().into());
                Window {
                    start: before.into_iter().fold(at(start), Ord::max),
                    end: Some(after.into_iter().fold(at(start + HOUR_US), Ord::min)),
                }
            }
        }
    }

    /// A period's name, such as `2026-12`, `2026-12-25` or `2026-12-25T09:00:00+01:00`.
    pub fn name_of(&self, step: Step, instant: Timestamp) -> String {
        let form = match step {
            Step::Hour => "%Y-%m-%dT%H:00:00%:z",
            Step::Day => "%Y-%m-%d",
            Step::Month => "%Y-%m",
        };
        jiff::ZonedDateTime::new(instant.into(), self.0.clone()).strftime(form).to_string()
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

schema!(Zone, |generator| if generator.contract().is_serialize() {
    json_schema!({"type": "string"})
} else {
    let mut names = jiff::tz::db().available().map(|name| name.to_string()).collect::<Vec<_>>();
    names.sort_unstable();
    json_schema!({"type": "string", "enum": names})
});
