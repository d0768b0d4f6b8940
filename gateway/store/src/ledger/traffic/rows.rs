//! The `traffic` table.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use tacho_core::meter::envelope::EnvelopeSummary;
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::summary::Summary;
use tacho_core::meter::traffic::TrafficSummary;

use super::spans::{Horizons, Span};
use crate::StoreError;
use crate::sql::{Connection, Result, Row, Value, values};

/// How many rows one statement looks up, so that PostgreSQL is not called for each.
const LOOKED_UP_AT_ONCE: usize = 64;

/// How many rows of a span are deleted beyond as many as were just written.
const DELETED_AT_ONCE: usize = 2_000;

/// Gives the position and the summary of each key. A subquery, unlike a join, always goes by the index.
static LOOK_UP: LazyLock<String> = LazyLock::new(|| {
    let key = "CAST(? AS BIGINT), CAST(? AS BIGINT), CAST(? AS BIGINT), CAST(? AS TEXT), CAST(? AS TEXT), CAST(? AS TEXT)";
    let keys: Vec<_> = (0..LOOKED_UP_AT_ONCE).map(|place| format!("({place}, {key})")).collect();
    format!(
        "WITH wanted (place, detail, span, start, tenant, model, upstream) AS (VALUES {})
         SELECT CAST(place AS BIGINT), (
             SELECT summary FROM traffic
             WHERE detail = wanted.detail AND span = wanted.span AND start = wanted.start
               AND tenant = wanted.tenant AND model = wanted.model AND upstream = wanted.upstream
         ) FROM wanted",
        keys.join(", ")
    )
});

const WRITE: &str = "INSERT INTO traffic VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (detail, span, start, tenant, model, upstream) DO UPDATE SET summary = excluded.summary";

/// The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Detail {
    /// A [`TrafficSummary`] for each model that was asked for.
    Model = 0,
    /// The same, for each tenant.
    Tenant = 1,
    /// An [`EnvelopeSummary`] for each model that served, on each upstream.
    Upstream = 2,
}

/// The requests of one second that have the same labels.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Group {
    pub second: i64,
    pub tenant: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    pub upstream: Option<Arc<str>>,
}

/// What is to be added to the table.
#[derive(Default)]
pub(super) struct Batch {
    pub traffic: HashMap<Group, TrafficSummary>,
    envelopes: HashMap<Group, EnvelopeSummary>,
}

/// In the order of the table's key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a> {
    detail: Detail,
    span: Span,
    start: i64,
    tenant: &'a str,
    model: &'a str,
    upstream: &'a str,
}

/// The rows of one detail that have these labels.
pub(super) struct Selection<'a> {
    pub detail: Detail,
    pub tenant: &'a str,
    pub model: Option<&'a str>,
    pub upstream: Option<&'a str>,
}

pub(super) struct StoredRow<'a, S> {
    pub start: i64,
    pub model: &'a str,
    pub upstream: &'a str,
    pub summary: S,
}

impl Batch {
    pub fn add(&mut self, receipt: &Receipt) {
        let second = Span::Second.floor(receipt.started_at.unix_us());
        let asked = Group {
            second,
            tenant: Some(receipt.tenant.clone()),
            model: Some(receipt.model.clone()),
            upstream: None,
        };
        self.traffic.entry(asked).or_default().merge(&TrafficSummary::of(receipt));
        let served = Group {
            second,
            tenant: None,
            model: Some(receipt.served_model.clone()),
            upstream: Some(receipt.upstream.clone()),
        };
        self.envelopes.entry(served).or_default().add(receipt);
    }

    /// Also deletes some rows from before the horizons. The caller holds the lock of these rollups.
    pub fn store(&self, connection: &Connection, horizons: Horizons) -> Result<()> {
        add_to_rows(connection, Detail::Model, &self.traffic, horizons)?;
        add_to_rows(connection, Detail::Tenant, &self.traffic, horizons)?;
        add_to_rows(connection, Detail::Upstream, &self.envelopes, horizons)
    }
}

impl<'a> Key<'a> {
    fn values(self) -> [Value<'a>; 6] {
        let Key { detail, span, start, tenant, model, upstream } = self;
        values![detail as i64, span as i64, start, tenant, model, upstream]
    }
}

