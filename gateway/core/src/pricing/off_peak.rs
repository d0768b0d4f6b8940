//! The hours at which a provider's off-peak rates apply.

use std::fmt;

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffPeak {
    pub windows: Vec<OffPeakWindow>,
    /// The zone in which the day of the week is told. The hours are always in UTC.
    pub weekday_zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffPeakWindow {
    pub start: Time,
    /// If it is not after `start`, the window runs over midnight.
    pub end: Time,
    /// Monday is 1. Empty for every day.
    pub weekdays: Vec<i8>,
}

impl OffPeak {
    pub(super) fn contains(&self, at: Timestamp) -> bool {
        let time = TimeZone::UTC.to_datetime(at).time();
        let weekday = self.weekday_zone.to_datetime(at).weekday().to_monday_one_offset();
        self.windows.iter().any(|OffPeakWindow { start, end, weekdays }| {
            let is_in_hours = if start < end {
                (*start..*end).contains(&time)
            } else {
                time >= *start || time < *end
            };
            is_in_hours && (weekdays.is_empty() || weekdays.contains(&weekday))
        })
    }
}

impl fmt::Display for OffPeak {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("off peak")?;
        for OffPeakWindow { start, end, weekdays } in &self.windows {
            write!(formatter, " {}-{}", start.strftime("%H:%M"), end.strftime("%H:%M"))?;
            if !weekdays.is_empty() {
                write!(
                    formatter,
                    " on days {}",
                    weekdays.iter().map(i8::to_string).collect::<String>()
                )?;
            }
        }
        formatter.write_str(" UTC")
    }
}
