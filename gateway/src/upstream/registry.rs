//! Which upstreams serve which models.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tacho_core::api::dialect::{with_default_tag, without_default_tag};
use tacho_core::api::error::{ApiError, Code, excerpt};
use tacho_core::routing::{HealthEvent, State};

use super::addresses::NO_ADDRESS;
use super::pattern::{self, Instances};
use super::{
    Addresses, BuildContext, ConnectorFor, Dispatcher, LoadedCatalog, Loader, Model, SetupError,
    Target, Upstream,
};
use crate::config::{Config, ModelConfig, TargetConfig, UpstreamConfig};
use crate::net::Connector;
use crate::net::tls::SystemRoots;

/// Model names become metric labels, so upstreams may not invent them without end.
const MAX_LISTED_NAMES: usize = 4096;

const LIST_MAX_AGE: Duration = Duration::from_secs(30);

/// A request for an unknown model prompts a new look, since it may just have been loaded.
const LIST_MAX_AGE_ON_A_MISS: Duration = Duration::from_secs(1);

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// Long enough for an engine that has just come back to list its models.
const DISCOVERY_TIMEOUT_IF_DOWN: Duration = Duration::from_millis(200);
const TICK: Duration = Duration::from_millis(100);

const MODELS_NAMED_IN_AN_ERROR: usize = 10;

pub struct ModelRegistry {
    pub upstreams: Vec<Arc<Upstream>>,
    pub loader: Arc<Loader>,
    pub dispatcher: Arc<Dispatcher>,
    pub addresses: Addresses,
    configured: ArcSwap<Vec<Arc<Model>>>,
    catalog: ArcSwapOption<LoadedCatalog>,
    models: ArcSwap<BTreeMap<Arc<str>, Arc<Model>>>,
    instances: Instances,
    /// Every name that an upstream has listed. It is held while `models` is rebuilt.
    listed_names: Mutex<HashSet<Arc<str>>>,
}

impl ModelRegistry {
    /// Keeps what is known of the `former` registry's upstreams, and changes nothing until it is installed. It blocks while
    /// it looks up addresses and loads models.
    pub fn new(
        config: &Config,
        former: Option<&ModelRegistry>,
    ) -> Result<ModelRegistry, SetupError> {
        let roots = SystemRoots::default();
        ModelRegistry::with_connectors(config, former, &|upstream| connector(upstream, &roots))
    }

    pub fn with_connectors(
        config: &Config,
        former: Option<&ModelRegistry>,
        connector_for: &ConnectorFor<'_>,
    ) -> Result<ModelRegistry, SetupError> {
        let known = former.map(|registry| registry.addresses.clone()).unwrap_or_default();
        ModelRegistry::build(config, known.looked_up_again(config), former, &[], connector_for)
    }

    /// The registry of the same configuration with other addresses. The upstreams that stay are the same objects, with their
    /// connections.
    pub fn with_addresses(
        &self,
        config: &Config,
        addresses: Addresses,
    ) -> Result<ModelRegistry, SetupError> {
        let roots = SystemRoots::default();
        let connector_for = |upstream: &_| connector(upstream, &roots);
        let registry =
            ModelRegistry::build(config, addresses, Some(self), &self.upstreams, &connector_for)?;
        registry.listed_names.lock().extend(self.listed_names.lock().iter().cloned());
        Ok(registry)
    }

