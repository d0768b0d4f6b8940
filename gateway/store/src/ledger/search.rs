//! Finding receipts.

use std::ops::Range;

use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{Outcome, Receipt};
use tacho_core::meter::time::Timestamp;

use super::labels::Folded;
use super::rows::{self, COLUMNS};
use crate::StoreError;
use crate::sql::{AdvisoryLock, Connection, Result, Row, Value, places, values};

/// The values of TTFT, in milliseconds, from which receipts have an index of their own.
const SLOW: [u32; 3] = [10_000, 1_000, 100];

/// How many receipts one page of the feed looks at, whether or not they pass its filter.
const FEED_REACH: i64 = 100_000;

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub tenant: Option<String>,
    pub key_id: Option<String>,
    pub end_user: Option<String>,
    pub session: Option<String>,
    pub model: Option<String>,
    pub served_model: Option<String>,
    pub upstream: Option<String>,
    pub outcome: Option<Outcome>,
    pub error_code: Option<String>,
    pub min_ttft_ms: Option<f64>,
    /// Inclusive.
    pub from: Option<Timestamp>,
    /// Exclusive.
    pub to: Option<Timestamp>,
}

pub struct Page<Next> {
    pub receipts: Vec<Receipt>,
    pub next: Next,
}

/// A place in the listing. Receipts that arrive between two pages do not move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub started_at: i64,
    pub seq: i64,
}

pub(super) fn by_id(connection: &Connection, id: RequestId) -> Result<Option<Receipt>> {
    let sql = format!("SELECT {COLUMNS} FROM receipts WHERE id = ?");
    Ok(connection.all(&sql, &values![id.as_str()], rows::read)?.pop())
}

/// Those of `ids` that have a receipt.
pub(super) fn stored(connection: &Connection, ids: &[String]) -> Result<Vec<String>> {
    const AT_ONCE: usize = 500;
    let sql = format!("SELECT id FROM receipts WHERE id IN ({})", places(AT_ONCE));
    let mut found = Vec::new();
    for some in ids.chunks(AT_ONCE) {
        let values = (0..AT_ONCE).map(|position| some.get(position).into()).collect::<Vec<_>>();
        found.extend(connection.all(&sql, &values, |row| row.get::<String>(0))?);
    }
    Ok(found)
}

pub(super) fn page(
    connection: &Connection,
    filter: &Filter,
    after: Option<Cursor>,
    limit: u32,
) -> Result<Page<Option<Cursor>>> {
    let after = after.unwrap_or(Cursor { started_at: i64::MAX, seq: i64::MAX });
    let (index, its_test) = filter.best_index();
    let mut found = filter.select(
        connection,
        &format!("INDEXED BY {index}"),
        &format!(
            "{its_test} AND (started_at, seq) < (?, ?) ORDER BY started_at DESC, seq DESC LIMIT ?"
        ),
        values![after.started_at, after.seq, i64::from(limit) + 1],
    )?;
    let has_more = found.len() > limit as usize;
    found.truncate(limit as usize);
    let next = found.last().filter(|_| has_more).map(Cursor::at);
    Ok(Page { receipts: found.into_iter().map(|(receipt, _)| receipt).collect(), next })
}

/// It reads what a page of `most` receipts would, and no further.
pub(super) fn count(connection: &Connection, filter: &Filter, most: u32) -> Result<u32> {
    let (source, values) = filter.source(connection);
    let sql = format!("SELECT count(*) FROM (SELECT 1 {source} LIMIT {most}) AS found");
    Ok(connection.value::<i64>(&sql, &values)?.unwrap_or(0) as u32)
}

/// A place beyond the end stands for the end.
pub(super) fn feed(
    connection: &Connection,
    filter: &Filter,
    after: i64,
    limit: u32,
) -> Result<Page<i64>> {
    let last = last_number(connection)?;
    let first = connection.value("SELECT min(seq) FROM receipts WHERE seq > ?", &values![after])?;
    let first: i64 = first.unwrap_or(last);
    let end = last.min(first + FEED_REACH);
    let tests = "seq > ? AND seq <= ? ORDER BY seq LIMIT ?";
    let found = filter.select(connection, "NOT INDEXED", tests, values![after, end, limit])?;
    let next = found.last().filter(|_| found.len() == limit as usize).map_or(end, |(_, seq)| *seq);
    Ok(Page { receipts: found.into_iter().map(|(receipt, _)| receipt).collect(), next })
}

