//! Makes up a stretch of time from whole quarters of an hour, hours, days and months.

use std::ops::Range;

use jiff::ToSpan;
use jiff::tz::Offset;

const MINUTE_US: i64 = 60 * 1_000_000;

/// The period of a rollup, in UTC. Every zone's midnight falls on a quarter of an hour. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Span {
    Quarter = 0,
    Hour = 1,
    Day = 2,
    Month = 3,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Piece {
    /// `None` for a few minutes that only the receipts themselves can tell.
    pub span: Option<Span>,
    pub times: Range<i64>,
    pub is_subtracted: bool,
}

impl Span {
    /// The span that a time lies in.
    pub fn around(self, us: i64) -> Range<i64> {
        let length = match self {
            Span::Quarter => 15 * MINUTE_US,
            Span::Hour => 60 * MINUTE_US,
            Span::Day => 24 * 60 * MINUTE_US,
            Span::Month => return month_around(us).unwrap_or(us..us),
        };
        let start = us - us.rem_euclid(length);
        start..start + length
    }

    fn nearest_edge(self, us: i64) -> i64 {
        let Range { start, end } = self.around(us);
        if us - start <= end - us { start } else { end }
    }
}

/// `spans` go from long to short. A month in Tokyo is a month in UTC, plus nine hours, less nine hours.
pub(super) fn cover(times: Range<i64>, spans: &[Span]) -> Vec<Piece> {
    let mut pieces = Vec::new();
    add_pieces(times.start, times.end, false, spans, &mut pieces);
    pieces
}

fn add_pieces(from: i64, to: i64, is_subtracted: bool, spans: &[Span], pieces: &mut Vec<Piece>) {
    if from == to {
        return;
    } else if from > to {
        return add_pieces(to, from, !is_subtracted, spans, pieces);
    }
    let Some((&span, shorter)) = spans.split_first() else {
        return pieces.push(Piece { span: None, times: from..to, is_subtracted });
    };
    let start = span.nearest_edge(from);
    let end = span.nearest_edge(to);
    if (from - start).abs() + (to - end).abs() >= to - from {
        return add_pieces(from, to, is_subtracted, shorter, pieces);
    }
    pieces.push(Piece { span: Some(span), times: start..end, is_subtracted });
    add_pieces(from, start, is_subtracted, shorter, pieces);
    add_pieces(end, to, is_subtracted, shorter, pieces);
}

fn month_around(us: i64) -> Option<Range<i64>> {
    let time = Offset::UTC.to_datetime(jiff::Timestamp::from_microsecond(us).ok()?);
    let first = time.date().first_of_month();
    let [start, end] = [first, first.checked_add(1.month()).ok()?]
        .map(|date| Offset::UTC.to_timestamp(date.into()).ok());
    Some(start?.as_microsecond()..end?.as_microsecond())
}
