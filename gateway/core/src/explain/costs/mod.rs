//! Shares an upstream's hourly cost among its requests by time.
//!
//! Each moment is divided equally among the requests that the upstream had then. A moment with none is idle.

mod report;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

pub use self::report::{BreakEven, CostRow, FullUse, PerMillion, RowKind, UpstreamCost};
use super::sweep::{EventQueue, MIN_SAMPLES, level_of, stays};
use crate::meter::bill::Bill;
use crate::meter::receipt::{Receipt, Tokens};
use crate::meter::spread::share;
use crate::meter::time::rounded;
use crate::pricing::{Money, RateCard, Sum};

/// The time of any further groups is in one row.
const MAX_GROUPS: usize = 10_000;
const OTHER_GROUPS: &str = "(other)";

const HOUR_US: f64 = 3_600_000_000.0;

/// A priced model to compare with.
#[derive(Clone)]
pub struct Alternative {
    pub model: Arc<str>,
    pub card: Arc<RateCard>,
}

/// Gathers one upstream's receipts, which must come in order of their start.
pub struct CostBuilder {
    upstream: Arc<str>,
    hourly_cost: Money,
    alternative: Option<Alternative>,
    period: Range<i64>,
    events: EventQueue<Event>,
    now: i64,
    /// The phases that are under way.
    running: ByPhase<Running>,
    /// The time that a request would have been charged had it run since the start: the integral of 1 / concurrency.
    share_time: f64,
    positions: HashMap<Arc<str>, usize>,
    rows: Vec<CostRow>,
    levels: BTreeMap<u32, Work>,
    /// The tokens of each phase, of the requests that began in the period.
    tokens: ByPhase<u64>,
    hosted_cost: Sum,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Prefill,
    Decode,
    /// A request whose first token was not timed.
    Undivided,
    /// An attempt that has no counts. Its time is spread over the tokens, as idle time is.
    Uncounted,
}

const COUNTED_PHASES: [Phase; 3] = [Phase::Prefill, Phase::Decode, Phase::Undivided];

type ByPhase<T> = [T; 4];

#[derive(Clone, Copy, Default)]
struct Running {
    count: f64,
    /// How many tokens they compute in a microsecond, and how much of a request they get through.
    token_rate: f64,
    request_rate: f64,
}

/// What was done in the time spent at one concurrency.
#[derive(Clone, Copy, Default)]
struct Work {
    us: ByPhase<f64>,
    computed_tokens: ByPhase<f64>,
    requests: f64,
}

/// A phase begins, with a positive `change`, or ends.
#[derive(Clone, Copy)]
struct Event {
    row: usize,
    phase: Phase,
    change: Running,
}

impl CostBuilder {
    pub fn new(
        upstream: Arc<str>,
        hourly_cost: Money,
        alternative: Option<Alternative>,
        period: Range<i64>,
    ) -> CostBuilder {
        CostBuilder {
            upstream,
            hourly_cost,
            alternative,
            now: period.start,
            period,
            events: EventQueue::default(),
            running: ByPhase::default(),
            share_time: 0.0,
            positions: HashMap::new(),
            rows: Vec::new(),
            levels: BTreeMap::new(),
            tokens: ByPhase::default(),
            hosted_cost: Sum::default(),
        }
    }

    /// `group` names the row that the receipt belongs to.
    pub fn add(&mut self, receipt: &Receipt, group: &Arc<str>) {
        self.advance_to(receipt.started_at.unix_us());
        for stay in stays(receipt) {
            if *stay.upstream != self.upstream
                || stay.end < self.period.start
                || stay.start == stay.end
            {
                continue;
            }
            let row = self.row_of(group);
            let tokens = if stay.superseded.is_none() { receipt.tokens } else { Tokens::default() };
            let (input, output) = (tokens.input.unwrap_or(0), tokens.output.unwrap_or(0));
            let computed = tokens.computed_input().unwrap_or(input).max(1);
            let length = stay.end - stay.start;
            let prefill_us = if output == 0 {
                Some(length)
            } else {
                receipt.first_output_ms().map(|ms| (ms * 1000.0) as i64)
            };
            let phases = match prefill_us.map(|us| stay.start + us.clamp(1, length)) {
                _ if input + output == 0 => vec![(Phase::Uncounted, stay.end, 0, 0)],
                Some(first_output) => vec![
                    (Phase::Prefill, first_output, input, computed),
                    (Phase::Decode, stay.end, output, output),
                ],
                None => vec![(Phase::Undivided, stay.end, input + output, computed + output)],
            };
            let is_in_period = self.period.contains(&receipt.started_at.unix_us());
            let mut start = stay.start;
            for (phase, end, tokens, computed) in phases {
                self.schedule(row, phase, start..end, computed, length);
                self.tokens[phase as usize] += if is_in_period { tokens } else { 0 };
                start = end;
            }
            if is_in_period && stay.superseded.is_none() {
                let row = &mut self.rows[row];
                row.requests += 1;
                row.input_tokens += input;
                row.output_tokens += output;
                let card = self.alternative.as_ref().map(|alternative| &*alternative.card);
                let charge = Bill::of_tokens(tokens, card, receipt.started_at).charge;
                self.hosted_cost.0 +=
                    charge.map_or(0, |charge| i128::from(charge.cost.billionths()));
            }
        }
    }

