//! A model that clients can name, and the upstreams that serve it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tacho_core::routing::{BackendId, RoutedModel, State, Trigger};

use super::{TargetProfile, Upstream};
use crate::config::{ModelConfig, TargetConfig};

pub struct Model {
    pub config: ModelConfig,
    /// The upstream of each of `config.targets`.
    pub upstreams: Vec<Arc<Upstream>>,
    /// What requests have shown of each of `config.targets`.
    profiles: Vec<TargetProfile>,
    /// Counts the choices among the targets, so that equal ones take turns.
    pub round_robin_counter: AtomicU64,
}

/// A model on one of its upstreams.
#[derive(Clone)]
pub struct Target {
    pub model: Arc<Model>,
    /// The position in the model's targets.
    pub index: usize,
}

impl Model {
    pub(super) fn new(config: ModelConfig, all: &[Arc<Upstream>]) -> Arc<Model> {
        let upstreams = config.targets.iter().map(|target| all[target.upstream].clone()).collect();
        let profiles = config.targets.iter().map(|_| TargetProfile::default()).collect();
        Arc::new(Model { config, upstreams, profiles, round_robin_counter: AtomicU64::new(0) })
    }
}

impl RoutedModel for Model {
    fn fallback_on(&self) -> &[Trigger] {
        &self.config.fallback_on
    }

    fn state_at(&self, target: usize) -> State {
        self.upstreams[target].view().state
    }

    fn backend_at(&self, target: usize) -> BackendId {
        self.upstreams[target].backend
    }

    fn weight_at(&self, target: usize) -> u32 {
        self.config.targets[target].weight.get()
    }

    /// What the configuration says, or else what the engine does.
    fn context_at(&self, target: usize) -> Option<u64> {
        let TargetConfig { context_window, upstream_model, .. } = &self.config.targets[target];
        context_window.or_else(|| self.upstreams[target].context_of(upstream_model))
    }

    /// An engine that cuts long prompts and has not told its context is taken to have its smallest, so that it is
    /// not where the longest prompts go.
    fn assured_context_at(&self, target: usize) -> Option<u64> {
        self.context_at(target)
            .or_else(|| self.upstreams[target].known_dialect()?.cuts_prompts_from)
    }
}

impl Target {
    pub fn upstream(&self) -> &Arc<Upstream> {
        &self.model.upstreams[self.index]
    }

    pub fn config(&self) -> &TargetConfig {
        &self.model.config.targets[self.index]
    }

    pub fn profile(&self) -> &TargetProfile {
        &self.model.profiles[self.index]
    }

    /// The context window that the engine reports, whatever the configuration says.
    pub fn engine_context(&self) -> Option<u64> {
        self.upstream().context_of(&self.config().upstream_model)
    }
}
