//! Usage by group.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::Totals;
use tacho_core::pricing::Quantity;
use tacho_core::quota::calendar::{Window, Zone};

use super::backfill;
use super::cover::{Piece, cover};
use super::group::{Dimension, Group, Label, Position};
use super::rollups::{self, Rollup, Table};
use super::scope::{Detail, Entry, Labels, Scope, Sums};
use crate::StoreError;
use crate::ledger::{adjustments, labels, retention, search};
use crate::sql::{Connection, values};

/// The most in one period. They take about 250 MB.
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
    pub size: PageSize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PageSize {
    AtMost(usize),
    /// Whole periods, until there are this many rows. No period is then added up twice.
    AtLeast(usize),
}

/// What a report reads.
#[derive(Clone, Copy)]
struct Needs {
    detail: Detail,
    units: bool,
    served_model: bool,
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
    /// The row's period within the query's window, in microseconds.
    pub times: Range<i64>,
    /// `None` unless the row has a unit.
    pub quantity: Option<Quantity>,
    pub totals: Totals,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("there are more than {MAX_GROUPS} groups")]
    TooManyGroups,
    #[error("the receipts from before {0} are no longer kept")]
    Pruned(Timestamp),
    #[error(
        "the receipts from before the upgrade are being added up by unit and served model, and {0}% are done"
    )]
    Backfilling(i64),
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
        // Tokens and requests with no key have ids that every tenant shares.
        query.scope.tenant = owner.or(query
            .scope
            .key_id
            .as_deref()
            .filter(|id| id.starts_with("key_"))
            .map(|_| String::new()));
    }
    let needs = Needs::of(&query);
    if needs.detail == Detail::Session && query.window.start == Timestamp::default() {
        query.window.start = retention::pruned_before(connection)?.unwrap_or_default();
    }
    let UsageQuery { window, zone, group_by, after, size, .. } = &query;
    if (needs.units || needs.served_model)
        && let Some(percent) = backfill::unfinished(connection)?
    {
        return Err(ReportError::Backfilling(percent));
    }
    let times = microseconds(*window);
    let step = group_by.iter().filter_map(Dimension::step).min();
    let mut rows = Vec::new();
    let mut last = None;
    let mut from = times.start.max(after.as_ref().map_or(0, |after| after.start)).min(times.end);

    while let Some(used_at) = rollups::first_use(connection, from)?.filter(|at| *at < times.end) {
        let used_at = Timestamp::from_unix_us(used_at);
        let period = step.map_or(times.clone(), |step| microseconds(zone.step_at(step, used_at)));
        let stretch = period.start.max(times.start)..period.end.min(times.end);
        if matches!(size, PageSize::AtLeast(enough) if rows.len() >= *enough) {
            return Ok(Report {
                rows,
                next: Some(Position { start: from, group: Group::default() }),
            });
        }
        from = stretch.end.max(used_at.unix_us() + 1);
        for (group, (quantity, totals)) in groups(connection, &query, needs, stretch.clone())? {
            let position = Position { start: stretch.start, group };
            if (quantity.is_none() && totals == Totals::default())
                || Some(&position) <= after.as_ref()
            {
                continue;
            } else if PageSize::AtMost(rows.len()) == *size {
                return Ok(Report { rows, next: last });
            }
            let labels = position.group.labels(group_by, zone, used_at);
            rows.push(Row { labels, times: stretch.clone(), quantity, totals });
            last = Some(position);
        }
    }
    if group_by.is_empty() && rows.is_empty() && after.is_none() {
        rows.push(Row { labels: Vec::new(), times, quantity: None, totals: Totals::default() });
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
    let needs = Needs { detail: scope.detail(), units: false, served_model: false };
    for piece in cover(microseconds(window), needs.detail.spans()) {
        scan(connection, needs, scope, piece, |_, sums| {
            sum.add(&sums.totals);
            Ok::<_, StoreError>(())
        })?;
    }
    Ok(sum)
}

impl Needs {
    fn of(UsageQuery { scope, group_by, .. }: &UsageQuery) -> Needs {
        Needs {
            detail: group_by.iter().map(Dimension::detail).fold(scope.detail(), Ord::max),
            units: group_by.contains(&Dimension::Unit),
            served_model: group_by.contains(&Dimension::ServedModel),
        }
    }
}