    /// Adds a request that was sent at `start` and has not ended. It comes before any receipt.
    pub fn add_running(&mut self, start: i64, group: &Arc<str>) {
        let row = self.row_of(group);
        self.schedule(row, Phase::Uncounted, start..self.period.end, 0, i64::MAX);
    }

    /// `unknown` is a reason why the receipts do not tell how the upstream's time was spent.
    pub fn finish(mut self, unknown: Option<String>) -> UpstreamCost {
        self.advance_to(i64::MAX);
        let length = (self.period.end - self.period.start) as f64;
        let cost = self.hourly_cost.per_hour_for(length / 1000.0);
        let mut report = UpstreamCost {
            upstream: self.upstream.clone(),
            hourly_cost: self.hourly_cost,
            cost,
            rows: vec![CostRow {
                kind: RowKind::Unknown,
                seconds: rounded(length / 1e6),
                cost,
                ..CostRow::default()
            }],
            utilization: None,
            per_million: None,
            at_full_use: None,
            break_even: None,
            unknown: unknown.into_iter().collect(),
        };
        if !report.unknown.is_empty() {
            return report;
        }
        let all = self.levels.values().fold(Work::default(), Work::plus);
        let requests: u64 = self.rows.iter().map(|row| row.requests).sum();
        report.rows = share_out(std::mem::take(&mut self.rows), cost, length / 1e6);
        report.utilization = share(all.us.iter().sum(), length);
        report.per_million = self.per_million(all.us, cost);
        if report.per_million.is_none() {
            report.unknown.push("No request in the period has a count of tokens.".into());
            return report;
        }
        if requests >= MIN_SAMPLES {
            report.at_full_use = self.full_use(&all);
        } else {
            report.unknown.push(format!("Full use is unknown, since there are {requests} requests and it takes {MIN_SAMPLES}."));
        }
        let hosted_cost = self.hosted_cost.0 as f64;
        match self.alternative.filter(|_| hosted_cost > 0.0) {
            Some(Alternative { model, .. }) => {
                let traffic_multiple = cost.billionths() as f64 / hosted_cost;
                report.break_even = Some(BreakEven {
                    model,
                    hosted_cost: self.hosted_cost,
                    traffic_multiple: rounded(traffic_multiple),
                    requests_per_hour: rounded(
                        traffic_multiple * requests as f64 * HOUR_US / length,
                    ),
                    share_of_full_use: report
                        .at_full_use
                        .and_then(|full| share(full.cost.billionths() as f64, hosted_cost)),
                });
            }
            None => report.unknown.push(
                "The break-even is unknown. Name a model that charges for tokens as `compare`."
                    .into(),
            ),
        }
        report
    }

    fn row_of(&mut self, group: &Arc<str>) -> usize {
        let has_room = self.rows.len() < MAX_GROUPS || self.positions.contains_key(group);
        let name = if has_room { group.clone() } else { OTHER_GROUPS.into() };
        *self.positions.entry(name).or_insert_with_key(|name| {
            self.rows.push(CostRow { name: Some(name.clone()), ..CostRow::default() });
            self.rows.len() - 1
        })
    }

    /// `request_us` is the length of the whole attempt that the phase is part of.
    fn schedule(
        &mut self,
        row: usize,
        phase: Phase,
        times: Range<i64>,
        computed: u64,
        request_us: i64,
    ) {
        let token_rate = computed as f64 / (times.end - times.start) as f64;
        let start = times.start.max(self.period.start);
        let end = times.end.min(self.period.end);
        if start < end {
            for (at, sign) in [(start, 1.0), (end, -1.0)] {
                let change = Running {
                    count: sign,
                    token_rate: sign * token_rate,
                    request_rate: sign / request_us as f64,
                };
                self.events.push(at, Event { row, phase, change });
            }
        }
    }