/// The first receipts that are numbered above `after` and up to `last`. `next` is for `after`, if there may be more.
pub(super) fn numbered(
    connection: &Connection,
    filter: &Filter,
    after: i64,
    last: i64,
    limit: usize,
) -> Result<Page<Option<i64>>> {
    let tests = "seq > ? AND seq <= ? ORDER BY seq LIMIT ?";
    let found =
        filter.select(connection, "NOT INDEXED", tests, values![after, last, limit as i64])?;
    let next = found.last().filter(|_| found.len() == limit).map(|(_, seq)| *seq);
    Ok(Page { receipts: found.into_iter().map(|(receipt, _)| receipt).collect(), next })
}

/// As [`page`], of all the receipts that are numbered up to `last`.
pub(super) fn page_through(
    connection: &Connection,
    last: i64,
    after: Cursor,
    limit: usize,
) -> Result<Page<Option<Cursor>>> {
    let found = Filter::default().select(
        connection,
        "INDEXED BY receipts_by_time",
        "seq <= ? AND (started_at, seq) < (?, ?) ORDER BY started_at DESC, seq DESC LIMIT ?",
        values![last, after.started_at, after.seq, limit as i64],
    )?;
    let next = found.last().filter(|_| found.len() == limit).map(Cursor::at);
    Ok(Page { receipts: found.into_iter().map(|(receipt, _)| receipt).collect(), next })
}

/// No receipt is yet to be stored under this number or a lower one.
pub(super) fn last_number(connection: &Connection) -> Result<i64> {
    let (_turn, sql) = match connection {
        Connection::Sqlite(_) => (None, "SELECT seq FROM sqlite_sequence WHERE name = 'receipts'"),
        Connection::Postgres(_) => (
            Some(connection.write(AdvisoryLock::Numbering)?),
            "SELECT last_value FROM receipts_seq_seq WHERE is_called",
        ),
    };
    Ok(connection.value(sql, &[])?.unwrap_or(0))
}

pub(super) fn each<E: From<StoreError>>(
    connection: &Connection,
    filter: &Filter,
    mut visit: impl FnMut(&Receipt, &Folded) -> Result<(), E>,
) -> Result<(), E> {
    let (source, values) = filter.source(connection);
    let sql = format!("SELECT {COLUMNS}, folded_end_user, folded_tags {source}");
    connection.each(&sql, &values, |row| {
        visit(
            &rows::read(row)?,
            &Folded { end_user: row.get(rows::WIDTH)?, tags: row.get(rows::WIDTH + 1)? },
        )
    })
}

/// The next receipts in order of their start, of those that `upstreams` had an attempt of or may have had.
pub(super) fn page_at_upstreams(
    connection: &Connection,
    upstreams: &[String],
    after: Cursor,
    until: Timestamp,
) -> Result<Page<Option<Cursor>>> {
    const PAGE: usize = 2_000;
    // A receipt's `upstream` is that of its last attempt. Only one with a failed attempt can have had another.
    let rest = format!(
        "(upstream IN ({}) OR attempts LIKE '%\"error\"%') AND (started_at, seq) > (?, ?) ORDER BY started_at, seq LIMIT {PAGE}",
        places(upstreams.len())
    );
    let values = upstreams.iter().map(Value::from).chain(values![after.started_at, after.seq]);
    let filter = Filter { to: Some(until), ..Filter::default() };
    let found = filter.select(connection, "INDEXED BY receipts_by_time", &rest, values)?;
    let last = found.last().filter(|_| found.len() == PAGE);
    Ok(Page {
        next: last.map(Cursor::at),
        receipts: found.into_iter().map(|(receipt, _)| receipt).collect(),
    })
}

impl Cursor {
    fn at((receipt, seq): &(Receipt, i64)) -> Cursor {
        Cursor { started_at: receipt.started_at.unix_us(), seq: *seq }
    }
}

