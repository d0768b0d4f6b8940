//! Routes to the engines of `discover = "dns"` as they come and go.

use std::time::Duration;

use tacho_store::Actor;

use super::{Gateway, Setup};
use crate::upstream::{ModelRegistry, Upstream};

pub(super) const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);

impl Gateway {
    /// Looks the hosts up, and puts a registry in force that has their present engines. No reload may run beside it.
    pub(super) async fn follow_addresses(&self) {
        let former = self.setup();
        if former.config.upstreams.iter().all(|upstream| upstream.discover.is_none()) {
            return;
        }
        let setup = former.clone();
        let rebuilt = tokio::task::spawn_blocking(move || {
            let Setup { config, registry, .. } = &*setup;
            let addresses = registry.addresses.looked_up_again(config);
            (addresses != registry.addresses).then(|| registry.with_addresses(config, addresses))
        });
        let registry = match rebuilt.await {
            Ok(Some(Ok(registry))) => registry,
            Ok(Some(Err(error))) => {
                return tracing::error!("new addresses cannot be used: {error}");
            }
            Ok(None) | Err(_) => return,
        };
        registry
            .discover_briefly_those(|upstream| is_missing_from(&former.registry, upstream))
            .await;
        let setup = Setup::new(former.config.clone(), registry);
        {
            let _no_other_catalogue = self.price_changes.lock().await;
            if let Some(catalog) = former.registry.catalog() {
                setup.registry.set_catalog(catalog);
            }
            self.replace_setup(setup.clone());
        }
        self.note_engines_changed(&former.registry, &setup.registry).await;
    }

    pub(super) async fn note_engines_changed(
        &self,
        former: &ModelRegistry,
        present: &ModelRegistry,
    ) {
        for upstream in only_in(present, former) {
            tracing::info!("upstream '{}' has come", upstream.name());
        }
        for upstream in only_in(former, present) {
            tracing::info!("upstream '{}' has gone", upstream.name());
            self.end_drains(|name| name == &**upstream.name()).await;
        }
    }

    /// Ends the drains of engines that went while the gateway was stopped. A host with no address keeps its drains,
    /// since the resolver may have failed.
    pub(super) async fn end_drains_of_missing_engines(&self) {
        let registry = &self.setup().registry;
        self.end_drains(|name| {
            registry.upstream(name).is_none()
                && registry.upstreams.iter().any(|present| present.config.shares_entry_with(name))
        })
        .await;
    }

    /// Ends the drains of engines that have gone, so that the next engine at such an address does not start drained.
    async fn end_drains(&self, has_gone: impl Fn(&str) -> bool) {
        let directory = &self.store.directory;
        let mut gone = Vec::new();
        directory
            .with_drained(|all| gone.extend(all.iter().filter(|name| has_gone(name)).cloned()));
        for name in gone {
            let ended = directory.set_drained(Actor::named("discovery"), name.clone(), false).await;
            ended
                .unwrap_or_else(|error| tracing::warn!("upstream '{name}' stays drained: {error}"));
        }
    }
}

fn is_missing_from(registry: &ModelRegistry, upstream: &Upstream) -> bool {
    registry.upstream(upstream.name()).is_none()
}

/// The discovered engines that one registry has and the other lacks.
fn only_in<'a>(one: &'a ModelRegistry, other: &ModelRegistry) -> Vec<&'a Upstream> {
    let discovered = one.upstreams.iter().filter(|upstream| upstream.config.discovered.is_some());
    discovered
        .map(|upstream| &**upstream)
        .filter(|upstream| is_missing_from(other, upstream))
        .collect()
}
