//! Goodput at each concurrency that an upstream has had, and the concurrency at which it breaks.
//!
//! A request's concurrency is the mean number of requests that ran or waited at its upstream while it did. The waiting
//! ones count, or a queue's delay would be blamed on the few that were running.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::slo::{Objectives, Slo, Verdict, is_no_fault_of_the_service};
use super::sweep::{EventQueue, MIN_SAMPLES, level_of, stays};
use crate::meter::receipt::Receipt;
use crate::meter::spread::share;
use crate::meter::time::rounded;

/// Headroom is measured from the load of the period's last quarter of an hour.
const RECENT_US: i64 = 15 * 60 * 1_000_000;

/// An inference from live traffic, for one model on one upstream.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Capacity {
    pub model: Arc<str>,
    pub upstream: Arc<str>,
    pub slo: Option<Slo>,
    pub requests: u64,
    /// The share of them that met the `slo`.
    pub goodput: Option<f64>,
    /// In rising order.
    pub levels: Vec<Level>,
    /// The highest concurrency that has met the target.
    pub holds_at: Option<u32>,
    /// The lowest above that which has missed it.
    pub breaks_at: Option<u32>,
    /// The upstream's mean concurrency in the last 15 minutes of the period.
    pub recent_concurrency: f64,
    /// How many more requests at once it can take than that. It is negative under overload.
    pub headroom: Option<f64>,
    /// The `concurrency` to set on the upstream.
    pub concurrency: Option<u32>,
    /// Why that is unknown.
    pub unknown: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Level {
    /// Up to 16, each concurrency is a level. Above that, a level reaches from this to `up_to`.
    pub concurrency: u32,
    pub up_to: u32,
    pub requests: u64,
    pub met: u64,
    pub slow: u64,
    pub failed: u64,
    pub abandoned: u64,
    pub refused: u64,
    /// Null for fewer than 20 requests.
    pub goodput: Option<f64>,
    /// The sum, over the requests that met the objective, of how many the upstream was running beside each.
    #[serde(skip)]
    running: f64,
}

/// Gathers one upstream's receipts, which must come in order of their start.
pub struct CapacityBuilder {
    upstream: Arc<str>,
    period: Range<i64>,
    events: EventQueue<Event>,
    now: i64,
    load: Load,
    /// The integral of `load` over time, since the start and over the recent part of the period.
    load_time: Load,
    recent_load_time: f64,
    models: BTreeMap<Arc<str>, BTreeMap<u32, Level>>,
}

#[derive(Clone, Copy, Default)]
struct Load {
    /// Running or waiting.
    offered: f64,
    running: f64,
}

enum Event {
    Arrive { start: i64, end: i64, sample: Option<Sample> },
    Start,
    Leave { arrived: i64, load_time_before: Load, sample: Option<Sample> },
    Refuse(Sample),
}

struct Sample {
    model: Arc<str>,
    verdict: Verdict,
    count: u64,
}

impl CapacityBuilder {
    pub fn new(upstream: Arc<str>, period: Range<i64>) -> CapacityBuilder {
        CapacityBuilder {
            upstream,
            period,
            events: EventQueue::default(),
            now: 0,
            load: Load::default(),
            load_time: Load::default(),
            recent_load_time: 0.0,
            models: BTreeMap::new(),
        }
    }

    /// A request adds to the load even if its model has no objective.
    pub fn add(&mut self, receipt: &Receipt, objectives: &Objectives) {
        self.advance_to(receipt.started_at.unix_us());
        for stay in stays(receipt).into_iter().filter(|stay| *stay.upstream == self.upstream) {
            let slo = objectives.get(stay.model).filter(|_| self.period.contains(&stay.queued));
            let verdict = slo.and_then(|slo| match stay.superseded {
                None => slo.judge(receipt),
                Some(attempt) => {
                    // The request was sent to this upstream again, in another form or on another connection.
                    let is_resent = receipt.upstream == self.upstream;
                    let is_failure = attempt
                        .error
                        .as_deref()
                        .is_some_and(|code| !is_no_fault_of_the_service(code));
                    (is_failure && !is_resent).then_some(Verdict::Failed)
                }
            });
            // Refusals are counted apart, since most of them have no receipt.
            let verdict = verdict.filter(|verdict| *verdict != Verdict::Refused);
            let sample =
                verdict.map(|verdict| Sample { model: stay.model.clone(), verdict, count: 1 });
            self.events
                .push(stay.queued, Event::Arrive { start: stay.start, end: stay.end, sample });
        }
    }

    /// Adds a request that has not ended to the load.
    pub fn add_running(&mut self, queued: i64, start: i64) {
        let end = self.period.end;
        self.events.push(queued, Event::Arrive { start: start.min(end), end, sample: None });
    }

    /// Adds requests that the upstream had no room for. They come before any receipt.
    pub fn add_refusals(&mut self, model: Arc<str>, at: i64, count: u64) {
        self.events.push(at, Event::Refuse(Sample { model, verdict: Verdict::Refused, count }));
    }

    /// A report for each of `models`.
    pub fn finish(mut self, models: &[Arc<str>], objectives: &Objectives) -> Vec<Capacity> {
        self.advance_to(i64::MAX);
        let recent = self.recent();
        let recent_concurrency =
            rounded(self.recent_load_time / (recent.end - recent.start).max(1) as f64);
        let report = |model: &Arc<str>| {
            let levels = self.models.remove(model).unwrap_or_default().into_values().collect();
            Capacity::new(
                model.clone(),
                self.upstream.clone(),
                objectives.get(model).copied(),
                levels,
                recent_concurrency,
            )
        };
        models.iter().map(report).collect()
    }