impl Filter {
    /// The index that is likely to leave the fewest receipts, and the test that lets SQLite use it.
    /// SQLite keeps no statistics here, so by itself it would as soon go by the model as by the key.
    fn best_index(&self) -> (String, String) {
        let by = |column| (format!("receipts_by_{column}"), "TRUE".into());
        let slow = SLOW.into_iter().find(|&ms| self.min_ttft_ms >= Some(ms.into()));
        let is_not_ok =
            self.error_code.is_some() || self.outcome.is_some_and(|outcome| outcome != Outcome::Ok);
        match (self, slow) {
            (Filter { session: Some(_), .. }, _) => by("session"),
            (Filter { key_id: Some(_), .. }, _) => by("key"),
            (Filter { end_user: Some(_), .. }, _) => by("end_user"),
            _ if is_not_ok => ("receipts_not_ok".into(), "outcome <> 'ok'".into()),
            (Filter { tenant: Some(_), .. }, None | Some(..1_000)) => by("tenant"),
            (_, Some(ms)) => (format!("receipts_past_{ms}_ms"), format!("ttft_ms >= {ms}")),
            (Filter { model: Some(_), .. }, _) => by("model"),
            (Filter { upstream: Some(_), .. }, _) => by("upstream"),
            _ => by("time"),
        }
    }

    /// The `FROM` and `WHERE` of a query for these receipts, and its values.
    pub(super) fn source(&self, connection: &Connection) -> (String, Vec<Value<'static>>) {
        let (index, its_test) = self.best_index();
        self.source_by(connection, &format!("INDEXED BY {index}"), &its_test)
    }

    /// Gives each receipt with its `seq`.
    fn select<'a>(
        &self,
        connection: &Connection,
        index: &str,
        rest: &str,
        its_values: impl IntoIterator<Item = Value<'a>>,
    ) -> Result<Vec<(Receipt, i64)>> {
        let (source, values) = self.source_by(connection, index, rest);
        let values: Vec<Value<'a>> = values.into_iter().chain(its_values).collect();
        let read = |row: &dyn Row| Ok((rows::read(row)?, row.get(rows::WIDTH)?));
        connection.all(&format!("SELECT {COLUMNS}, seq {source}"), &values, read)
    }

    fn source_by(
        &self,
        connection: &Connection,
        index: &str,
        rest: &str,
    ) -> (String, Vec<Value<'static>>) {
        let text = |text: &Option<String>| text.clone().map(Value::from);
        let time = |time: Option<Timestamp>| time.map(Value::from);
        let conditions = [
            ("tenant = ?", text(&self.tenant)),
            ("key_id = ?", text(&self.key_id)),
            ("end_user = ?", text(&self.end_user)),
            ("session = ?", text(&self.session)),
            ("model = ?", text(&self.model)),
            ("served_model = ?", text(&self.served_model)),
            ("upstream = ?", text(&self.upstream)),
            ("outcome = ?", self.outcome.map(|outcome| <&str>::from(outcome).into())),
            ("error_code = ?", text(&self.error_code)),
            ("ttft_ms >= ?", self.min_ttft_ms.map(Value::Real)),
            ("started_at >= ?", time(self.from)),
            ("started_at < ?", time(self.to)),
        ];
        let (mut tests, values): (Vec<_>, Vec<_>) =
            conditions.into_iter().filter_map(|(test, value)| Some((test, value?))).unzip();
        tests.push(rest);
        let index = connection.either(index, "");
        (format!("FROM receipts {index} WHERE {}", tests.join(" AND ")), values)
    }
}

/// Visits those of an end user's receipts that the totals have as `(other)`.
pub(super) fn each_folded_of<E: From<StoreError>>(
    connection: &Connection,
    end_user: &str,
    times: Range<i64>,
    mut visit: impl FnMut(&Receipt) -> Result<(), E>,
) -> Result<(), E> {
    let index = connection.either("INDEXED BY receipts_by_end_user", "");
    let sql = format!(
        "SELECT {COLUMNS} FROM receipts {index} WHERE end_user = ? AND started_at >= ? AND started_at < ? AND folded_end_user IS NOT NULL"
    );
    connection
        .each(&sql, &values![end_user, times.start, times.end], |row| visit(&rows::read(row)?))
}