    fn build(
        config: &Config,
        addresses: Addresses,
        former: Option<&ModelRegistry>,
        unchanged: &[Arc<Upstream>],
        connector_for: &ConnectorFor<'_>,
    ) -> Result<ModelRegistry, SetupError> {
        let shared = former.map(|registry| (registry.dispatcher.clone(), registry.loader.clone()));
        let (dispatcher, loader) = shared.unwrap_or_default();
        let builtins = config.upstreams.iter().filter(|upstream| upstream.engine.is_some());
        let context = BuildContext {
            connector_for,
            routing: config.routing,
            dispatcher: &dispatcher,
            loader: &loader,
            has_several_builtins: builtins.count() > 1,
            former: former.map_or(&[], |registry| &registry.upstreams),
        };
        let mut upstreams = Vec::new();
        // For each entry of the configuration, the positions of its engines.
        let mut positions = Vec::new();
        for entry in &config.upstreams {
            let first = upstreams.len();
            for engine in addresses.engines_of(entry) {
                upstreams.push(match unchanged.iter().find(|kept| *kept.name() == engine.name) {
                    Some(kept) => kept.clone(),
                    None => Upstream::new(engine, &context)?.into(),
                });
            }
            positions.push(first..upstreams.len());
        }
        let on_each_engine = |target: &TargetConfig| {
            let target = target.clone();
            positions[target.upstream]
                .clone()
                .map(move |upstream| TargetConfig { upstream, ..target.clone() })
        };
        let model = |model: &ModelConfig| {
            let targets = model.targets.iter().flat_map(on_each_engine).collect();
            Model::new(ModelConfig { targets, ..model.clone() }, &upstreams, None)
        };
        let registry = ModelRegistry {
            configured: ArcSwap::from_pointee(config.models.iter().map(model).collect()),
            addresses,
            catalog: ArcSwapOption::empty(),
            models: ArcSwap::default(),
            instances: Instances::default(),
            listed_names: Mutex::default(),
            upstreams,
            dispatcher,
            loader,
        };
        registry.rebuild(&mut registry.listed_names.lock());
        Ok(registry)
    }

    /// Forgets the health of each upstream that is not the server that had its name in the `former` registry.
    pub fn take_over_from(&self, former: &ModelRegistry) {
        for upstream in &self.upstreams {
            upstream.take_over_from(&former.upstreams);
        }
    }

    /// Puts its limits in force.
    pub fn install(&self) {
        for upstream in self.upstreams.iter() {
            upstream.configure_backend();
            upstream.mark_down_if_without_address();
        }
        self.rebuild(&mut self.listed_names.lock());
    }

    pub fn catalog(&self) -> Option<Arc<LoadedCatalog>> {
        self.catalog.load_full()
    }

    /// Prices every model anew.
    pub fn set_catalog(&self, loaded: Arc<LoadedCatalog>) {
        let mut names = self.listed_names.lock();
        let repriced = self
            .configured
            .load()
            .iter()
            .map(|model| model.repriced(Some(&loaded.catalog)))
            .collect();
        self.configured.store(Arc::new(repriced));
        self.catalog.store(Some(loaded));
        self.instances.clear();
        self.rebuild(&mut names);
    }

    /// The first target of a configured model that is on an upstream, under a name that `is_wanted`.
    pub(super) fn configured_target(
        &self,
        upstream: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Option<Target> {
        self.configured.load().iter().find_map(|model| {
            let is_it = |target: &TargetConfig| {
                target.upstream == upstream && is_wanted(&target.upstream_model)
            };
            Some(Target {
                index: model.config.targets.iter().position(is_it)?,
                model: model.clone(),
            })
        })
    }

    pub fn upstream(&self, name: &str) -> Option<&Arc<Upstream>> {
        self.upstreams.iter().find(|upstream| &**upstream.name() == name)
    }

    /// The models, in order of name.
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

    /// Brings the models that upstreams list up to date. Once some are known, one that hangs holds nobody up for long.
    pub async fn refresh_lists(&self) {
        let has_models = !self.models.load().is_empty();
        let refresh = |upstream: &'_ Arc<Upstream>| {
            let max_wait = match upstream.view().state {
                _ if !has_models => Duration::MAX,
                State::Down => DISCOVERY_TIMEOUT_IF_DOWN,
                _ => DISCOVERY_TIMEOUT,
            };
            let upstream = upstream.clone();
            async move {
                tokio::time::timeout(max_wait, self.discover(&upstream, LIST_MAX_AGE_ON_A_MISS))
                    .await
            }
        };
        join_all(self.listing().map(refresh)).await;
    }

    /// Asks each upstream what the configuration leaves open. Those that are slow are asked again later.
    pub async fn discover_briefly(&self) {
        self.discover_briefly_those(|_| true).await;
    }

    pub async fn discover_briefly_those(&self, is_wanted: impl Fn(&Upstream) -> bool) {
        let discoveries =
            self.upstreams.iter().filter(|upstream| is_wanted(upstream)).map(|upstream| async {
                upstream.look_up().await;
                if upstream.needs_discovery() {
                    self.discover(upstream, Duration::ZERO).await;
                }
            });
        let _ = tokio::time::timeout(DISCOVERY_TIMEOUT, join_all(discoveries)).await;
    }

