//! Whether an engine that loads models on demand has one in memory. Asking never loads it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;
use tacho_core::api::dialect::{Residency, is_name_of};

use super::Upstream;
use crate::clock;

/// No engine unloads a model sooner after its last use, unless another model takes its place.
const SURELY_LOADED_FOR: Duration = Duration::from_secs(1);

/// The answer only sets a flag, so a request waits no longer for it.
const TIMEOUT: Duration = Duration::from_millis(500);

/// The model that the upstream was last seen to have in memory, and when.
#[derive(Default)]
pub(super) struct LastLoaded(Mutex<Option<(Arc<str>, Instant)>>);

impl Upstream {
    /// Whether it may have to load `model` for a request, so that [`Upstream::must_load`] should be asked.
    pub fn may_have_to_load(&self, model: &str) -> bool {
        let is_recent = |(last, at): &(Arc<str>, Instant)| {
            **last == *model && clock::since(*at) < SURELY_LOADED_FOR
        };
        self.residency().is_some() && !self.last_loaded.0.lock().as_ref().is_some_and(is_recent)
    }

    /// False if the engine does not say.
    pub async fn must_load(&self, model: &Arc<str>) -> bool {
        let is_loaded = tokio::time::timeout(TIMEOUT, self.is_loaded(model)).await.ok().flatten();
        // An engine that does not say is not asked again for every request.
        *self.last_loaded.0.lock() =
            (is_loaded != Some(false)).then(|| (model.clone(), clock::now()));
        is_loaded == Some(false)
    }

    /// Notes that `model` has just served a request.
    pub fn note_loaded(&self, model: &Arc<str>) {
        if self.residency().is_some() {
            *self.last_loaded.0.lock() = Some((model.clone(), clock::now()));
        }
    }

    /// Whether reading its metrics wakes it or keeps it awake, as with llama.cpp's `--sleep-idle-seconds`.
    pub(super) fn is_woken_by_scraping(&self) -> bool {
        self.residency() == Some(Residency::Props)
    }

    pub(super) async fn is_asleep(&self) -> Option<bool> {
        self.fetch_native("/props").await?["is_sleeping"].as_bool()
    }

    fn residency(&self) -> Option<Residency> {
        let residency = self.known_dialect()?.residency?;
        (residency != Residency::Props || self.discovery.may_sleep() || self.is_router())
            .then_some(residency)
    }

    pub(super) fn is_router(&self) -> bool {
        self.listed_models().first().is_some_and(|model| model.is_loaded.is_some())
    }

    async fn is_loaded(&self, model: &str) -> Option<bool> {
        let names_it = |name: &Value| name.as_str().is_some_and(|name| is_name_of(model, name));
        match self.residency()? {
            Residency::Ps => Some(
                self.fetch_native("/api/ps").await?["models"]
                    .as_array()?
                    .iter()
                    .any(|entry| names_it(&entry["name"])),
            ),
            Residency::Running => {
                let answer = self.fetch_native("/running").await?;
                let running = answer["running"].as_array()?;
                let is_listed = self.listed_models().iter().any(|listed| listed.id == model);
                match running.iter().find(|entry| names_it(&entry["model"])) {
                    Some(entry) => Some(entry["state"] == "ready"),
                    // An alias is not listed, and may be that of a model which is running.
                    None => (is_listed || running.is_empty()).then_some(false),
                }
            }
            Residency::Props if self.is_router() => {
                self.list_models().await.ok()?.1.iter().find(|listed| listed.id == model)?.is_loaded
            }
            Residency::Props => self.is_asleep().await.map(|is_asleep| !is_asleep),
        }
    }
}
