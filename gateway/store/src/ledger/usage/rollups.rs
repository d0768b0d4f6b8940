//! The `usage` table.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use strum::VariantArray;
use tacho_core::meter::totals::{Measure, Totals};

use super::cover::Span;
use super::scope::{Detail, Entry, Labels, Scope};
use crate::StoreError;
use crate::sql::{Connection, Result, Value, places, values};

const LABELS: &str = "tenant, key_id, end_user, tags, model, upstream";

static MEASURES: LazyLock<Vec<&str>> =
    LazyLock::new(|| Measure::VARIANTS.iter().map(<&str>::from).collect());

/// The statement for SQLite, then for PostgreSQL. A sum that overflowed would fail its statement for ever after, so it
/// stops at the most that a column holds.
static ADD: LazyLock<[String; 2]> = LazyLock::new(|| {
    let statement = |key: &str, greatest: &str, least: &str, wide: &str| {
        let places = places(9 + MEASURES.len());
        let most = i64::MAX;
        let sum = |name| {
            format!(
                "{name} = {greatest}({least}(usage.{name}{wide} + excluded.{name}, {most}), -{most})"
            )
        };
        format!(
            "INSERT INTO usage (detail, span, start, {LABELS}, {}) VALUES ({places}) ON CONFLICT {key} DO UPDATE SET {}",
            MEASURES.join(", "),
            MEASURES.iter().map(sum).collect::<Vec<_>>().join(", "),
        )
    };
    [
        statement("", "max", "min", ""),
        statement("ON CONSTRAINT usage_pkey", "greatest", "least", "::numeric"),
    ]
});

impl Detail {
    const ALL: [Detail; 4] = [Detail::Model, Detail::Tenant, Detail::Key, Detail::EndUser];

    /// The spans that it is summed over, from long to short. Changing them needs a migration.
    ///
    /// Where there are many keys or users, few come twice in a day, so their days would save little.
    pub fn spans(self) -> &'static [Span] {
        match self {
            Detail::Model => &[Span::Quarter],
            Detail::Tenant => &[Span::Month, Span::Day, Span::Hour, Span::Quarter],
            Detail::Key | Detail::EndUser => &[Span::Month, Span::Quarter],
        }
    }
}

/// Adds what has just been stored, in the same transaction.
pub(in crate::ledger) fn add(connection: &Connection, entries: &[Entry<'_>]) -> Result<()> {
    let mut quarters = BTreeMap::<_, Totals>::new();
    for entry in entries {
        let start = Span::Quarter.around(entry.at.unix_us()).start;
        quarters.entry((start, entry.labels())).or_default().add(&entry.totals);
    }
    // Replicas lock rows in this one order, so none waits for another that waits for it. The rows that all of
    // them add to come last, and are held the shortest.
    let mut sums = BTreeMap::<_, Totals>::new();
    for (detail, span) in every_rollup() {
        for ((start, labels), totals) in &quarters {
            let row = (Reverse(detail), span, span.around(*start).start, labels.at(detail));
            sums.entry(row).or_default().add(totals);
        }
    }
    let rows = sums.into_iter().map(|((Reverse(detail), span, start, labels), totals)| {
        let Labels { tenant, key_id, end_user, tags, model, upstream } = labels;
        let key = values![
            detail as i64,
            span as i64,
            start,
            tenant,
            key_id,
            end_user,
            tags,
            model,
            upstream
        ];
        let sums = totals.0.map(|sum| sum.clamp((-i64::MAX).into(), i64::MAX.into()) as i64);
        key.into_iter().chain(sums.map(Value::Integer)).collect::<Vec<_>>()
    });
    connection.execute_each(connection.either(&ADD[0], &ADD[1]), rows).map(drop)
}

/// Whether a sum that the entry is part of has reached the most that its row holds.
pub(in crate::ledger) fn is_at_limit(connection: &Connection, entry: &Entry<'_>) -> Result<bool> {
    let mut is_so = false;
    for (detail, span) in every_rollup() {
        let own = entry.labels().at(detail);
        let scope = Scope {
            tenant: Some(own.tenant.into()),
            key_id: Some(own.key_id.into()),
            ..Scope::default()
        };
        scan(
            connection,
            (detail, span),
            span.around(entry.at.unix_us()),
            &scope,
            |labels, totals| {
                is_so |= labels == own && totals.0.iter().any(|sum| sum.abs() == i64::MAX.into());
                Ok::<_, StoreError>(())
            },
        )?;
    }
    Ok(is_so)
}

fn every_rollup() -> impl Iterator<Item = (Detail, Span)> {
    Detail::ALL
        .into_iter()
        .flat_map(|detail| detail.spans().iter().map(move |&span| (detail, span)))
}

/// Visits the rows of one rollup that start within `times`.
pub(super) fn scan<E: From<StoreError>>(
    connection: &Connection,
    (detail, span): (Detail, Span),
    times: Range<i64>,
    scope: &Scope,
    mut visit: impl FnMut(Labels<'_>, Totals) -> Result<(), E>,
) -> Result<(), E> {
    const ROLLUP: &str = "FROM usage WHERE detail = ?1 AND span = ?2";
    // Time leads the key, so that writes stay together. One tenant is found by a leap to each start.
    let starts = match scope.tenant {
        None => "start >= ?3 AND start < ?4".into(),
        Some(_) => format!(
            "start IN (WITH RECURSIVE starts (at) AS (
                 SELECT min(start) {ROLLUP} AND start >= ?3
                 UNION ALL SELECT (SELECT min(start) {ROLLUP} AND start > at) FROM starts WHERE at < ?4
             ) SELECT at FROM starts WHERE at < ?4)"
        ),
    };
    let tests: String = scope.columns().map(|(column, _)| format!(" AND {column} = ?")).collect();
    let sql = format!("SELECT {LABELS}, {} {ROLLUP} AND {starts}{tests}", MEASURES.join(", "));
    let mut values = Vec::from(values![detail as i64, span as i64, times.start, times.end]);
    values.extend(scope.columns().map(|(_, value)| value.into()));
    connection.each(&sql, &values, |row| {
        let labels = Labels {
            tenant: &row.text(0)?,
            key_id: &row.text(1)?,
            end_user: &row.text(2)?,
            tags: &row.text(3)?,
            model: &row.text(4)?,
            upstream: &row.text(5)?,
        };
        let mut totals = Totals::default();
        for (sum, column) in totals.0.iter_mut().zip(6..) {
            *sum = row.get::<i64>(column)?.into();
        }
        visit(labels, totals)
    })
}

/// A time from `from` on, before which nothing was used. `None` if nothing was used after it either.
pub(super) fn first_use(connection: &Connection, from: i64) -> Result<Option<i64>> {
    let sql = "SELECT min(start) FROM usage WHERE detail = ? AND span = ? AND start >= ?";
    let values =
        values![Detail::Model as i64, Span::Quarter as i64, Span::Quarter.around(from).start];
    let start: Option<i64> = connection.value(sql, &values)?;
    Ok(start.map(|start| start.max(from)))
}
