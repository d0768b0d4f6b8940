//! Traffic and envelopes of a period, from the rollups and the receipts that those have yet to reach.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tacho_core::meter::envelope::{Envelope, EnvelopeSummary};
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::steps::{SECOND_US, Steps};
use tacho_core::meter::summary::Summary;
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::traffic::TrafficSummary;
use tacho_core::quota::calendar::Zone;

use super::progress::Progress;
use super::rows::{self, Detail, Selection, StoredRow};
use super::spans::cover;
use crate::ledger::{Filter, search};
use crate::sql::{Connection, Result};

const RECEIPTS_AT_ONCE: usize = 1_000;

#[derive(Clone, Debug)]
pub struct TrafficQuery {
    pub tenant: Option<String>,
    /// The model that was asked for.
    pub model: Option<String>,
    pub period: Period,
}

#[derive(Clone, Debug)]
pub enum Period {
    LastMinutes(i64),
    /// Steps are counted from midnight in `zone`.
    Between {
        times: Range<Timestamp>,
        zone: Zone,
    },
}

#[derive(Clone, Debug)]
pub struct EnvelopeQuery {
    pub served_model: Option<String>,
    pub upstream: Option<String>,
    pub times: Range<Timestamp>,
}

pub struct TrafficReport {
    /// What it covers: the period, widened to the shortest spans that are kept at its ends.
    pub times: Range<Timestamp>,
    /// Whether it begins later than was asked, since the rollups lack older receipts.
    pub is_truncated: bool,
    pub step_seconds: i64,
    /// Each with its start, oldest first. Together they cover `times`.
    pub steps: Vec<(Timestamp, TrafficSummary)>,
}

/// `times` and `is_truncated` are as in a [`TrafficReport`].
pub struct EnvelopeReport {
    pub times: Range<Timestamp>,
    pub is_truncated: bool,
    pub envelopes: Vec<Envelope>,
}

/// The part of a period that can be reported, in microseconds.
struct Covered {
    times: Range<i64>,
    is_truncated: bool,
}

/// `connection` must be in a transaction, since a receipt might otherwise be read both in a row and by itself.
pub(in crate::ledger) fn traffic(
    connection: &Connection,
    TrafficQuery { tenant, model, period }: TrafficQuery,
    now: Timestamp,
) -> Result<TrafficReport> {
    let progress = Progress::read(connection)?;
    let (covered, steps) = divide(&period, &progress, now.unix_us());
    let mut summaries = vec![TrafficSummary::default(); steps.starts.len()];
    let mut add = |at: i64, summary: &TrafficSummary| {
        let step = steps.starts.partition_point(|start| *start <= at).checked_sub(1);
        if let Some(step) = step {
            summaries[step].merge(summary);
        }
    };
    let selection = Selection {
        detail: if tenant.is_some() { Detail::Tenant } else { Detail::Model },
        tenant: tenant.as_deref().unwrap_or_default(),
        model: model.as_deref(),
        upstream: None,
    };
    let edges: Vec<i64> = steps.starts.iter().copied().chain([covered.times.end]).collect();
    each_row(connection, &selection, &edges, |row| add(row.start, &row.summary))?;
    let filter = Filter { tenant, model, ..covered.filter() };
    each_receipt_after(connection, progress.added, &filter, |receipt| {
        add(receipt.started_at.unix_us(), &TrafficSummary::of(receipt))
    })?;
    Ok(TrafficReport {
        times: covered.timestamps(),
        is_truncated: covered.is_truncated,
        step_seconds: steps.seconds,
        steps: steps.starts.into_iter().map(Timestamp::from_unix_us).zip(summaries).collect(),
    })
}

