//! Divides a period into the steps of a chart.

use std::ops::Range;

use super::time::Timestamp;
use crate::quota::calendar::Zone;

pub const SECOND_US: i64 = 1_000_000;
const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;

const MAX_STEPS: i64 = 100;

/// In seconds. Each that is shorter than a day divides one.
#[rustfmt::skip]
const ROUND_STEPS: [i64; 23] = [
    1, 2, 5, 10, 15, 30,
    MINUTE, 2 * MINUTE, 5 * MINUTE, 10 * MINUTE, 15 * MINUTE, 30 * MINUTE,
    HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR,
    DAY, 2 * DAY, 7 * DAY, 14 * DAY, 30 * DAY, 90 * DAY,
];
const YEAR: i64 = 365 * DAY;

/// Times are in microseconds.
#[derive(Debug, PartialEq)]
pub struct Steps {
    pub seconds: i64,
    /// When each begins, in order.
    pub starts: Vec<i64>,
}

impl Steps {
    /// The steps of the last `minutes`, up to the one that `now` is in: 60 of them, or fewer if a step has to be
    /// lengthened to a multiple of `resolution`. They lie on a fixed grid, so that a past one reads the same from one
    /// call to the next.
    pub fn of_last_minutes(minutes: i64, now: i64, resolution: i64) -> Steps {
        let step = (minutes * SECOND_US + resolution - 1) / resolution * resolution;
        let count = (minutes * MINUTE * SECOND_US + step - 1) / step;
        let starts = (1 - count..=0).map(|position| (now / step + position) * step).collect();
        Steps { seconds: step / SECOND_US, starts }
    }

    /// About 100 steps at most, of a round length that is a multiple of `resolution`. They are counted from midnight in
    /// `zone`, so the first, which begins with `times`, may be short.
    pub fn within(times: Range<i64>, zone: &Zone, resolution: i64) -> Steps {
        let least = (times.end - times.start).div_euclid(MAX_STEPS * SECOND_US);
        let fits = |seconds: &i64| {
            seconds * SECOND_US * MAX_STEPS >= times.end - times.start
                && seconds * SECOND_US % resolution == 0
        };
        let seconds = ROUND_STEPS.into_iter().find(fits).unwrap_or((least / YEAR + 1) * YEAR);
        let step = seconds * SECOND_US;
        let by_clock = |elapsed| {
            zone.clock_time(Timestamp::from_unix_us(times.start), elapsed).map(Timestamp::unix_us)
        };
        let later: Vec<i64> = if seconds <= HOUR {
            let first = times.start - (times.start - by_clock(0).unwrap_or(0)).rem_euclid(step);
            (1..).map(|count| first + count * step).take_while(|at| *at < times.end).collect()
        } else {
            // These follow the zone's clock, so one with a change of clocks is longer or shorter than the rest.
            let starts = (1..).map_while(|count| by_clock(count * seconds));
            starts.take_while(|at| *at < times.end).filter(|at| *at > times.start).collect()
        };
        let mut starts: Vec<i64> = times.take(1).chain(later).collect();
        starts.sort_unstable();
        starts.dedup();
        Steps { seconds, starts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(from: &str, to: &str, zone: &str) -> (i64, Vec<String>) {
        let [from, to] = [from, to].map(|time| time.parse::<jiff::Timestamp>().unwrap());
        let zone = zone.to_owned().try_into().unwrap();
        let steps = Steps::within(from.as_microsecond()..to.as_microsecond(), &zone, SECOND_US);
        let name = |at: &i64| Timestamp::from_unix_us(*at).to_string()[..16].to_owned();
        (steps.seconds, steps.starts.iter().map(name).collect())
    }

    #[test]
    fn days_begin_at_the_zones_midnights_through_a_change_of_clocks() {
        let (seconds, starts) =
            steps("2026-10-30T12:00:00Z", "2027-01-01T05:00:00Z", "America/New_York");
        assert_eq!((seconds, starts.len()), (DAY, 63));
        assert_eq!(
            starts[..4],
            ["2026-10-30T12:00", "2026-10-31T04:00", "2026-11-01T04:00", "2026-11-02T05:00"]
        );
    }

    #[test]
    fn any_period_has_about_a_hundred_steps_at_most() {
        let from = "1970-01-01T00:07:00Z";
        let (seconds, starts) = steps(from, "1970-01-04T00:00:00Z", "Asia/Kolkata");
        assert_eq!((seconds, &*starts[1]), (HOUR, "1970-01-01T00:30"));
        assert_eq!(steps(from, from, "UTC").1.len(), 0);
        for to in ["1970-01-01T00:08:40Z", "1973-01-01T00:00:00Z", "9999-12-30T00:00:00Z"] {
            assert!((70..=101).contains(&steps(from, to, "Pacific/Apia").1.len()), "{to}");
        }
    }

    #[test]
    fn the_last_minutes_have_sixty_steps_unless_those_are_finer_than_what_is_kept() {
        let now = 1_000 * DAY * SECOND_US;
        for (minutes, resolution, expected) in
            [(7, 1, (7, 60)), (1_440, 60, (1_440, 60)), (150, 60, (180, 50))]
        {
            let steps = Steps::of_last_minutes(minutes, now, resolution * SECOND_US);
            assert_eq!((steps.seconds, steps.starts.len()), expected);
        }
    }
}
