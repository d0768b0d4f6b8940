//! A month of the calendar, such as `2026-12`.

use std::fmt;
use std::str::FromStr;

use jiff::ToSpan;
use jiff::civil::Date;
use schemars::json_schema;
use serde::{Deserialize, Serialize};
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_core::schema;

/// It holds the month's first day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Month(Date);

impl Month {
    pub(super) fn next(self) -> Month {
        Month(self.0.saturating_add(1.month()))
    }

    pub(super) fn start_in(self, zone: &Zone) -> Timestamp {
        zone.start_of_day(self.0).unwrap_or_default()
    }
}

impl FromStr for Month {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Month, Self::Err> {
        let first_day = format!("{text}-01").parse::<Date>().ok();
        let is_plain =
            |day: &Date| text.len() == "2026-12".len() && (2000..3000).contains(&day.year());
        first_day.filter(is_plain).map(Month).ok_or("expected a month such as 2026-12")
    }
}

impl TryFrom<String> for Month {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Month, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Month {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.strftime("%Y-%m").fmt(formatter)
    }
}

impl From<Month> for String {
    fn from(month: Month) -> String {
        month.to_string()
    }
}

schema!(Month, |_| json_schema!({"type": "string", "pattern": "^2[0-9]{3}-(0[1-9]|1[0-2])$"}));