    fn advance_to(&mut self, until: i64) {
        while let Some((at, Event { row, phase, change })) = self.events.pop(until) {
            self.pass_time(at);
            let running = &mut self.running[phase as usize];
            running.count += change.count;
            running.token_rate += change.token_rate;
            running.request_rate += change.request_rate;
            if running.count == 0.0 {
                // Rounding errors would add up over a long period.
                *running = Running::default();
            }
            self.rows[row].seconds -= change.count * self.share_time / 1e6;
        }
    }

    fn pass_time(&mut self, until: i64) {
        let passed = (until - self.now).max(0) as f64;
        self.now = self.now.max(until);
        let concurrency: f64 = self.running.iter().map(|running| running.count).sum();
        if concurrency == 0.0 || passed == 0.0 {
            return;
        }
        self.share_time += passed / concurrency;
        let work = self.levels.entry(level_of(concurrency as u32).0).or_default();
        for (phase, running) in self.running.iter().enumerate() {
            work.us[phase] += passed * running.count / concurrency;
            work.computed_tokens[phase] += passed * running.token_rate;
            work.requests += passed * running.request_rate;
        }
    }

    /// Divides `cost` among the phases that have tokens, by their times.
    fn per_million(&self, us: ByPhase<f64>, cost: Money) -> Option<PerMillion> {
        let counted_us: f64 = COUNTED_PHASES.iter().map(|&phase| us[phase as usize]).sum();
        let rate = |share: f64, tokens: u64| {
            (tokens > 0 && share.is_finite()).then(|| cost.times(share * 1e6 / tokens as f64))
        };
        let of_phase =
            |phase: Phase| rate(us[phase as usize] / counted_us, self.tokens[phase as usize]);
        Some(PerMillion {
            input: of_phase(Phase::Prefill),
            output: of_phase(Phase::Decode),
            blended: rate(1.0, self.tokens.iter().sum())?,
        })
    }

    /// Each level had its own mix of input and output, so each is asked how long the whole period's would have taken it.
    fn full_use(&self, all: &Work) -> Option<FullUse> {
        let time_at = |level: &Work| {
            let mut us = ByPhase::default();
            for phase in COUNTED_PHASES.map(|phase| phase as usize) {
                let scaled =
                    level.us[phase] * all.computed_tokens[phase] / level.computed_tokens[phase];
                us[phase] = if scaled.is_finite() { scaled } else { all.us[phase] };
            }
            us
        };
        let total = |us: &ByPhase<f64>| us.iter().sum::<f64>();
        let sampled =
            self.levels.iter().filter(|(_, work)| work.requests.round() >= MIN_SAMPLES as f64);
        let (concurrency, us) = sampled
            .map(|(&concurrency, work)| (Some(concurrency), time_at(work)))
            .min_by(|(_, first), (_, second)| total(first).total_cmp(&total(second)))
            .unwrap_or((None, time_at(all)));
        let cost = self.hourly_cost.per_hour_for(total(&us) / 1000.0);
        Some(FullUse { concurrency, cost, per_million: self.per_million(us, cost)? })
    }
}

impl Work {
    fn plus(mut self, more: &Work) -> Work {
        for phase in 0..self.us.len() {
            self.us[phase] += more.us[phase];
            self.computed_tokens[phase] += more.computed_tokens[phase];
        }
        self
    }
}

/// Each row takes the step that it adds to the rounded total, so that the rows add up to `bill`.
fn share_out(mut rows: Vec<CostRow>, bill: Money, seconds: f64) -> Vec<CostRow> {
    rows.sort_by(|first, second| second.seconds.total_cmp(&first.seconds));
    let mut busy = 0.0;
    let mut charged = 0;
    for row in &mut rows {
        busy += row.seconds;
        let so_far = bill.times(busy / seconds).billionths().clamp(charged, bill.billionths());
        row.cost = Money::from_billionths(so_far - charged);
        row.seconds = rounded(row.seconds);
        charged = so_far;
    }
    rows.push(CostRow {
        kind: RowKind::Idle,
        seconds: rounded((seconds - busy).max(0.0)),
        cost: Money::from_billionths(bill.billionths() - charged),
        ..CostRow::default()
    });
    rows
}
