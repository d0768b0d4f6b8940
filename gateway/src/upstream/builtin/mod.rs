//! An upstream whose engine runs in this process.
//!
//! A lone model is loaded at the start, and stays. With several, or with `unload_after`, a model is loaded by its
//! first request, and unloaded when it has been idle for that long or another needs its memory.

mod loader;
mod model;
mod pipe;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::time::Timestamp;
use tacho_engine::{Engine, LoadError, Settings};

pub use self::loader::Loader;
use self::model::BuiltinModel;
pub use self::model::{Lease, ModelState};
use super::Upstream;
use crate::config::BaseUrl;
use crate::net::Connector;

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Builtin {
    model: Arc<BuiltinModel>,
    loader: Arc<Loader>,
    /// Set for a model that stays in memory.
    _lease: Option<Lease>,
}

impl Builtin {
    /// Blocks until the model is loaded if it `stays_loaded`, and otherwise until it is checked. `former` had the
    /// same settings before a reload.
    pub fn new(
        settings: &Settings,
        stays_loaded: bool,
        former: Option<&Builtin>,
        loader: &Arc<Loader>,
    ) -> Result<Builtin, LoadError> {
        let with_model = |model: Arc<BuiltinModel>| Builtin {
            _lease: stays_loaded.then(|| model.lease()),
            model,
            loader: loader.clone(),
        };
        Ok(match former.map(|former| with_model(former.model.clone())) {
            Some(kept) if !stays_loaded || kept.engine().is_some() => kept,
            _ if stays_loaded => with_model(loader.add_loaded(settings)?),
            _ => with_model(loader.add_unloaded(settings)?),
        })
    }

    pub fn connector(&self, endpoint: &BaseUrl) -> Connector {
        let model = self.model.clone();
        Connector::in_memory(endpoint.origin(), move || Ok(pipe::connect(model.clone())))
    }

    /// `None` while its model is not loaded.
    pub fn engine(&self) -> Option<Arc<Engine>> {
        self.model.engine()
    }

    pub fn loaded_at(&self) -> Option<Timestamp> {
        self.model.loaded_at()
    }
}

impl Upstream {
    /// Whether its engine runs in this process, so that each replica of a cluster has one of its own.
    pub fn is_in_process(&self) -> bool {
        self.builtin.is_some()
    }

    /// `None` unless its engine runs in this process.
    pub fn model_state(&self) -> Option<ModelState> {
        self.builtin.as_ref().map(|builtin| builtin.model.state())
    }

    /// False unless its engine runs in this process.
    pub fn has_model_loaded(&self) -> bool {
        self.model_state() == Some(ModelState::Loaded)
    }

    /// What its engine has loaded or will load, if that runs in this process.
    pub fn describe_model(&self) -> Option<String> {
        let model = &self.builtin.as_ref()?.model;
        Some(match model.engine() {
            Some(engine) => engine.summary.to_string(),
            None => format!("{}, loaded on first use", model.name),
        })
    }

    /// An engine in this process whose GPU or scheduler has failed is of no use again, so only a restart helps.
    pub fn require_working_engine(&self) -> Result<(), ApiError> {
        match self.builtin.as_ref().and_then(Builtin::engine) {
            Some(engine) if engine.failure().is_some() => Err(self.error(
                Code::DeviceFailed,
                format_args!("has failed, as the log explains, and the gateway must be restarted"),
            )),
            _ => Ok(()),
        }
    }

    /// Keeps its model in memory once that is loaded. `None` unless its engine runs in this process.
    pub fn lease(&self) -> Option<Lease> {
        self.builtin.as_ref().map(|builtin| builtin.model.lease())
    }

    /// Loads its model if need be, and keeps that in memory for as long as the lease is held. The wait has the
    /// length of `timeouts.first_token` to itself.
    pub async fn load_model(&self) -> Result<Option<Lease>, ApiError> {
        let Some(Builtin { model, loader, .. }) = &self.builtin else { return Ok(None) };
        let lease = model.lease();
        let loaded = model.wait_until_loaded(|| loader.start_load(model));
        let (name, limit) = (&model.name, self.config.timeouts.first_token);
        let (problem, wait) = match tokio::time::timeout(limit, loaded).await {
            Ok(Ok(())) => {
                // The context depends on the memory that was free at the load.
                if self.context_of(name) != model.entry()["max_model_len"].as_u64() {
                    self.discover_soon();
                }
                return Ok(Some(lease));
            }
            Ok(Err(failure)) => (
                format!("cannot load {name}: {}", failure.cause),
                failure.retry_at.saturating_duration_since(Instant::now()),
            ),
            Err(_) => (
                format!(
                    "did not load {name} within {limit:?}: it is still being downloaded or read, or busy models have the memory that it needs"
                ),
                Duration::ZERO,
            ),
        };
        let retry_after = Some(wait.max(Duration::from_secs(1)));
        Err(ApiError { retry_after, ..self.error(Code::ModelNotLoaded, problem) })
    }

    /// Unloads its model whenever that has been idle for `unload_after`. It returns only if there is no such time.
    pub(super) async fn keep_unloading(&self) {
        let Some((Builtin { model, .. }, after)) =
            self.builtin.as_ref().zip(self.config.unload_after)
        else {
            return;
        };
        loop {
            tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
            let Some(unloading) = model.begin_unload(after) else { continue };
            tracing::info!("unloading {}, which has been idle for {after:?}", model.name);
            // A blocking task's thread would linger, and keep what the allocator has cached for it.
            let thread = std::thread::Builder::new().name("model-loader".into());
            if thread.spawn(|| unloading.finish()).is_err() {
                // The engine was dropped with the closure, which stops it too.
                model.finish_unload();
            }
        }
    }
}
