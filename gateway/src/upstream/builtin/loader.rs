//! Loads the models of this process, and unloads idle ones where memory is short.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tacho_engine::{Engine, LoadError, Metrics, Settings, Summary};

use super::model::{BuiltinModel, ModelState};

/// Other models are unloaded sooner than a model's default context is cut to less than this.
const LEAST_CONTEXT: usize = 8_192;

const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// There is one for the process, which outlives reloads.
#[derive(Default)]
pub struct Loader {
    pub metrics: Arc<Metrics>,
    models: Mutex<Vec<Weak<BuiltinModel>>>,
    /// Held from a look at the free memory until the model has taken its part, so that two loads do not count on
    /// the same memory.
    memory: Mutex<()>,
}

enum NotLoaded {
    /// Every request left while the load waited for memory.
    Abandoned,
    Failed(LoadError),
}

impl From<LoadError> for NotLoaded {
    fn from(cause: LoadError) -> NotLoaded {
        NotLoaded::Failed(cause)
    }
}

impl Loader {
    /// Blocks until the model is downloaded and loaded. It unloads nothing, since the reload that wants the model
    /// may yet be refused.
    pub(super) fn add_loaded(&self, settings: &Settings) -> Result<Arc<BuiltinModel>, LoadError> {
        let engine = Engine::start(settings, &self.metrics)?;
        let model = self.add(BuiltinModel::new(settings.clone(), engine.entry(), true));
        model.finish_load(Ok(engine));
        Ok(model)
    }

    /// Blocks until the model's headers are checked. A lack of memory is only a warning, since it may pass: in an
    /// upgrade, the old process still has its models.
    pub(super) fn add_unloaded(&self, settings: &Settings) -> Result<Arc<BuiltinModel>, LoadError> {
        let preview = tacho_engine::preview(settings)?;
        let model =
            self.add(BuiltinModel::new(settings.clone(), preview.entry, preview.is_downloaded));
        if let Err(cause) = preview.summary {
            tracing::warn!("{} would not fit now: {cause}", model.name);
        }
        Ok(model)
    }

    fn add(&self, model: Arc<BuiltinModel>) -> Arc<BuiltinModel> {
        let mut models = self.models.lock();
        models.retain(|known| known.strong_count() > 0);
        models.push(Arc::downgrade(&model));
        model
    }

    /// Loads it on a thread of its own, which goes on if the request that started it is cancelled.
    pub(super) fn start_load(self: &Arc<Self>, model: &Arc<BuiltinModel>) {
        let (loader, loading) = (self.clone(), model.clone());
        let thread = std::thread::Builder::new().name("model-loader".into());
        if let Err(cause) = thread.spawn(move || loader.load_and_report(&loading)) {
            model.finish_load(Err(format!("no thread can be started: {cause}")));
        }
    }

    fn load_and_report(&self, model: &BuiltinModel) {
        let (name, began) = (&model.name, Instant::now());
        let outcome = catch_unwind(AssertUnwindSafe(|| self.load(model)));
        // Reading a model leaves tens of megabytes freed, which the allocator would keep.
        mimalloc::collect(true);
        let cause = match outcome {
            Ok(Ok(summary)) => {
                return tracing::info!("{name} is loaded after {:.1?}: {summary}", began.elapsed());
            }
            Ok(Err(NotLoaded::Abandoned)) => return,
            Ok(Err(NotLoaded::Failed(cause))) => cause.to_string(),
            Err(_) => "the load panicked".into(),
        };
        tracing::error!("{name} cannot be loaded: {cause}");
        model.finish_load(Err(cause));
    }

    fn load(&self, model: &BuiltinModel) -> Result<Summary, NotLoaded> {
        if !model.is_downloaded() {
            // A model that cannot fit is refused before its download, which holds up no other model's load.
            self.with_room(model, |settings| tacho_engine::preview(settings)?.summary)?;
            tacho_engine::download(&model.settings)?;
        }
        self.with_room(model, |settings| {
            let engine = Engine::start(settings, &self.metrics)?;
            let summary = engine.summary.clone();
            // Done under the lock, so that the next load counts this model's caches.
            model.finish_load(Ok(engine));
            Ok(summary)
        })
    }

    /// Calls `attempt` until it no longer lacks memory, or no other model has any to give up.
    fn with_room<T>(
        &self,
        model: &BuiltinModel,
        attempt: impl Fn(&Settings) -> Result<T, LoadError>,
    ) -> Result<T, NotLoaded> {
        loop {
            let memory = self.memory.lock();
            let others = self.in_memory();
            if others.is_empty() {
                return Ok(attempt(&model.settings)?);
            }
            let engines = others.iter().filter_map(|other| other.engine());
            let settings = Settings {
                reserved_bytes: engines.map(|engine| engine.untouched_bytes()).sum(),
                least_context: LEAST_CONTEXT,
                ..model.settings.clone()
            };
            // A model that a reload has removed frees its memory only once nothing holds it.
            let others: Vec<_> = others.into_iter().map(|other| Arc::downgrade(&other)).collect();
            match attempt(&settings) {
                Err(cause) if cause.is_lack_of_memory() => drop(memory),
                result => return Ok(result?),
            }
            self.make_room(model, &others)?;
        }
    }

    /// Returns once one of the `others` has left memory, or the least recently used of all idle models has.
    fn make_room(
        &self,
        model: &BuiltinModel,
        others: &[Weak<BuiltinModel>],
    ) -> Result<(), NotLoaded> {
        let has_left = |other: &Weak<_>| other.upgrade().is_none_or(|other| !is_in_memory(&other));
        while !others.iter().any(has_left) {
            if model.abandon_load_if_unwanted() {
                return Err(NotLoaded::Abandoned);
            } else if self.unload_least_recently_used(&model.name) {
                break;
            }
            std::thread::sleep(ROOM_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Does nothing while another model is being unloaded, since that may free enough.
    fn unload_least_recently_used(&self, wanted: &str) -> bool {
        let models = self.in_memory();
        if models.iter().any(|model| model.state() == ModelState::Unloading) {
            return false;
        }
        let idle = models.iter().filter_map(|model| Some((model.idle_since()?, model)));
        let Some((_, oldest)) = idle.min_by_key(|(since, _)| *since) else { return false };
        let Some(unloading) = oldest.begin_unload(Duration::ZERO) else { return false };
        tracing::info!("unloading {} to make room for {wanted}", oldest.name);
        unloading.finish();
        true
    }

    fn in_memory(&self) -> Vec<Arc<BuiltinModel>> {
        let models = self.models.lock();
        models.iter().filter_map(Weak::upgrade).filter(|model| is_in_memory(model)).collect()
    }
}

fn is_in_memory(model: &BuiltinModel) -> bool {
    matches!(model.state(), ModelState::Loaded | ModelState::Unloading)
}
