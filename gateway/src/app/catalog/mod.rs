//! Keeps the catalogue of prices in force: at a start, through reloads and updates, and on every replica.
//!
//! The store has the catalogue that was last read, so a restart needs no network, and all replicas price alike.

mod source;
mod update;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tacho_core::pricing::catalog::Catalog;
use tacho_store::{Actor, Prices, StoreError, StoredCatalog, wall_clock};

pub use self::update::{CatalogChanges, CatalogContents, Update};
use super::{Gateway, Setup};
use crate::config::{CatalogSettings, CatalogSource, Config};
use crate::upstream::{LoadedCatalog, ModelRegistry};

const TICK: Duration = Duration::from_secs(1);
const LONGEST_WAIT_AFTER_A_FAILURE: Duration = Duration::from_secs(600);

/// It is locked while prices are changed, so that a reload and an update do not undo one another.
#[derive(Default)]
pub struct PriceChanges {
    /// Who last changed prices, if the store could not audit that yet.
    unaudited: Option<Actor>,
}

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error("no catalogue is configured; set `source` under [catalog], and run `tacho reload`")]
    NoSource,
    #[error("{0:#}")]
    Unusable(anyhow::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Gives a new registry its catalogue. A file is read again at each start, and a URL only if the store has no copy.
pub async fn load(
    config: &Config,
    registry: &ModelRegistry,
    prices: &Prices,
    actor: &Actor,
) -> anyhow::Result<()> {
    let Some(settings) = &config.catalog else { return Ok(()) };
    let stored = stored_from(settings, prices).await?;
    if let (Some(stored), CatalogSource::Url(_)) = (&stored, &settings.source) {
        return adopt(registry, stored.clone()).await;
    }
    let updated = async {
        let update = Update::read(settings, registry, stored.clone()).await?;
        anyhow::Ok(update.apply(registry, prices, actor.clone()).await?)
    };
    match (updated.await, stored) {
        (Err(error), Some(stored)) => {
            tracing::error!("the prices are those that were last read, since {error:#}");
            adopt(registry, stored).await
        }
        (result, _) => result.map(drop),
    }
}

async fn stored_from(
    settings: &CatalogSettings,
    prices: &Prices,
) -> Result<Option<StoredCatalog>, StoreError> {
    Ok(prices
        .catalog()
        .await?
        .filter(|stored| stored.version.source_sha256 == settings.source_sha256))
}

async fn adopt(
    registry: &ModelRegistry,
    StoredCatalog { version, document }: StoredCatalog,
) -> anyhow::Result<()> {
    let catalog = tokio::task::spawn_blocking(move || Catalog::parse(&document)).await??;
    registry.set_catalog(Arc::new(LoadedCatalog { version, catalog }));
    Ok(())
}

impl Gateway {
    /// Gives the registry of a reload its catalogue. The source is read only if it is another than before.
    pub(super) async fn carry_catalog_into(
        &self,
        config: &Config,
        registry: &ModelRegistry,
        actor: &Actor,
    ) -> anyhow::Result<()> {
        let former = self.setup();
        self.follow_store(&former).await;
        let source = config.catalog.as_ref().map(|settings| &settings.source_sha256);
        match former
            .registry
            .catalog()
            .filter(|loaded| Some(&loaded.version.source_sha256) == source)
        {
            Some(loaded) => registry.set_catalog(loaded),
            None => load(config, registry, &self.store.prices, actor).await?,
        }
        Ok(())
    }

    /// Enters in the audit trail each price in force that it lacks. If the store fails, that is done once it is back.
    pub async fn audit_prices(&self, state: &mut PriceChanges, actor: Actor) {
        let registry = &self.setup().registry;
        let prices =
            registry.prices_with(registry.catalog().as_ref().map(|loaded| &loaded.catalog));
        let is_audited = self.store.is_reachable()
            && self.store.prices.record(actor.clone(), prices).await.is_ok();
        state.unaudited = (!is_audited).then_some(actor);
    }

    /// Reads the catalogue's source again.
    pub async fn update_catalog(
        &self,
        actor: Actor,
        is_dry_run: bool,
    ) -> Result<CatalogChanges, UpdateError> {
        let mut state = self.price_changes.lock().await;
        let setup = self.setup();
        let settings = setup.config.catalog.as_ref().ok_or(UpdateError::NoSource)?;
        self.store.require_reachable()?;
        self.follow_store(&setup).await;
        let former = stored_from(settings, &self.store.prices).await?;
        let update =
            Update::read(settings, &setup.registry, former).await.map_err(UpdateError::Unusable)?;
        if is_dry_run {
            return Ok(update.changes);
        }
        // Models that upstreams have listed since the start get their present prices recorded first.
        let earlier_actor = state.unaudited.take().unwrap_or_else(|| Actor::named("discovery"));
        self.audit_prices(&mut state, earlier_actor).await;
        Ok(update.apply(&setup.registry, &self.store.prices, actor).await?)
    }

    /// Refreshes the catalogue when that is due, and takes in what other replicas have read. It never returns.
    pub async fn maintain_prices(&self) {
        let mut failed_at: Option<Instant> = None;
        loop {
            tokio::time::sleep(TICK).await;
            let mut state = self.price_changes.lock().await;
            let setup = self.setup();
            self.follow_store(&setup).await;
            if let Some(actor) = state.unaudited.take() {
                self.audit_prices(&mut state, actor).await;
            }
            drop(state);

            let refresh = setup.config.catalog.as_ref().and_then(|settings| settings.refresh);
            let Some((refresh, loaded)) = refresh.zip(setup.registry.catalog()) else { continue };
            let is_waiting = failed_at
                .is_some_and(|at| at.elapsed() < refresh.min(LONGEST_WAIT_AFTER_A_FAILURE));
            if wall_clock::now() >= loaded.version.read_at.after(refresh) && !is_waiting {
                let updated = self.update_catalog(Actor::named("refresh"), false).await;
                if let Err(error) = &updated {
                    tracing::error!(
                        "the catalogue is not refreshed, and the former prices stay: {error}"
                    );
                }
                failed_at = updated.is_err().then(Instant::now);
            }
        }
    }

    /// Takes in a catalogue from the same source that another replica has stored.
    async fn follow_store(&self, setup: &Setup) {
        let Some((settings, loaded)) = setup.config.catalog.as_ref().zip(setup.registry.catalog())
        else {
            return;
        };
        if self.cluster.is_none() || !self.store.is_reachable() {
            return;
        }
        let Ok(Some(version)) = self.store.prices.catalog_version().await else { return };
        if version.source_sha256 == settings.source_sha256
            && version != loaded.version
            && let Ok(Some(stored)) = stored_from(settings, &self.store.prices).await
            && let Err(error) = adopt(&setup.registry, stored).await
        {
            tracing::debug!("the catalogue that another replica stored cannot be used: {error:#}");
        }
    }
}
