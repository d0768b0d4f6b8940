//! Whether a model of the built-in engine is in memory, and who is using it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use tacho_core::meter::time::Timestamp;
use tacho_engine::{Engine, Settings};
use tacho_store::wall_clock;
use tokio::sync::Notify;

/// After a load has failed, requests get its error for this long. The time doubles with each failure in a row.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 6;

const STOP_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// It outlives a reload that leaves its settings as they were.
pub(super) struct BuiltinModel {
    pub name: String,
    pub settings: Settings,
    /// Whether its weights were on this machine when it was checked.
    was_downloaded: bool,
    state: Mutex<State>,
    /// Wakes the requests that wait for a load or an unload to end.
    settled: Notify,
}

struct State {
    phase: Phase,
    /// Its entry in `/v1/models`, from its headers or its latest load.
    entry: Value,
    leases: usize,
    last_used: Instant,
    loaded_at: Option<Timestamp>,
    failures_in_a_row: u32,
}

enum Phase {
    Unloaded,
    Loading,
    Loaded(Arc<Engine>),
    Unloading,
    Failed(LoadFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ModelState {
    Unloaded,
    Loading,
    Loaded,
    Unloading,
    /// Its latest load failed.
    Failed,
}

#[derive(Clone)]
pub(super) struct LoadFailure {
    pub cause: String,
    pub retry_at: Instant,
}

/// Keeps a model from being unloaded. A request takes one before it waits for the load.
pub struct Lease(Arc<BuiltinModel>);

/// An engine that has been taken out of service, and still has its memory.
pub(super) struct Unloading {
    model: Arc<BuiltinModel>,
    engine: Arc<Engine>,
}

impl BuiltinModel {
    pub fn new(settings: Settings, entry: Value, was_downloaded: bool) -> Arc<BuiltinModel> {
        Arc::new(BuiltinModel {
            name: entry["id"].as_str().unwrap_or_default().into(),
            settings,
            was_downloaded,
            state: Mutex::new(State {
                phase: Phase::Unloaded,
                entry,
                leases: 0,
                last_used: Instant::now(),
                loaded_at: None,
                failures_in_a_row: 0,
            }),
            settled: Notify::new(),
        })
    }

    pub fn engine(&self) -> Option<Arc<Engine>> {
        match &self.state.lock().phase {
            Phase::Loaded(engine) => Some(engine.clone()),
            _ => None,
        }
    }

    pub fn state(&self) -> ModelState {
        match self.state.lock().phase {
            Phase::Unloaded => ModelState::Unloaded,
            Phase::Loading => ModelState::Loading,
            Phase::Loaded(_) => ModelState::Loaded,
            Phase::Unloading => ModelState::Unloading,
            Phase::Failed(_) => ModelState::Failed,
        }
    }

    pub fn entry(&self) -> Value {
        self.state.lock().entry.clone()
    }

    pub fn loaded_at(&self) -> Option<Timestamp> {
        self.state.lock().loaded_at
    }

    pub fn is_downloaded(&self) -> bool {
        self.was_downloaded || self.loaded_at().is_some()
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.state.lock().leases += 1;
        Lease(self.clone())
    }

    /// Waits until it is loaded. If no load is under way it calls `start_load`, which must lead to
    /// [`BuiltinModel::finish_load`] or [`BuiltinModel::abandon_load_if_unwanted`].
    pub async fn wait_until_loaded(&self, start_load: impl Fn()) -> Result<(), LoadFailure> {
        loop {
            // Made before the phase is read, so that no change falls between the two.
            let settled = self.settled.notified();
            let must_start = {
                let phase = &mut self.state.lock().phase;
                match phase {
                    Phase::Loaded(_) => return Ok(()),
                    Phase::Failed(failure) if Instant::now() < failure.retry_at => {
                        return Err(failure.clone());
                    }
                    Phase::Loading | Phase::Unloading => false,
                    Phase::Unloaded | Phase::Failed(_) => {
                        *phase = Phase::Loading;
                        true
                    }
                }
            };
            if must_start {
                start_load();
            }
            settled.await;
        }
    }

    pub fn finish_load(&self, result: Result<Arc<Engine>, String>) {
        let mut state = self.state.lock();
        match result {
            Ok(engine) => {
                state.entry = engine.entry();
                state.phase = Phase::Loaded(engine);
                state.last_used = Instant::now();
                state.loaded_at = Some(wall_clock::now());
                state.failures_in_a_row = 0;
            }
            Err(cause) => {
                let backoff = FIRST_BACKOFF * (1 << state.failures_in_a_row.min(MAX_DOUBLINGS));
                state.phase =
                    Phase::Failed(LoadFailure { cause, retry_at: Instant::now() + backoff });
                state.failures_in_a_row = state.failures_in_a_row.saturating_add(1);
            }
        }
        self.settled.notify_waiters();
    }

    /// Ends the load if every request that waited for it has left, and tells whether it did.
    pub fn abandon_load_if_unwanted(&self) -> bool {
        let mut state = self.state.lock();
        if state.leases == 0 {
            state.phase = Phase::Unloaded;
        }
        state.leases == 0
    }

    /// When its last request ended, if it is loaded and may be unloaded.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.idle_engine().map(|_| state.last_used)
    }

    /// Takes its engine out of service, if that has been idle for at least `idle_for`.
    pub fn begin_unload(self: &Arc<Self>, idle_for: Duration) -> Option<Unloading> {
        let mut state = self.state.lock();
        let engine = state.idle_engine().filter(|_| state.last_used.elapsed() >= idle_for)?.clone();
        state.phase = Phase::Unloading;
        Some(Unloading { model: self.clone(), engine })
    }

    pub fn finish_unload(&self) {
        self.state.lock().phase = Phase::Unloaded;
        self.settled.notify_waiters();
    }
}

impl State {
    /// An engine that has failed is never unloaded, so that `/readyz` goes on asking for a restart.
    fn idle_engine(&self) -> Option<&Arc<Engine>> {
        match &self.phase {
            Phase::Loaded(engine) if self.leases == 0 && engine.failure().is_none() => Some(engine),
            _ => None,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.leases -= 1;
        state.last_used = Instant::now();
    }
}

impl Unloading {
    /// Blocks until the engine's threads have ended, and the system has its memory back.
    pub fn finish(self) {
        let mut shared = self.engine;
        // A health check, or what is left of a cancelled request, may hold the engine for a moment more.
        let engine = loop {
            match Arc::try_unwrap(shared) {
                Ok(engine) => break engine,
                Err(still_shared) => shared = still_shared,
            }
            std::thread::sleep(STOP_POLL_INTERVAL);
        };
        engine.stop();
        mimalloc::collect(true);
        self.model.finish_unload();
    }
}
