//! Which upstreams serve which models, and which of them takes the next request.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::tls::SystemRoots;
use super::{SetupError, Upstream};
use crate::config::{ModelConfig, TargetConfig, UpstreamConfig};
use crate::protocol::api_error::{ApiError, Code, excerpt};

/// Model names become metric labels, so upstreams may not invent them without end.
const MAX_LISTED_NAMES: usize = 4096;

const LIST_MAX_AGE: Duration = Duration::from_secs(30);

/// A request for an unknown model prompts a new look, since it may just have been loaded.
const LIST_MAX_AGE_ON_A_MISS: Duration = Duration::from_secs(1);

const MODELS_NAMED_IN_AN_ERROR: usize = 10;

pub struct Catalog {
    pub upstreams: Vec<Arc<Upstream>>,
    /// Of the engines in this process.
    pub engine_metrics: Arc<tacho_engine::Metrics>,
    configured: Vec<Arc<Model>>,
    models: ArcSwap<BTreeMap<Arc<str>, Arc<Model>>>,
    /// Every name that an upstream has listed. It is held while `models` is rebuilt.
    listed_names: Mutex<HashSet<Arc<str>>>,
}

pub struct Model {
    pub config: ModelConfig,
    turn: AtomicU64,
}

/// An upstream chosen for a request.
pub struct Choice {
    /// A position in the model's targets.
    pub target: usize,
    pub upstream: Arc<Upstream>,
}

impl Catalog {
    pub fn new(
        upstreams: &[UpstreamConfig],
        models: &[ModelConfig],
    ) -> Result<Catalog, SetupError> {
        let (roots, engine_metrics) = (SystemRoots::default(), Arc::default());
        let upstreams = upstreams
            .iter()
            .map(|config| Upstream::new(config.clone(), &roots, &engine_metrics).map(Arc::new));
        let catalog = Catalog {
            upstreams: upstreams.collect::<Result<_, _>>()?,
            configured: models.iter().cloned().map(Model::new).collect(),
            models: ArcSwap::default(),
            listed_names: Mutex::default(),
            engine_metrics,
        };
        catalog.rebuild(&mut HashSet::new());
        Ok(catalog)
    }

    /// In order of name.
    pub fn models(&self) -> Vec<Arc<Model>> {
        self.models.load().values().cloned().collect()
    }

    /// An error names only the models that `is_visible`.
    pub async fn find(
        &self,
        name: &str,
        is_visible: impl Fn(&Model) -> bool,
    ) -> Result<Arc<Model>, ApiError> {
        if let Some(model) = self.lookup(name) {
            return Ok(model);
        }
        Box::pin(self.refresh_lists()).await;
        self.lookup(name).ok_or_else(|| self.not_found(name, is_visible))
    }

    /// Brings the models that upstreams list up to date.
    pub async fn refresh_lists(&self) {
        join_all(self.listing().map(|upstream| self.survey(upstream, LIST_MAX_AGE_ON_A_MISS)))
            .await;
    }

    /// Asks each upstream what the configuration leaves open.
    pub async fn survey_all(&self) {
        join_all(self.in_question().map(|upstream| self.survey(upstream, LIST_MAX_AGE))).await;
    }

    /// Keeps pools and model lists fresh. It never returns.
    pub async fn maintain(&self) {
        let every_second = || tokio::time::sleep(Duration::from_secs(1));
        let pools = async {
            loop {
                every_second().await;
                self.upstreams.iter().for_each(|upstream| upstream.pool.close_expired());
            }
        };
        let lists = self.in_question().map(|upstream| async {
            loop {
                every_second().await;
                let is_settled =
                    upstream.latest_survey().is_some_and(|survey| !survey.is_inconclusive());
                if !is_settled {
                    self.survey(upstream, LIST_MAX_AGE_ON_A_MISS).await;
                } else if upstream.config.discover_models {
                    self.survey(upstream, LIST_MAX_AGE).await;
                }
            }
        });
        tokio::join!(pools, join_all(lists));
    }