    /// Keeps pools, limits and lists of models fresh. It never returns.
    pub async fn maintain(&self) {
        let every_second = || tokio::time::sleep(Duration::from_secs(1));
        let pools = async {
            loop {
                tokio::time::sleep(TICK).await;
                for upstream in &self.upstreams {
                    upstream.client.close_expired();
                    upstream.configure_backend();
                    upstream.learn(HealthEvent::TimePassed);
                }
            }
        };
        let lists = self.upstreams.iter().map(|upstream| async {
            loop {
                every_second().await;
                if !upstream.needs_discovery() {
                    continue;
                }
                let is_settled =
                    upstream.last_discovered().is_some_and(|discover| !discover.is_inconclusive());
                if upstream.take_outdated() {
                    self.discover(upstream, Duration::ZERO).await;
                } else if !is_settled {
                    self.discover(upstream, LIST_MAX_AGE_ON_A_MISS).await;
                } else if upstream.config.discover_models || !upstream.is_external() {
                    self.discover(upstream, LIST_MAX_AGE).await;
                }
            }
        });
        tokio::join!(pools, join_all(lists));
    }

    fn listing(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.upstreams.iter().filter(|upstream| upstream.config.discover_models)
    }

    async fn discover(&self, upstream: &Upstream, max_age: Duration) {
        upstream.discover(max_age).await;
        // Under the lock, so that nobody who shared this discovery looks before the rebuild is done.
        let mut names = self.listed_names.lock();
        if upstream.take_list_change() {
            self.rebuild(&mut names);
        }
    }

    /// An exact name wins over a pattern. Ollama's clients add `:latest` to a name, or leave it off.
    pub fn lookup(&self, name: &str) -> Option<Arc<Model>> {
        let models = self.models.load();
        let named = |name: &str| models.get(name).filter(|model| !model.is_pattern()).cloned();
        let by_pattern = || {
            let (pattern, part) = pattern::best_match(&self.configured.load(), name)?;
            Some(self.instances.get(pattern, name, part, || self.catalog()))
        };
        named(name)
            .or_else(|| named(&with_default_tag(name)))
            .or_else(|| named(without_default_tag(name)))
            .or_else(by_pattern)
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
                // Only the configuration makes patterns.
                if names.len() < MAX_LISTED_NAMES && !model.id.contains('*') {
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
                        catalog_model: None,
                        weight: NonZeroU32::MIN,
                        context_window: None,
                        is_named_by_client: false,
                    });
            }
        }
        // A configured model comes last, and so takes the place of a listed one of the same name.
        let (configured, loaded) = (self.configured.load(), self.catalog());
        let catalog = loaded.as_ref().map(|loaded| &loaded.catalog);
        let models = listed
            .into_values()
            .map(|model| Model::new(model, &self.upstreams, catalog))
            .chain(configured.iter().cloned());
        self.models
            .store(Arc::new(models.map(|model| (model.config.name.clone(), model)).collect()));
    }

    fn not_found(&self, name: &str, is_visible: impl Fn(&Model) -> bool) -> ApiError {
        let name = excerpt(name, 256);
        let models = self.models.load();
        let problem = self
            .listing()
            .filter_map(|upstream| upstream.last_discovered())
            .find(|discover| discover.problem.is_some());
        let reason = problem.as_ref().and_then(|discover| discover.problem.as_ref());
        if let Some(reason) = reason.filter(|_| {
            models.is_empty() && problem.as_ref().is_some_and(|discover| discover.is_inconclusive())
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

fn connector(upstream: &UpstreamConfig, roots: &SystemRoots) -> Result<Connector, String> {
    let alpn_protocols = if upstream.http2 { Connector::HTTP1_AND_2 } else { Connector::HTTP1 };
    let origin = upstream.endpoint.origin();
    if upstream.has_no_address() {
        return Ok(Connector::in_memory(origin, || Err(io::Error::other(NO_ADDRESS))));
    }
    let connector = Connector::new(
        origin,
        upstream.ca_file.as_deref(),
        alpn_protocols,
        &upstream.proxy,
        roots,
    )?;
    Ok(match &upstream.discovered {
        Some(discovered) => connector.at_address(discovered.address),
        None => connector,
    })
}
