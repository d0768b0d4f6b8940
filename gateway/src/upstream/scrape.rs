//! Reads an engine's `/metrics`, which takes nothing from its GPU.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::StatusCode;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::api::dialect::{CacheBlocks, ContextSource, Dialect};
use tacho_core::meter::time::Timestamp;
use tacho_core::observe::counters::{
    Comparison, Figures, OutputCheck, OutputHistory, ProcessFacts, Trend, TrendPoint,
};
use tacho_store::wall_clock;

use super::Upstream;
use super::builtin::Builtin;
use super::fetch::{Fetched, query_value};
use crate::clock;
use crate::config::BaseUrl;

/// An engine that has no metrics may yet be restarted with them.
const INTERVAL_WITHOUT_METRICS: Duration = Duration::from_secs(60);

/// An engine that scraping keeps awake is read less and less often once so many readings have found it idle, until
/// the pause is long enough for it to fall asleep.
const IDLE_READINGS_BEFORE_BACKOFF: u32 = 3;
const LONGEST_IDLE_PAUSE: Duration = Duration::from_secs(4 * 3_600);

/// The router keeps four loaded by default.
const MAX_ROUTED_MODELS: usize = 16;

const NO_MODEL: &str = "It has no model loaded.";

#[derive(Default)]
pub(super) struct Scraper {
    /// A reading puts a new one in its place, and so can tell when the requests before it have ended.
    token_tally: ArcSwap<TokenTally>,
    /// How many requests have been sent to the engine.
    requests: AtomicU64,
    state: Mutex<State>,
}

/// A running request's part in its engine's counters. It is held until the request is recorded.
#[derive(Default)]
pub struct TokenTally {
    metered: Arc<AtomicU64>,
}

#[derive(Default)]
struct State {
    trend: Trend,
    process: ProcessFacts,
    output_history: OutputHistory,
    error: Option<String>,
    /// Whose figures were last asked for: the models behind a router, or one load of a built-in model.
    routed: Vec<String>,
    /// A reading that waits for the requests that ran when it was taken.
    pending: Option<(u64, Timestamp, Weak<TokenTally>)>,
}

/// What the engine says of itself. It describes the whole server, and never a request.
#[derive(Serialize, JsonSchema)]
pub struct EngineTelemetry {
    /// When `/metrics` was last read. Null if it never has been.
    at: Option<Timestamp>,
    /// Why the latest reading failed.
    error: Option<String>,
    /// How often its counters were seen to start again.
    restarts: u32,
    slots: Option<u32>,
    context: Option<u64>,
    #[serde(flatten)]
    figures: Figures,
    pub comparison: Option<Comparison>,
    /// The latest 120 readings, oldest first.
    history: Vec<TrendPoint>,
}

impl TokenTally {
    pub fn settle(&self, output_tokens: Option<u64>) {
        self.metered.fetch_add(output_tokens.unwrap_or(0), Ordering::Release);
    }
}

impl Scraper {
    fn metered(&self) -> u64 {
        self.token_tally.load().metered.load(Ordering::Acquire)
    }

    /// Tells whether a counter has started again.
    fn add_reading(&self, figures: Figures, process: ProcessFacts, metered_before: u64) -> bool {
        let mut state = self.state.lock();
        let at = wall_clock::now();
        state.error = None;
        state.process = process;
        let restarts_before = state.trend.restarts;
        state.trend.add(figures, metered_before, at, clock::now());
        self.compare_if_due(&mut state);
        if state.pending.is_none() {
            let next = TokenTally { metered: self.token_tally.load().metered.clone() };
            let running = Arc::downgrade(&self.token_tally.swap(next.into()));
            state.pending = Some((state.trend.generated(), at, running));
            self.compare_if_due(&mut state);
            if state.pending.is_none() {
                state.trend.note_quiet(self.metered());
            }
        }
        state.trend.restarts > restarts_before
    }

    fn note_routed(&self, models: &[String]) {
        let mut state = self.state.lock();
        state.trend.has_other_models |= state.routed != models;
        state.routed = models.into();
    }

    fn compare_if_due(&self, state: &mut State) {
        if let Some((generated, at, _)) =
            state.pending.take_if(|(_, _, running)| running.strong_count() == 0)
        {
            state.trend.compare(generated, at, self.metered());
            state.output_history.add(at, generated);
        }
    }
}

impl Upstream {
    pub fn token_tally(&self) -> Arc<TokenTally> {
        self.scraper.requests.fetch_add(1, Ordering::Relaxed);
        self.scraper.token_tally.load_full()
    }

    /// As the engine tells them, or else as its kind has them. `None` if its prefix cache is off.
    pub fn cache_blocks(&self, dialect: &Dialect) -> Option<CacheBlocks> {
        let process = self.scraper.state.lock().process;
        let tokens = process.cache_block_tokens.unwrap_or(dialect.cache_blocks.tokens);
        (!process.is_cache_off).then_some(CacheBlocks { tokens, ..dialect.cache_blocks })
    }

    /// What its engine counted within `period`, to be set against receipts. `None` if it was not read then.
    pub fn output_check(&self, period: &Range<Timestamp>) -> Option<OutputCheck> {
        self.scraper.state.lock().output_history.check(period)
    }