/// `connection` must be in a transaction, as for [`traffic`].
pub(in crate::ledger) fn envelopes(
    connection: &Connection,
    EnvelopeQuery { served_model, upstream, times }: EnvelopeQuery,
    now: Timestamp,
) -> Result<EnvelopeReport> {
    let progress = Progress::read(connection)?;
    let covered = Covered::of(times.start.unix_us()..times.end.unix_us(), &progress, now.unix_us());
    let mut summaries = BTreeMap::<(Arc<str>, Arc<str>), EnvelopeSummary>::new();
    let selection = Selection {
        detail: Detail::Upstream,
        tenant: "",
        model: served_model.as_deref(),
        upstream: upstream.as_deref(),
    };
    each_row(connection, &selection, &[covered.times.start, covered.times.end], |row| {
        summaries.entry((row.model.into(), row.upstream.into())).or_default().merge(&row.summary)
    })?;
    let filter = Filter { served_model, upstream, ..covered.filter() };
    each_receipt_after(connection, progress.added, &filter, |receipt| {
        let labels = (receipt.served_model.clone(), receipt.upstream.clone());
        summaries.entry(labels).or_default().add(receipt)
    })?;
    let envelopes =
        summaries.into_iter().map(|((model, upstream), summary)| summary.finish(model, upstream));
    Ok(EnvelopeReport {
        times: covered.timestamps(),
        is_truncated: covered.is_truncated,
        envelopes: envelopes.collect(),
    })
}

impl Covered {
    /// It ends with the present second at the latest.
    fn of(asked: Range<i64>, progress: &Progress, now: i64) -> Covered {
        let horizons = progress.horizons.at(now);
        let asked = asked.start.max(0)..asked.end.min(now + 1).max(0);
        let end = horizons.ceil(asked.end);
        if asked.is_empty() {
            return Covered { times: end..end, is_truncated: false };
        }
        let start = horizons.floor(asked.start);
        let complete_from = horizons.ceil(progress.complete_from());
        Covered {
            times: start.max(complete_from).min(end)..end,
            is_truncated: start < complete_from,
        }
    }

    fn timestamps(&self) -> Range<Timestamp> {
        Timestamp::from_unix_us(self.times.start)..Timestamp::from_unix_us(self.times.end)
    }

    fn filter(&self) -> Filter {
        let Range { start, end } = self.timestamps();
        Filter { from: Some(start), to: Some(end), ..Filter::default() }
    }
}

/// The steps begin where rows do, and the first begins with what is covered.
fn divide(period: &Period, progress: &Progress, now: i64) -> (Covered, Steps) {
    let horizons = progress.horizons.at(now);
    let (covered, Steps { seconds, starts }) = match period {
        Period::LastMinutes(minutes) => {
            let earliest = now - minutes * 61 * SECOND_US;
            let steps = Steps::of_last_minutes(*minutes, now, horizons.resolution(earliest).us());
            let start = steps.starts.first().copied().unwrap_or(now);
            (Covered::of(start..i64::MAX, progress, now), steps)
        }
        Period::Between { times, zone } => {
            let covered = Covered::of(times.start.unix_us()..times.end.unix_us(), progress, now);
            let resolution = horizons.resolution(covered.times.start).us();
            let steps = Steps::within(covered.times.clone(), zone, resolution);
            (covered, steps)
        }
    };
    let starts = starts.into_iter().map(|start| horizons.floor(start));
    let mut starts: Vec<i64> = std::iter::once(covered.times.start)
        .chain(starts)
        .filter(|start| covered.times.contains(start))
        .collect();
    starts.dedup();
    (covered, Steps { seconds, starts })
}

/// Visits rows that make up the time from the first of `edges` to the last. None of them spans an edge.
fn each_row<S: Summary>(
    connection: &Connection,
    selection: &Selection<'_>,
    edges: &[i64],
    mut visit: impl FnMut(StoredRow<'_, S>),
) -> Result<()> {
    let extent = rows::extent(connection)?;
    let mut starts = BTreeMap::<_, Vec<i64>>::new();
    for step in edges.windows(2) {
        cover(step[0].max(extent.start)..step[1].min(extent.end), |span, start| {
            starts.entry(span).or_default().push(start)
        });
    }
    for (span, starts) in starts {
        rows::scan(connection, selection, span, &starts, &mut visit)?;
    }
    Ok(())
}

fn each_receipt_after(
    connection: &Connection,
    seq: i64,
    filter: &Filter,
    mut visit: impl FnMut(&Receipt),
) -> Result<()> {
    let mut next = Some(seq);
    while let Some(after) = next {
        let page = search::numbered(connection, filter, after, i64::MAX, RECEIPTS_AT_ONCE)?;
        for receipt in &page.receipts {
            visit(receipt);
        }
        next = page.next;
    }
    Ok(())
}