    /// The target with the least load for its weight, leaving out `tried`. Equals take turns by weight.
    pub fn choose(&self, model: &Model, tried: &[usize]) -> Option<Choice> {
        let targets = &model.config.targets;
        let first = model.next_in_turn();
        let load = |&position: &usize| {
            let target: &TargetConfig = &targets[position];
            (self.upstreams[target.upstream].in_flight() << 20) / u64::from(target.weight.get())
        };
        let target = (first..targets.len())
            .chain(0..first)
            .filter(|position| !tried.contains(position))
            .min_by_key(load)?;
        Some(Choice { target, upstream: self.upstreams[targets[target].upstream].clone() })
    }

    /// The upstreams whose dialect or models the configuration leaves open.
    fn in_question(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.upstreams
            .iter()
            .filter(|upstream| upstream.config.discover_models || upstream.config.dialect.is_none())
    }

    fn listing(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.upstreams.iter().filter(|upstream| upstream.config.discover_models)
    }

    async fn survey(&self, upstream: &Upstream, max_age: Duration) {
        upstream.survey(max_age).await;
        // Under the lock, so that nobody who shared this survey looks before the rebuild is done.
        let mut names = self.listed_names.lock();
        if upstream.take_list_change() {
            self.rebuild(&mut names);
        }
    }

    fn lookup(&self, name: &str) -> Option<Arc<Model>> {
        let models = self.models.load();
        // Ollama lists `name:latest`, and its users leave the tag off.
        models.get(name).or_else(|| models.get(format!("{name}:latest").as_str())).cloned()
    }

    fn rebuild(&self, names: &mut HashSet<Arc<str>>) {
        let mut listed = BTreeMap::new();
        for (position, upstream) in self
            .upstreams
            .iter()
            .enumerate()
            .filter(|(_, upstream)| upstream.config.discover_models)
        {
            for model in upstream.listed_models().iter() {
                if names.len() < MAX_LISTED_NAMES {
                    names.insert(model.id.as_str().into());
                }
                let Some(name) = names.get(model.id.as_str()) else { continue };
                listed
                    .entry(name.clone())
                    .or_insert_with(|| ModelConfig::listed(name.clone()))
                    .targets
                    .push(TargetConfig {
                        upstream: position,
                        upstream_model: name.clone(),
                        price: None,
                        weight: NonZeroU32::MIN,
                        context_window: model.context_window,
                    });
            }
        }
        // A configured model comes last, and so takes the place of a listed one of the same name.
        let models = listed.into_values().map(Model::new).chain(self.configured.iter().cloned());
        self.models
            .store(Arc::new(models.map(|model| (model.config.name.clone(), model)).collect()));
    }

    fn not_found(&self, name: &str, is_visible: impl Fn(&Model) -> bool) -> ApiError {
        let name = excerpt(name, 256);
        let models = self.models.load();
        let problem = self
            .listing()
            .filter_map(|upstream| upstream.latest_survey())
            .find(|survey| survey.problem.is_some());
        let reason = problem.as_ref().and_then(|survey| survey.problem.as_ref());
        if let Some(reason) = reason.filter(|_| {
            models.is_empty() && problem.as_ref().is_some_and(|survey| survey.is_inconclusive())
        }) {
            return ApiError::new(reason.code, format!("No models are known yet. {reason}"));
        }
        let known: Vec<&str> = models
            .values()
            .filter(|model| is_visible(model))
            .map(|model| &*model.config.name)
            .collect();
        let known = match known.len() {
            0 => "No model is open to this key.".into(),
            1..=MODELS_NAMED_IN_AN_ERROR => format!("This gateway serves: {}.", known.join(", ")),
            _ => "GET /v1/models lists those that do.".into(),
        };
        let reason = reason.map(|reason| format!(" {reason}")).unwrap_or_default();
        let message = format!("The model '{name}' does not exist. {known}{reason}");
        ApiError { param: Some("model".into()), ..ApiError::new(Code::ModelNotFound, message) }
    }
}

impl Model {
    fn new(config: ModelConfig) -> Arc<Model> {
        Arc::new(Model { config, turn: AtomicU64::new(0) })
    }

    fn next_in_turn(&self) -> usize {
        let weights = self.config.targets.iter().map(|target| u64::from(target.weight.get()));
        if weights.len() < 2 {
            return 0;
        }
        let mut ticket = self.turn.fetch_add(1, Ordering::Relaxed) % weights.clone().sum::<u64>();
        let holds_ticket = |weight| ticket.checked_sub(weight).map(|rest| ticket = rest).is_none();
        weights.into_iter().position(holds_ticket).unwrap_or(0)
    }
}
