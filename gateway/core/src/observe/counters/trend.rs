//! What successive readings show: restarts, rates, and tokens that the ledger does not have.

use std::collections::VecDeque;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Serialize;

use super::Figures;
use crate::meter::time::{Timestamp, rounded};

const MAX_POINTS: usize = 120;

#[derive(Default)]
pub struct Trend {
    pub latest: Option<Figures>,
    pub restarts: u32,
    pub history: VecDeque<TrendPoint>,
    pub comparison: Option<Comparison>,
    read_at: Option<Instant>,
    /// Whether the next reading sums other models than the latest did, so that the two cannot be compared.
    pub has_other_models: bool,
    /// When the engine's count was first read, and what the ledger had just before.
    origin: Option<(Timestamp, u64)>,
    /// Since the origin, across restarts.
    generated: u64,
    /// What the ledger has and the engine never counted, as llama.cpp does not after a hang-up.
    uncounted: u64,
    /// What the ledger had when the latest reading was asked for, and when the one before it was.
    metered_at_latest: Option<u64>,
    metered_at_previous: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[schemars(rename = "Moment")]
pub struct TrendPoint {
    pub at: Timestamp,
    pub running: Option<u64>,
    pub waiting: Option<u64>,
    pub kv_usage: Option<f64>,
    /// The rate of the whole server, since the reading before.
    pub output_tokens_per_second: Option<f64>,
    pub unmetered_output_tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Comparison {
    pub since: Timestamp,
    pub until: Timestamp,
    pub engine_output_tokens: u64,
    /// This count includes requests that ended while those that ran at `until` were awaited.
    pub ledger_output_tokens: u64,
    /// At least so many were generated for others than this gateway.
    pub unmetered_output_tokens: u64,
}

impl Trend {
    /// `metered` is what the ledger had from this engine before the reading was asked for.
    pub fn add(&mut self, figures: Figures, metered: u64, at: Timestamp, now: Instant) {
        let counters =
            |figures: &Figures| [figures.output_tokens, figures.input_tokens, figures.requests];
        let is_comparable = !std::mem::take(&mut self.has_other_models);
        let before =
            self.latest.as_ref().filter(|_| is_comparable).map(counters).unwrap_or_default();
        let has_fallen = |(before, now): (&Option<u64>, Option<u64>)| {
            before.is_some_and(|earlier| now.unwrap_or(0) < earlier)
        };
        let is_reset = before.iter().zip(counters(&figures)).any(has_fallen);
        self.restarts = self.restarts.saturating_add(is_reset.into());

        // Nothing is known of what was generated across a restart, so nothing is claimed.
        let both = figures.output_tokens.zip(before[0]).filter(|_| !is_reset);
        let added = both.map(|(now, before)| now - before);
        self.generated = self.generated.saturating_add(added.unwrap_or(0));
        self.origin = self.origin.or(figures.output_tokens.map(|_| (at, metered)));

        let seconds = self.read_at.replace(now).map(|before| (now - before).as_secs_f64());
        let rate = added.zip(seconds).map(|(tokens, seconds)| tokens as f64 / seconds);
        if self.history.len() == MAX_POINTS {
            self.history.pop_front();
        }
        self.history.push_back(TrendPoint {
            at,
            running: figures.running,
            waiting: figures.waiting,
            kv_usage: figures.kv_usage,
            output_tokens_per_second: rate.filter(|rate| rate.is_finite()).map(rounded),
            unmetered_output_tokens: self
                .comparison
                .map(|comparison| comparison.unmetered_output_tokens),
        });
        self.latest = Some(figures);
        self.metered_at_previous = self.metered_at_latest.replace(metered);
    }

    /// Notes that no request ran at the latest reading. If none has ended since the one before either, an engine that
    /// is still behind the ledger will stay so, and the gap would hide as many tokens from others.
    pub fn note_quiet(&mut self, metered: u64) {
        if let Some(now) = self.comparison.filter(|_| self.metered_at_previous == Some(metered)) {
            let accounted = now.ledger_output_tokens.saturating_add(now.unmetered_output_tokens);
            self.uncounted = accounted.saturating_sub(now.engine_output_tokens);
        }
    }

    /// What the engine has generated since it was first read.
    pub fn generated(&self) -> u64 {
        self.generated
    }

    /// `generated` is as of `until`. `metered` must be from when every request that ran then had ended.
    pub fn compare(&mut self, generated: u64, until: Timestamp, metered: u64) {
        let Some((since, metered_before)) = self.origin else { return };
        let metered = metered.saturating_sub(metered_before);
        // Each difference is a lower bound of something that only grows.
        let known = self.comparison.map_or(0, |comparison| comparison.unmetered_output_tokens);
        self.comparison = Some(Comparison {
            since,
            until,
            engine_output_tokens: generated,
            ledger_output_tokens: metered,
            unmetered_output_tokens: generated
                .saturating_add(self.uncounted)
                .saturating_sub(metered)
                .max(known),
        });
    }
}
