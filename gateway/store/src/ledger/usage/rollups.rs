//! The `usage` and `usage_fallbacks` tables.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use strum::VariantArray;
use tacho_core::meter::totals::Measure;

use super::cover::Span;
use super::scope::{Detail, Entry, Labels, Scope, Sums};
use crate::StoreError;
use crate::sql::{Connection, Result, Row, places, saturated, saturating_sum, values};

const LABELS: &str = "tenant, key_id, end_user, tags, model, upstream";

static MEASURES: LazyLock<Vec<&str>> =
    LazyLock::new(|| Measure::VARIANTS.iter().map(<&str>::from).collect());

/// For each table, the statement for SQLite and then that for PostgreSQL.
static ADD: LazyLock<[[String; 2]; 2]> = LazyLock::new(|| {
    [Table::Usage, Table::Fallbacks]
        .map(|table| [table.upsert_in_sqlite(), table.upsert_in_postgres()])
});

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(super) enum Table {
    #[strum(serialize = "usage")]
    Usage,
    /// The part of `Usage` that another model served than the one asked for.
    #[strum(serialize = "usage_fallbacks")]
    Fallbacks,
}

/// One table's rows at one level of detail and over one span.
#[derive(Clone, Copy)]
pub(super) struct Rollup {
    pub table: Table,
    pub detail: Detail,
    pub span: Span,
}

impl Table {
    /// The columns that [`Table::read`] takes.
    fn columns(self, with_units: bool) -> String {
        let served_model = if self == Table::Fallbacks { "served_model" } else { "''" };
        format!(
            "{LABELS}, {served_model}, start, {}{}",
            MEASURES.join(", "),
            if with_units { ", units" } else { "" }
        )
    }

    fn read<E: From<StoreError>>(
        self,
        row: &dyn Row,
        with_units: bool,
        mut visit: impl FnMut(i64, Labels<'_>, Sums) -> Result<(), E>,
    ) -> Result<(), E> {
        const MEASURES_AT: usize = 8;
        let labels = Labels {
            tenant: &row.text(0)?,
            key_id: &row.text(1)?,
            end_user: &row.text(2)?,
            tags: &row.text(3)?,
            model: &row.text(4)?,
            upstream: &row.text(5)?,
            served_model: &row.text(if self == Table::Fallbacks { 6 } else { 4 })?,
            session: "",
        };
        let mut sums = Sums::default();
        for (sum, column) in sums.totals.0.iter_mut().zip(MEASURES_AT..) {
            *sum = row.get::<i64>(column)?.into();
        }
        if with_units {
            let column = MEASURES_AT + MEASURES.len();
            sums.units = row.text(column)?.parse().map_err(|_| StoreError::Unreadable(column))?;
        }
        visit(row.get(7)?, labels, sums)
    }

    fn upsert_in_sqlite(self) -> String {
        let units = format!(
            "iif(excluded.units = '', {self}.units, add_unit_totals({self}.units, excluded.units))"
        );
        self.upsert("", 0, &units)
    }

    fn upsert_in_postgres(self) -> String {
        let units = format!(
            "CASE excluded.units WHEN '' THEN {self}.units ELSE (
                 SELECT string_agg((coalesce(sum::numeric, 0) + coalesce(more::numeric, 0))::text, ',' ORDER BY place)
                 FROM unnest(string_to_array({self}.units, ','), string_to_array(excluded.units, ','))
                 WITH ORDINALITY AS sums (sum, more, place)
             ) END"
        );
        self.upsert(&format!("ON CONSTRAINT {self}_pkey"), 1, &units)
    }

    /// `database` is 0 for SQLite, and 1 for PostgreSQL.
    fn upsert(self, key: &str, database: usize, units: &str) -> String {
        let sum = |name| {
            saturating_sum(&format!("{self}.{name}"), &format!("excluded.{name}"))[database].clone()
        };
        let served_model = if self == Table::Fallbacks { ", served_model" } else { "" };
        let columns =
            format!("detail, span, start, {LABELS}, {}, units{served_model}", MEASURES.join(", "));
        let places = places(columns.split(',').count());
        let sums = MEASURES
            .iter()
            .map(|name| format!("{name} = {}", sum(name)))
            .collect::<Vec<_>>()
            .join(", ");
        format!(
            "INSERT INTO {self} ({columns}) VALUES ({places}) ON CONFLICT {key} DO UPDATE SET {sums}, units = {units}"
        )
    }
}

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
            Detail::Session => &[],
        }
    }
}