fn add_to_rows<S: Summary>(
    connection: &Connection,
    detail: Detail,
    groups: &HashMap<Group, S>,
    horizons: Horizons,
) -> Result<()> {
    for span in Span::ALL {
        let horizon = horizons.of(span);
        let mut rows = BTreeMap::<Key<'_>, S>::new();
        for (group, summary) in groups {
            let tenant = group.tenant.as_deref().filter(|_| detail == Detail::Tenant);
            let has_no_row = (detail == Detail::Tenant && tenant.is_none())
                || horizon.is_some_and(|horizon| group.second < horizon);
            if has_no_row {
                continue;
            }
            let key = Key {
                detail,
                span,
                start: span.floor(group.second),
                tenant: tenant.unwrap_or_default(),
                model: group.model.as_deref().unwrap_or_default(),
                upstream: group.upstream.as_deref().unwrap_or_default(),
            };
            rows.entry(key).or_default().merge(summary);
        }
        let mut rows = Vec::from_iter(rows);
        for some in rows.chunks_mut(LOOKED_UP_AT_ONCE) {
            merge_stored(connection, some)?;
        }
        let written = rows.iter().map(|(key, summary)| {
            let summary = Value::Blob(summary.to_bytes().into());
            key.values().into_iter().chain([summary]).collect::<Vec<_>>()
        });
        connection.execute_each(WRITE, written)?;
        if let Some(horizon) = horizon {
            delete_before(connection, detail, span, horizon, DELETED_AT_ONCE + rows.len())?;
        }
    }
    Ok(())
}

fn merge_stored<S: Summary>(connection: &Connection, rows: &mut [(Key<'_>, S)]) -> Result<()> {
    let mut keys: Vec<Value<'_>> = rows.iter().flat_map(|(key, _)| key.values()).collect();
    keys.resize(keys.len() / rows.len() * LOOKED_UP_AT_ONCE, Value::Null);
    connection.each(&LOOK_UP, &keys, |row| {
        if row.value(1) != Some(Value::Null)
            && let Some((_, summary)) = rows.get_mut(row.get::<u32>(0)? as usize)
        {
            summary.merge(&summary_in(row, 1)?);
        }
        Ok(())
    })
}

/// Deletes about the `most` oldest rows: all of each start, or none.
fn delete_before(
    connection: &Connection,
    detail: Detail,
    span: Span,
    horizon: i64,
    most: usize,
) -> Result<()> {
    let sql = "DELETE FROM traffic WHERE detail = ?1 AND span = ?2 AND start <= (
        SELECT max(start) FROM (
            SELECT start FROM traffic WHERE detail = ?1 AND span = ?2 AND start < ?3 ORDER BY start LIMIT ?4
        ) AS oldest
    )";
    connection.execute(sql, &values![detail as i64, span as i64, horizon, most as i64]).map(drop)
}

/// The days from the first that has rows to the last.
pub(super) fn extent(connection: &Connection) -> Result<Range<i64>> {
    let day = |end: &str| {
        let sql = format!("SELECT {end}(start) FROM traffic WHERE detail = ? AND span = ?");
        connection.value::<i64>(&sql, &values![Detail::Model as i64, Span::Day as i64])
    };
    Ok(day("min")?.zip(day("max")?).map_or(0..0, |(first, last)| first..last + Span::Day.us()))
}

/// Visits the rows of one span that have one of `starts`.
pub(super) fn scan<S: Summary>(
    connection: &Connection,
    selection: &Selection<'_>,
    span: Span,
    starts: &[i64],
    mut visit: impl FnMut(StoredRow<'_, S>),
) -> Result<()> {
    // Time leads the key, so that writes stay together. Naming each start lets the index lead to one tenant.
    let listed = connection.either(
        "IN (SELECT value FROM json_each('[' || ? || ']'))",
        "= ANY (CAST(string_to_array(?, ',') AS BIGINT[]))",
    );
    let mut sql = format!(
        "SELECT start, model, upstream, summary FROM traffic WHERE detail = ? AND span = ? AND start {listed} AND tenant = ?"
    );
    let starts = starts.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
    let mut values =
        Vec::from(values![selection.detail as i64, span as i64, starts, selection.tenant]);
    for (column, wanted) in [("model", selection.model), ("upstream", selection.upstream)] {
        if let Some(wanted) = wanted {
            // An empty label is an absent one, which no filter matches.
            sql += &format!(" AND {column} = ? AND {column} <> ''");
            values.push(wanted.into());
        }
    }
    connection.each(&sql, &values, |row| {
        visit(StoredRow {
            start: row.get(0)?,
            model: &row.text(1)?,
            upstream: &row.text(2)?,
            summary: summary_in(row, 3)?,
        });
        Ok(())
    })
}

fn summary_in<S: Summary>(row: &dyn Row, column: usize) -> Result<S> {
    let Some(Value::Blob(bytes)) = row.value(column) else {
        return Err(StoreError::Unreadable(column));
    };
    S::from_bytes(&bytes).ok_or(StoreError::Unreadable(column))
}
