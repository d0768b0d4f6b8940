//! When an engine last lost its cache, by restarting or by loading a model again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tacho_core::api::dialect::ContextSource;
use tacho_core::meter::time::Timestamp;
use tacho_core::observe::counters::ProcessFacts;
use tacho_store::wall_clock;

use super::Upstream;

/// The end of a reply waits for the engine's answer, so it is not waited for long.
const TIMEOUT: Duration = Duration::from_millis(250);

const MAX_LOADS: usize = 64;
const MAX_FORMER_IDENTITIES: usize = 16;

#[derive(Default)]
pub(super) struct Restarts {
    state: Mutex<State>,
    /// Held while the engine is asked, so that many requests share one question.
    asking: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// What tells the engine's process from any other, and when that was last read.
    identity: Option<(String, Timestamp)>,
    former_identities: Vec<String>,
    /// Set once an identity has come back. Several engines then stand behind the URL, and a change is no restart.
    is_several_engines: bool,
    restarted_at: Option<Timestamp>,
    /// When it last refused a connection, or a counter of its fell. That counts only for an engine with no identity.
    suspected_at: Option<Timestamp>,
    asked_at: Option<Timestamp>,
    /// The models that were lately loaded on demand, oldest first.
    loads: VecDeque<(Arc<str>, Timestamp)>,
}

impl Restarts {
    pub fn just_started() -> Restarts {
        let state = State { restarted_at: Some(wall_clock::now()), ..State::default() };
        Restarts { state: state.into(), ..Restarts::default() }
    }

    pub fn suspect(&self) {
        self.state.lock().suspected_at = Some(wall_clock::now());
    }

    pub fn note_metrics(&self, facts: &ProcessFacts) {
        if let Some(seconds) = facts.start_time {
            self.note_identity(
                seconds.to_string(),
                Some(Timestamp::from_unix_us((seconds * 1e6) as i64)),
            );
        }
    }

    /// llama.cpp draws its `media_marker` at random when it starts.
    pub fn note_props(&self, props: &Value) {
        if let Some(marker) = props["media_marker"].as_str() {
            self.note_identity(marker.chars().take(64).collect(), None);
        }
    }

    fn note_identity(&self, identity: String, claimed_start: Option<Timestamp>) {
        let now = wall_clock::now();
        let mut state = self.state.lock();
        match state.identity.replace((identity.clone(), now)) {
            // Turns in Valkey may be older than this replica.
            None => {
                state.restarted_at = state.restarted_at.max(claimed_start.filter(|at| *at < now))
            }
            Some((earlier, _)) if earlier == identity => {}
            Some((earlier, read_at)) => {
                // The restart lies between the two readings. A late time would blame it for the evictions that followed.
                let mut hints = [claimed_start, state.suspected_at].into_iter().flatten();
                state.restarted_at = hints.find(|at| (read_at..now).contains(at)).or(Some(now));
                state.is_several_engines |= state.former_identities.contains(&identity);
                state.former_identities.truncate(MAX_FORMER_IDENTITIES - 1);
                state.former_identities.insert(0, earlier);
            }
        }
    }
}

impl Upstream {
    /// Notes that a request which was sent at `at` made the engine load `model`.
    pub fn note_load(&self, model: &Arc<str>, at: Timestamp) {
        let loads = &mut self.restarts.state.lock().loads;
        if loads.len() == MAX_LOADS {
            loads.pop_front();
        }
        loads.push_back((model.clone(), at));
    }

    /// As far as is known, without asking the engine.
    pub fn has_restarted_since(&self, model: &str, since: Timestamp) -> bool {
        let state = self.restarts.state.lock();
        let suspected_at = state.suspected_at.filter(|_| state.identity.is_none());
        let loaded_at = match &self.builtin {
            Some(builtin) => builtin.loaded_at(),
            None => state.loads.iter().rfind(|(loaded, _)| **loaded == *model).map(|(_, at)| *at),
        };
        [state.restarted_at.filter(|_| !state.is_several_engines), suspected_at, loaded_at]
            .into_iter()
            .flatten()
            .any(|at| at > since)
    }

    /// Reads the engine's identity again, unless that has been tried since `since`. A quick restart falls between two
    /// health checks, and would pass for an eviction.
    pub async fn look_for_restart(&self, since: Timestamp) {
        let ask = async {
            let _asking = self.restarts.asking.lock().await;
            {
                let mut state = self.restarts.state.lock();
                if self.is_in_process() || state.identity.is_none() || state.asked_at > Some(since)
                {
                    return;
                }
                state.asked_at = Some(wall_clock::now());
            }
            if self
                .known_dialect()
                .is_some_and(|dialect| dialect.context_source == ContextSource::Props)
            {
                self.restarts.note_props(&self.fetch_native("/props").await.unwrap_or_default());
            } else if let Ok(Some(metrics)) =
                self.fetch_bytes(self.config.endpoint.native_target("/metrics")).await
            {
                self.restarts.note_metrics(&ProcessFacts::read(
                    &String::from_utf8_lossy(&metrics.body),
                    None,
                ));
            }
        };
        let _ = tokio::time::timeout(TIMEOUT, ask).await;
    }
}