    fn recent(&self) -> Range<i64> {
        self.period.start.max(self.period.end - RECENT_US)..self.period.end
    }

    fn advance_to(&mut self, until: i64) {
        while let Some((at, event)) = self.events.pop(until) {
            self.pass_time(at);
            match event {
                Event::Arrive { start, end, sample } => {
                    self.load.offered += 1.0;
                    self.events.push(start.max(at), Event::Start);
                    let leave =
                        Event::Leave { arrived: at, load_time_before: self.load_time, sample };
                    self.events.push(end.max(at), leave);
                }
                Event::Start => self.load.running += 1.0,
                Event::Leave { arrived, load_time_before, sample } => {
                    let length = (at - arrived) as f64;
                    let mean = Load {
                        offered: (self.load_time.offered - load_time_before.offered) / length,
                        running: (self.load_time.running - load_time_before.running) / length,
                    };
                    if let Some(sample) = sample {
                        self.count(sample, if at > arrived { mean } else { self.load });
                    }
                    self.load.offered -= 1.0;
                    self.load.running -= 1.0;
                }
                Event::Refuse(sample) => {
                    self.count(sample, Load { offered: self.load.offered + 1.0, ..self.load })
                }
            }
        }
    }

    fn pass_time(&mut self, until: i64) {
        let recent = self.recent();
        let passed = (until - self.now).max(0) as f64;
        self.load_time.offered += self.load.offered * passed;
        self.load_time.running += self.load.running * passed;
        self.recent_load_time +=
            self.load.offered * (until.min(recent.end) - self.now.max(recent.start)).max(0) as f64;
        self.now = self.now.max(until);
    }

    fn count(&mut self, Sample { model, verdict, count }: Sample, load: Load) {
        let (concurrency, up_to) = level_of((load.offered.round() as u32).max(1));
        let levels = self.models.entry(model).or_default();
        let level =
            levels.entry(concurrency).or_insert(Level { concurrency, up_to, ..Level::default() });
        level.requests += count;
        *match verdict {
            Verdict::Met => &mut level.met,
            Verdict::Slow => &mut level.slow,
            Verdict::Failed => &mut level.failed,
            Verdict::Abandoned => &mut level.abandoned,
            Verdict::Refused => &mut level.refused,
        } += count;
        if verdict == Verdict::Met {
            level.running += load.running;
        }
    }
}

impl Capacity {
    /// Withdraws all that was inferred. What was counted stays.
    pub fn make_unknown(&mut self, reason: String) {
        self.levels.clear();
        self.holds_at = None;
        self.breaks_at = None;
        self.headroom = None;
        self.concurrency = None;
        self.unknown = Some(reason);
    }

    fn new(
        model: Arc<str>,
        upstream: Arc<str>,
        slo: Option<Slo>,
        mut levels: Vec<Level>,
        recent_concurrency: f64,
    ) -> Capacity {
        for level in &mut levels {
            level.goodput = goodput(std::slice::from_ref(level));
        }
        let target = slo.map_or(Slo::DEFAULT_TARGET, |slo| slo.target);
        let holding = highest_holding(&levels, target);
        let above = &levels[holding.map_or(0, |position| position + 1)..];
        let has_broken = (1..=above.len())
            .any(|count| goodput(&above[..count]).is_some_and(|share| share < target));
        let is_missed = |level: &&Level| (level.met as f64) < target * level.requests as f64;
        let breaks_at =
            above.iter().find(is_missed).filter(|_| has_broken).map(|level| level.concurrency);
        let holding = holding.map(|position| &levels[position]);
        let limit = holding.filter(|_| breaks_at.is_some());
        let requests = levels.iter().map(|level| level.requests).sum();
        let unknown = match (holding, breaks_at) {
            _ if slo.is_none() => Some("The model has no `slo`.".into()),
            (Some(_), Some(_)) => None,
            (Some(level), None) => Some(format!(
                "Traffic has never reached a load at which it breaks. It holds at {}, and no higher concurrency has had {MIN_SAMPLES} requests.",
                level.concurrency
            )),
            (None, Some(_)) => Some(format!(
                "No concurrency with {MIN_SAMPLES} requests has met the target, so none can be advised."
            )),
            (None, None) => Some(format!(
                "There are too few samples: of {requests} requests, no {MIN_SAMPLES} ran at one concurrency."
            )),
        };
        Capacity {
            model,
            upstream,
            slo,
            requests,
            goodput: goodput(&levels),
            holds_at: holding.map(|level| level.concurrency),
            breaks_at,
            recent_concurrency,
            headroom: limit.map(|level| rounded(f64::from(level.concurrency) - recent_concurrency)),
            // Some of that level's requests may have waited, and the engine is not known to run so many well.
            concurrency: limit
                .map(|level| ((level.running / level.met as f64).round() as u32).max(1)),
            unknown,
            levels,
        }
    }
}

/// The position of the highest level that meets the target. The levels since the last such one must meet it together
/// with it, so that a few quick requests at a high load do not hide a break below them.
fn highest_holding(levels: &[Level], target: f64) -> Option<usize> {
    let mut holding: Option<usize> = None;
    for (position, level) in levels.iter().enumerate() {
        let since = &levels[holding.map_or(position, |last| last + 1)..=position];
        if level.goodput >= Some(target) && goodput(since) >= Some(target) {
            holding = Some(position);
        }
    }
    holding
}

fn goodput(levels: &[Level]) -> Option<f64> {
    let requests: u64 = levels.iter().map(|level| level.requests).sum();
    let met: u64 = levels.iter().map(|level| level.met).sum();
    share(met as f64, requests as f64).filter(|_| requests >= MIN_SAMPLES)
}
