//! Finding receipts.

use std::fmt;
use std::str::FromStr;

use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params_from_iter};

use super::rows::{self, COLUMNS};
use crate::meter::id::RequestId;
use crate::meter::receipt::{Outcome, Receipt};
use crate::meter::time::Timestamp;
use crate::store::StoreError;

#[derive(Debug, Default)]
pub struct Filter {
    pub tenant: Option<String>,
    pub key_id: Option<String>,
    pub end_user: Option<String>,
    pub model: Option<String>,
    pub upstream: Option<String>,
    pub outcome: Option<Outcome>,
    pub min_ttft_ms: Option<f64>,
    /// Inclusive.
    pub from: Option<Timestamp>,
    /// Exclusive.
    pub to: Option<Timestamp>,
}

pub struct Page {
    pub receipts: Vec<Receipt>,
    pub next: Option<Cursor>,
}

/// A place in the listing. Receipts that arrive between two pages do not move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    started_at: i64,
    seq: i64,
}

pub(super) fn by_id(connection: &Connection, id: RequestId) -> Result<Option<Receipt>, StoreError> {
    let mut statement =
        connection.prepare_cached(&format!("SELECT {COLUMNS} FROM receipts WHERE id = ?"))?;
    Ok(statement.query_row([id.as_str()], rows::read).optional()?)
}

pub(super) fn page(
    connection: &Connection,
    filter: &Filter,
    after: Option<Cursor>,
    limit: u32,
) -> Result<Page, StoreError> {
    let text = |text: &Option<String>| text.clone().map(Value::Text);
    let time = |time: Option<Timestamp>| time.map(|time| Value::Integer(time.unix_us()));
    // The second half lets SQLite use the index that leaves out successes.
    let outcome_test = if filter.outcome == Some(Outcome::Ok) {
        "outcome = ?"
    } else {
        "outcome = ? AND outcome <> 'ok'"
    };
    let conditions = [
        ("tenant = ?", text(&filter.tenant)),
        ("key_id = ?", text(&filter.key_id)),
        ("end_user = ?", text(&filter.end_user)),
        ("model = ?", text(&filter.model)),
        ("upstream = ?", text(&filter.upstream)),
        (outcome_test, filter.outcome.map(|outcome| Value::Text(<&str>::from(outcome).into()))),
        ("ttft_ms >= ?", filter.min_ttft_ms.map(Value::Real)),
        ("started_at >= ?", time(filter.from)),
        ("started_at < ?", time(filter.to)),
    ];
    let (mut tests, mut values): (Vec<_>, Vec<_>) =
        conditions.into_iter().filter_map(|(test, value)| Some((test, value?))).unzip();
    let after = after.unwrap_or(Cursor { started_at: i64::MAX, seq: i64::MAX });
    tests.push("(started_at, seq) < (?, ?)");
    values.extend([after.started_at, after.seq, i64::from(limit) + 1].map(Value::Integer));

    let tests = tests.join(" AND ");
    let sql = format!(
        "SELECT {COLUMNS}, seq FROM receipts WHERE {tests} ORDER BY started_at DESC, seq DESC LIMIT ?"
    );
    let mut statement = connection.prepare_cached(&sql)?;
    let found = statement
        .query_map(params_from_iter(values), |row| Ok((rows::read(row)?, row.get("seq")?)))?;
    let mut found: Vec<(Receipt, i64)> = found.collect::<Result<_, _>>()?;

    let has_more = found.len() > limit as usize;
    found.truncate(limit as usize);
    let last = found.last().filter(|_| has_more);
    let next =
        last.map(|(receipt, seq)| Cursor { started_at: receipt.started_at.unix_us(), seq: *seq });
    Ok(Page { receipts: found.into_iter().map(|(receipt, _)| receipt).collect(), next })
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}_{}", self.started_at, self.seq)
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (started_at, seq) = text.split_once('_').ok_or(())?;
        Ok(Cursor {
            started_at: started_at.parse().map_err(drop)?,
            seq: seq.parse().map_err(drop)?,
        })
    }
}
