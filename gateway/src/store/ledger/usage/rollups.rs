//! The `usage` table.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use rusqlite::types::ToSql;
use rusqlite::{Connection, Result, params, params_from_iter};
use strum::VariantArray;

use super::cover::Span;
use super::scope::{Detail, Entry, Labels, Scope};
use crate::meter::totals::{Measure, Totals};

const LABELS: &str = "tenant, key_id, end_user, tags, model, upstream";

static MEASURES: LazyLock<Vec<&str>> =
    LazyLock::new(|| Measure::VARIANTS.iter().map(<&str>::from).collect());

/// A sum that overflows becomes a float, which the table would refuse for ever after.
static ADD: LazyLock<String> = LazyLock::new(|| {
    let places = vec!["?"; 9 + MEASURES.len()].join(", ");
    let sum = |name| format!("{name} = max(min({name} + excluded.{name}, {0}), -{0})", i64::MAX);
    format!(
        "INSERT INTO usage (detail, span, start, {LABELS}, {}) VALUES ({places}) ON CONFLICT DO UPDATE SET {}",
        MEASURES.join(", "),
        Vec::from_iter(MEASURES.iter().map(sum)).join(", "),
    )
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
pub(in crate::store::ledger) fn add(connection: &Connection, entries: &[Entry<'_>]) -> Result<()> {
    let mut quarters = BTreeMap::<_, Totals>::new();
    for entry in entries {
        let start = Span::Quarter.around(entry.at.unix_us()).start;
        quarters.entry((start, entry.labels())).or_default().add(&entry.totals);
    }
    let mut statement = connection.prepare_cached(&ADD)?;
    for (detail, span) in every_rollup() {
        let mut sums = BTreeMap::<_, Totals>::new();
        for ((start, labels), totals) in &quarters {
            sums.entry((span.around(*start).start, labels.at(detail))).or_default().add(totals);
        }
        for ((start, labels), totals) in sums {
            let Labels { tenant, key_id, end_user, tags, model, upstream } = labels;
            let key = params![
                detail as u8,
                span as u8,
                start,
                tenant,
                key_id,
                end_user,
                tags,
                model,
                upstream
            ];
            let sums = totals.0.map(|sum| sum.clamp((-i64::MAX).into(), i64::MAX.into()) as i64);
            let sums = sums.iter().map(|sum| sum as &dyn ToSql);
            statement.execute(params_from_iter(key.iter().copied().chain(sums)))?;
        }
    }
    Ok(())
}

/// Whether a sum that the entry is part of has reached the most that its row holds.
pub(in crate::store::ledger) fn is_at_limit(
    connection: &Connection,
    entry: &Entry<'_>,
) -> Result<bool> {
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
                Ok::<_, rusqlite::Error>(())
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
pub(super) fn scan<E: From<rusqlite::Error>>(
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
    let rollup = params![detail as u8, span as u8, times.start, times.end];
    let values = rollup.iter().copied().chain(scope.columns().map(|(_, value)| value as _));

    let mut statement = connection.prepare_cached(&sql)?;
    let mut rows = statement.query(params_from_iter(values))?;
    while let Some(row) = rows.next()? {
        let text = |column: usize| -> Result<&str> { Ok(row.get_ref(column)?.as_str()?) };
        let labels = Labels {
            tenant: text(0)?,
            key_id: text(1)?,
            end_user: text(2)?,
            tags: text(3)?,
            model: text(4)?,
            upstream: text(5)?,
        };
        let mut totals = Totals::default();
        for (sum, column) in totals.0.iter_mut().zip(6_usize..) {
            *sum = row.get::<_, i64>(column)?.into();
        }
        visit(labels, totals)?;
    }
    Ok(())
}

/// A time from `from` on, before which nothing was used. `None` if nothing was used after it either.
pub(super) fn first_use(connection: &Connection, from: i64) -> Result<Option<i64>> {
    let sql = "SELECT min(start) FROM usage WHERE detail = ? AND span = ? AND start >= ?";
    let values =
        params![Detail::Model as u8, Span::Quarter as u8, Span::Quarter.around(from).start];
    let start: Option<i64> = connection.prepare_cached(sql)?.query_one(values, |row| row.get(0))?;
    Ok(start.map(|start| start.max(from)))
}