/// Each group's totals, with its quantity if it has a unit.
fn groups(
    connection: &Connection,
    UsageQuery { scope, group_by, .. }: &UsageQuery,
    needs: Needs,
    times: Range<i64>,
) -> Result<BTreeMap<Group, (Option<Quantity>, Totals)>, ReportError> {
    let mut by_group = HashMap::<_, Sums>::new();
    let mut scratch = Group::default();
    let mut add = |labels: Labels<'_>, sums: Sums| {
        scratch.for_each(&labels, group_by, |group| match by_group.get_mut(group) {
            Some(so_far) => so_far.add(&sums),
            None => drop(by_group.insert(group.clone(), sums.clone())),
        });
        if by_group.len() > MAX_GROUPS { Err(ReportError::TooManyGroups) } else { Ok(()) }
    };
    for piece in cover(times.clone(), needs.detail.spans()) {
        if piece.span.is_none()
            && let Some(horizon) = retention::pruned_before(connection)?
            && piece.times.start < horizon.unix_us()
        {
            return Err(ReportError::Pruned(horizon));
        }
        scan(connection, needs, scope, piece, &mut add)?;
    }
    // The totals have a folded person as `(other)`, so a report of that person alone is added up from their receipts.
    if let Some(name) = &scope.end_user
        && labels::is_folded(connection, scope.tenant.as_deref(), name)?
    {
        search::each_folded_of(connection, name, times, |receipt| {
            let entry = Entry::of(receipt);
            if scope.has(&entry.labels()) {
                add(entry.labels(), entry.sums.clone())
            } else {
                Ok(())
            }
        })?;
    }
    let Some(unit_at) = group_by.iter().position(|dimension| *dimension == Dimension::Unit) else {
        return Ok(by_group
            .into_iter()
            .map(|(group, sums)| (group, (None, sums.totals)))
            .collect());
    };
    let mut by_unit = Vec::new();
    for (group, sums) in by_group {
        for share in sums.units.divide(sums.totals) {
            let group = group.with_label(unit_at, share.unit.map(Into::into));
            by_unit.push((group, (share.unit.map(|_| share.quantity), share.totals)));
        }
        if by_unit.len() > MAX_GROUPS {
            return Err(ReportError::TooManyGroups);
        }
    }
    Ok(by_unit.into_iter().collect())
}

fn scan<E: From<StoreError>>(
    connection: &Connection,
    needs: Needs,
    scope: &Scope,
    Piece { span, times, is_subtracted }: Piece,
    mut visit: impl FnMut(Labels<'_>, Sums) -> Result<(), E>,
) -> Result<(), E> {
    let mut visit = |labels: Labels<'_>, sums: Sums| {
        if scope.has(&labels) {
            visit(labels, if is_subtracted { sums.negated() } else { sums })
        } else {
            Ok(())
        }
    };
    if let Some(span) = span {
        let rollup = |table| Rollup { table, detail: needs.detail, span };
        if needs.served_model {
            rollups::scan(
                connection,
                rollup(Table::Fallbacks),
                times.clone(),
                scope,
                needs.units,
                |_, labels, sums| {
                    visit(labels.as_asked(), sums.clone().negated())?;
                    visit(labels, sums)
                },
            )?;
        }
        return rollups::scan(
            connection,
            rollup(Table::Usage),
            times,
            scope,
            needs.units,
            |_, labels, sums| visit(labels, sums),
        );
    }
    let mut visit = |entry: Entry<'_>| visit(entry.labels(), entry.sums.clone());
    search::each(connection, &scope.receipts_within(times.clone()), |receipt, folded| {
        visit(Entry::of(receipt).folded(folded))
    })?;
    adjustments::within(connection, times)?
        .iter()
        .try_for_each(|adjustment| visit(adjustment.entry()))
}

fn microseconds(Window { start, end }: Window) -> Range<i64> {
    let start = start.unix_us().clamp(0, END_OF_TIME);
    start..end.map_or(END_OF_TIME, Timestamp::unix_us).clamp(start, END_OF_TIME)
}