    /// `None` if it has told nothing.
    pub fn telemetry(&self) -> Option<EngineTelemetry> {
        let State { trend, error, .. } = &*self.scraper.state.lock();
        let slots = self.slots();
        (trend.latest.is_some() || slots.is_some()).then(|| EngineTelemetry {
            at: trend.history.back().map(|point| point.at),
            error: error.clone(),
            restarts: trend.restarts,
            slots,
            context: self.listed_models().first().and_then(|model| self.context_of(&model.id)),
            figures: trend.latest.clone().unwrap_or_default(),
            comparison: trend.comparison,
            history: trend.history.clone().into(),
        })
    }

    /// Reads the engine's metrics at intervals, and never returns.
    pub(super) async fn keep_scraping(&self, interval: Duration) {
        let mut idle_readings: u32 = 0;
        let mut last_activity = None;
        loop {
            let is_absent = self.is_scraped()
                && !self.scrape().await
                && self.scraper.state.lock().trend.latest.is_none();
            let pause =
                if is_absent { (interval * 12).min(INTERVAL_WITHOUT_METRICS) } else { interval };
            tokio::time::sleep(pause.max(interval)).await;

            let activity = self.activity();
            let is_idle =
                activity.is_some() && std::mem::replace(&mut last_activity, activity) == activity;
            idle_readings =
                if is_idle && self.is_woken_by_scraping() { idle_readings + 1 } else { 0 };
            let doublings = idle_readings.saturating_sub(IDLE_READINGS_BEFORE_BACKOFF).min(20);
            let until = clock::now() + (interval * ((1 << doublings) - 1)).min(LONGEST_IDLE_PAUSE);
            while clock::now() < until && self.activity() == activity {
                tokio::time::sleep(interval).await;
            }
        }
    }

    /// Figures that stay the same while the engine is idle. `None` while it has a request, or gives no readings.
    fn activity(&self) -> Option<(u64, u64)> {
        let state = self.scraper.state.lock();
        let is_read = state.error.is_none() && state.trend.latest.is_some();
        let activity = (self.scraper.requests.load(Ordering::Relaxed), state.trend.generated());
        drop(state);
        (is_read && self.view().in_flight == 0).then_some(activity)
    }

    /// llama.cpp's router has metrics only for one named model at a time, so those of its loaded models are
    /// joined. If it has none loaded, the status is 204.
    async fn fetch_metrics(&self) -> Option<Fetched<Vec<u8>>> {
        let target = self.config.endpoint.native_target("/metrics");
        let mut all = self.fetch_bytes(target.clone()).await.ok()??;
        let is_router = self
            .known_dialect()
            .is_some_and(|dialect| dialect.context_source == ContextSource::Props);
        if all.status != StatusCode::BAD_REQUEST || !is_router {
            return Some(all);
        }
        // Models are loaded on demand, so the list of the last discovery may be out of date.
        let (_, models) = self.list_models().await.ok()?;
        let loaded = models.into_iter().filter(|model| model.is_loaded != Some(false));
        let loaded = loaded.take(MAX_ROUTED_MODELS).map(|model| model.id).collect::<Vec<_>>();
        self.scraper.note_routed(&loaded);
        all.status = if loaded.is_empty() { StatusCode::NO_CONTENT } else { StatusCode::OK };
        all.body.clear();
        for model in &loaded {
            // Without `autoload=false`, asking would load a model that has just been unloaded.
            let parameters = format!("model={}&autoload=false", query_value(model));
            let one =
                self.fetch_bytes(BaseUrl::with_parameters(&target, &parameters)).await.ok()??;
            if !one.status.is_success() {
                // A sum with one model missing would look like a restart.
                return Some(one);
            }
            all.body.extend(one.body.into_iter().chain([b'\n']));
        }
        Some(all)
    }

    /// False if it answered that it has none.
    async fn scrape(&self) -> bool {
        let fail = |cause: String| self.scraper.state.lock().error = Some(cause);
        let is_known =
            self.last_discovered().is_some_and(|discovered| !discovered.is_inconclusive());
        if self.is_down() || (self.needs_discovery() && !is_known) {
            fail("It is not answering.".into());
            return true;
        }
        if self.discovery.may_sleep() && self.is_asleep().await == Some(true) {
            fail("It is asleep, and reading its metrics would wake it.".into());
            return true;
        }
        // The exposition of an engine in this process has the figures of all of them, under a number for each load.
        let own = match self.builtin.as_ref().map(Builtin::engine) {
            Some(None) => {
                fail(NO_MODEL.into());
                return true;
            }
            engine => engine.flatten().map(|engine| engine.number.to_string()),
        };
        if own.is_some() {
            self.scraper.note_routed(own.as_slice());
        }
        let metered_before = self.scraper.metered();
        let Some(fetched) = self.fetch_metrics().await else {
            fail("It gave no answer at /metrics.".into());
            return true;
        };
        if fetched.body.is_empty() && fetched.status == StatusCode::NO_CONTENT {
            fail(NO_MODEL.into());
            return true;
        }
        let text = String::from_utf8_lossy(&fetched.body);
        let Some(figures) =
            Figures::read(&text, own.as_deref()).filter(|_| fetched.status.is_success())
        else {
            let flag = self.known_dialect().and_then(|dialect| dialect.metrics_flag);
            let remedy = flag.map(|flag| format!(" Start it with {flag}.")).unwrap_or_default();
            fail(format!(
                "Its /metrics answered {}, with no figures.{remedy}",
                fetched.status.as_u16()
            ));
            return false;
        };
        let process = ProcessFacts::read(&text, own.as_deref());
        self.restarts.note_metrics(&process);
        if self.scraper.add_reading(figures, process, metered_before) {
            self.restarts.suspect();
        }
        true
    }
}
