//! Usage by group.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::Totals;
use tacho_core::quota::calendar::{Window, Zone};

use super::cover::{Piece, cover};
use super::group::{Dimension, Group, Label, Position};
use super::rollups;
use super::scope::{Detail, Entry, Labels, Scope};
use crate::StoreError;
use crate::ledger::{adjustments, retention, search};
use crate::sql::{Connection, values};

/// About 200 MB of them.
const MAX_GROUPS: usize = 500_000;

/// The start of the year 9000, which stands for no end.
const END_OF_TIME: i64 = 221_845_392_000_000_000;

#[derive(Clone, Debug)]
pub struct UsageQuery {
    pub scope: Scope,
    pub window: Window,
    pub zone: Zone,
    pub group_by: Vec<Dimension>,
    pub after: Option<Position>,
    /// `None` asks for every row.
    pub limit: Option<usize>,
}

/// The rows, in order of time, then of the other labels.
pub struct Report {
    pub rows: Vec<Row>,
    pub next: Option<Position>,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    /// The row's labels, in the order of the query's `group_by`.
    pub labels: Vec<Label>,
    pub totals: Totals,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("there are more than {MAX_GROUPS} groups")]
    TooManyGroups,
    #[error("the receipts from before {0} are no longer kept")]
    Pruned(Timestamp),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// `connection` must be in a transaction, since pieces read at different moments would not add up.
pub(in crate::ledger) fn answer(
    connection: &Connection,
    mut query: UsageQuery,
) -> Result<Report, ReportError> {
    if let (None, Some(key_id)) = (&query.scope.tenant, &query.scope.key_id) {
        let owner = connection.value("SELECT tenant FROM keys WHERE id = ?", &values![key_id])?;
        query.scope.tenant = Some(owner.unwrap_or_default());
    }
    let UsageQuery { window, zone, group_by, after, limit, .. } = &query;
    let times = microseconds(*window);
    let step = group_by.iter().filter_map(Dimension::step).min();
    let mut rows = Vec::new();
    let mut last = None;
    let mut from = times.start.max(after.as_ref().map_or(0, |after| after.start)).min(times.end);

    while let Some(used_at) = rollups::first_use(connection, from)?.filter(|at| *at < times.end) {
        let used_at = Timestamp::from_unix_us(used_at);
        let period = step.map_or(times.clone(), |step| microseconds(zone.step_at(step, used_at)));
        let stretch = period.start.max(times.start)..period.end.min(times.end);
        from = stretch.end.max(used_at.unix_us() + 1);
        for (group, totals) in groups(connection, &query, stretch.clone())? {
            let position = Position { start: stretch.start, group };
            if totals == Totals::default() || Some(&position) <= after.as_ref() {
                continue;
            } else if Some(rows.len()) == *limit {
                return Ok(Report { rows, next: last });
            } else if rows.len() == MAX_GROUPS {
                return Err(ReportError::TooManyGroups);
            }
            rows.push(Row { labels: position.group.labels(group_by, zone, used_at), totals });
            last = Some(position);
        }
    }
    if group_by.is_empty() && rows.is_empty() && after.is_none() {
        rows.push(Row { labels: Vec::new(), totals: Totals::default() });
    }
    Ok(Report { rows, next: None })
}

/// The same as the one row of a question with no groups, in a window of the calendar.
pub(in crate::ledger) fn total(
    connection: &Connection,
    scope: &Scope,
    window: Window,
) -> Result<Totals, StoreError> {
    let mut sum = Totals::default();
    let detail = scope.detail();
    for piece in cover(microseconds(window), detail.spans()) {
        scan(connection, detail, scope, piece, |_, totals| {
            sum.add(&totals);
            Ok::<_, StoreError>(())
        })?;
    }
    Ok(sum)
}

fn groups(
    connection: &Connection,
    UsageQuery { scope, group_by, .. }: &UsageQuery,
    times: Range<i64>,
) -> Result<BTreeMap<Group, Totals>, ReportError> {
    let detail = group_by.iter().map(Dimension::detail).fold(scope.detail(), Ord::max);
    let (mut sums, mut scratch) = (HashMap::<_, Totals>::new(), Group::default());
    for piece in cover(times, detail.spans()) {
        if piece.span.is_none()
            && let Some(horizon) = retention::pruned_before(connection)?
            && piece.times.start < horizon.unix_us()
        {
            return Err(ReportError::Pruned(horizon));
        }
        scan(connection, detail, scope, piece, |labels, totals| {
            scratch.for_each(&labels, group_by, |group| match sums.get_mut(group) {
                Some(sum) => sum.add(&totals),
                None => drop(sums.insert(group.clone(), totals)),
            });
            if sums.len() > MAX_GROUPS { Err(ReportError::TooManyGroups) } else { Ok(()) }
        })?;
    }
    Ok(sums.into_iter().collect())
}

fn scan<E: From<StoreError>>(
    connection: &Connection,
    detail: Detail,
    scope: &Scope,
    Piece { span, times, is_subtracted }: Piece,
    mut visit: impl FnMut(Labels<'_>, Totals) -> Result<(), E>,
) -> Result<(), E> {
    let mut visit = |labels: Labels<'_>, totals: Totals| {
        if scope.has(&labels) {
            visit(labels, if is_subtracted { totals.negated() } else { totals })
        } else {
            Ok(())
        }
    };
    if let Some(span) = span {
        return rollups::scan(connection, (detail, span), times, scope, visit);
    }
    let mut visit = |entry: Entry<'_>| visit(entry.labels(), entry.totals);
    search::each_within(connection, times.clone(), |receipt| visit(Entry::of(receipt)))?;
    adjustments::within(connection, times)?
        .iter()
        .try_for_each(|adjustment| visit(adjustment.entry()))
}

fn microseconds(Window { start, end }: Window) -> Range<i64> {
    let start = start.unix_us().clamp(0, END_OF_TIME);
    start..end.map_or(END_OF_TIME, Timestamp::unix_us).clamp(start, END_OF_TIME)
}