/// Adds what has just been stored, in the same transaction.
pub(in crate::ledger) fn add(connection: &Connection, entries: &[Entry<'_>]) -> Result<()> {
    add_fallbacks(connection, entries)?;
    add_to(connection, Table::Usage, entries.iter().map(|entry| (entry, &entry.sums)))
}

/// Adds what an earlier format left out of the totals of these receipts.
pub(super) fn add_units_and_fallbacks(
    connection: &Connection,
    entries: &[Entry<'_>],
) -> Result<()> {
    add_fallbacks(connection, entries)?;
    let only_units =
        |entry: &Entry<'_>| Sums { units: entry.sums.units.clone(), ..Sums::default() };
    let sums: Vec<Sums> = entries.iter().map(only_units).collect();
    add_to(
        connection,
        Table::Usage,
        entries.iter().zip(&sums).filter(|(_, sums)| **sums != Sums::default()),
    )
}

fn add_fallbacks(connection: &Connection, entries: &[Entry<'_>]) -> Result<()> {
    let fallbacks = entries.iter().filter(|entry| entry.served_model != entry.model);
    add_to(connection, Table::Fallbacks, fallbacks.map(|entry| (entry, &entry.sums)))
}

fn add_to<'a>(
    connection: &Connection,
    table: Table,
    entries: impl Iterator<Item = (&'a Entry<'a>, &'a Sums)>,
) -> Result<()> {
    let mut quarters = BTreeMap::<_, Sums>::new();
    for (entry, sums) in entries {
        let start = Span::Quarter.around(entry.at.unix_us()).start;
        let labels = if table == Table::Usage { entry.labels().as_asked() } else { entry.labels() };
        quarters.entry((start, labels.at(Detail::EndUser))).or_default().add(sums);
    }
    if quarters.is_empty() {
        return Ok(());
    }
    // Replicas lock rows in this one order, so none waits for another that waits for it. The rows that all of
    // them add to come last, and are held the shortest.
    let mut rows = BTreeMap::<_, Sums>::new();
    for (detail, span) in every_rollup() {
        for ((start, labels), sums) in &quarters {
            let row = (Reverse(detail), span, span.around(*start).start, labels.at(detail));
            rows.entry(row).or_default().add(sums);
        }
    }
    let rows = rows.into_iter().map(|((Reverse(detail), span, start, labels), sums)| {
        (Rollup { table, detail, span }, start, labels, sums)
    });
    upsert(connection, table, rows)
}

fn upsert<'a>(
    connection: &Connection,
    table: Table,
    rows: impl Iterator<Item = (Rollup, i64, Labels<'a>, Sums)>,
) -> Result<()> {
    let rows = rows.map(|(Rollup { detail, span, .. }, start, labels, sums)| {
        let Labels { tenant, key_id, end_user, tags, model, upstream, served_model, .. } = labels;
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
        let served_model = (table == Table::Fallbacks).then(|| served_model.into());
        let values = key.into_iter().chain(sums.totals.0.map(saturated));
        values.chain([sums.units.to_string().into()]).chain(served_model).collect::<Vec<_>>()
    });
    let [in_sqlite, in_postgres] = &ADD[table as usize];
    connection.execute_each(connection.either(in_sqlite, in_postgres), rows).map(drop)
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
            Rollup { table: Table::Usage, detail, span },
            span.around(entry.at.unix_us()),
            &scope,
            false,
            |_, labels, sums| {
                is_so |=
                    labels == own && sums.totals.0.iter().any(|sum| sum.abs() == i64::MAX.into());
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

/// Visits the rows of one rollup that start within `times`, each with its start. Their units are read only `with_units`.
pub(super) fn scan<E: From<StoreError>>(
    connection: &Connection,
    Rollup { table, detail, span }: Rollup,
    times: Range<i64>,
    scope: &Scope,
    with_units: bool,
    mut visit: impl FnMut(i64, Labels<'_>, Sums) -> Result<(), E>,
) -> Result<(), E> {
    let rollup = format!("FROM {table} WHERE detail = ?1 AND span = ?2");
    // Time leads the key, so that writes stay together. One tenant is found by a leap to each start.
    let starts = match scope.tenant {
        None => "start >= ?3 AND start < ?4".into(),
        Some(_) => format!(
            "start IN (WITH RECURSIVE starts (at) AS (
                 SELECT min(start) {rollup} AND start >= ?3
                 UNION ALL SELECT (SELECT min(start) {rollup} AND start > at) FROM starts WHERE at < ?4
             ) SELECT at FROM starts WHERE at < ?4)"
        ),
    };
    let tests: String = scope.columns().map(|(column, _)| format!(" AND {column} = ?")).collect();
    let sql = format!("SELECT {} {rollup} AND {starts}{tests}", table.columns(with_units));
    let mut values = Vec::from(values![detail as i64, span as i64, times.start, times.end]);
    values.extend(scope.columns().map(|(_, value)| value.into()));
    connection.each(&sql, &values, |row| table.read(row, with_units, &mut visit))
}

/// Deletes the rows of one end user that have this start and key, and adds them to those of `new_name`.
pub(super) fn rename_end_user(
    connection: &Connection,
    rollup: Rollup,
    start: i64,
    [tenant, key_id, name]: [&str; 3],
    new_name: &str,
) -> Result<()> {
    let Rollup { table, detail, span } = rollup;
    let sql = format!(
        "DELETE FROM {table} WHERE detail = ? AND span = ? AND start = ? AND tenant = ? AND key_id = ? AND end_user = ? RETURNING {}",
        table.columns(true)
    );
    let mut deleted = Vec::new();
    connection.each(
        &sql,
        &values![detail as i64, span as i64, start, tenant, key_id, name],
        |row| {
            table.read(row, true, |_, labels, sums| {
                deleted.push((
                    [labels.tags, labels.model, labels.upstream, labels.served_model]
                        .map(String::from),
                    sums,
                ));
                Ok::<_, StoreError>(())
            })
        },
    )?;
    let rows = deleted.iter().map(|([tags, model, upstream, served_model], sums)| {
        (
            rollup,
            start,
            Labels {
                tenant,
                key_id,
                end_user: new_name,
                tags,
                model,
                upstream,
                served_model,
                session: "",
            },
            sums.clone(),
        )
    });
    upsert(connection, table, rows)
}

/// A time from `from` on, before which nothing was used. `None` if nothing was used after it either.
pub(super) fn first_use(connection: &Connection, from: i64) -> Result<Option<i64>> {
    let sql = "SELECT min(start) FROM usage WHERE detail = ? AND span = ? AND start >= ?";
    let values =
        values![Detail::Model as i64, Span::Quarter as i64, Span::Quarter.around(from).start];
    let start: Option<i64> = connection.value(sql, &values)?;
    Ok(start.map(|start| start.max(from)))
}
