//! Reads the configuration again. Whatever can fail is done before anything is changed.

use std::sync::Arc;

use anyhow::bail;
use tacho_store::Actor;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::addresses::LOOKUP_INTERVAL;
use super::{Gateway, Setup};
use crate::config::Config;
use crate::upstream::ModelRegistry;

pub type ReadConfig = Arc<dyn Fn() -> anyhow::Result<Config> + Send + Sync>;

/// A request to read the configuration again.
pub struct Reload {
    pub actor: Actor,
    /// The error is the reason for a refusal.
    pub outcome: oneshot::Sender<Result<(), String>>,
}

/// The listeners' part in a reload.
pub trait Listeners {
    type Prepared: Send + 'static;

    /// Does whatever can fail, such as reading certificates. It may block.
    fn prepare(config: &Config) -> anyhow::Result<Self::Prepared>;

    fn apply(&self, config: &Config, prepared: Self::Prepared);
}

pub struct Reloader<L> {
    pub gateway: Arc<Gateway>,
    pub listeners: L,
    pub read: ReadConfig,
}

impl<L: Listeners> Reloader<L> {
    /// Carries out reloads and changes of addresses one at a time, until the channel closes.
    pub async fn serve(self, mut asked: mpsc::Receiver<Reload>) {
        self.gateway.end_drains_of_missing_engines().await;
        loop {
            let Reload { actor, outcome } = match timeout(LOOKUP_INTERVAL, asked.recv()).await {
                Ok(Some(reload)) => reload,
                Ok(None) => return,
                Err(_) => {
                    self.gateway.follow_addresses().await;
                    continue;
                }
            };
            let result = self.reload(&actor).await.map_err(|error| format!("{error:#}"));
            if let Err(cause) = &result {
                tracing::error!("the reload is refused, and the former settings stay: {cause}");
            } else {
                tracing::info!("the configuration is reloaded");
                let directory = &self.gateway.store.directory;
                let noted = directory.record_action(actor, "config.reload", "config".into()).await;
                noted.unwrap_or_else(|error| {
                    tracing::warn!("the reload is not in the audit trail: {error}")
                });
            }
            let word = if result.is_ok() { "applied" } else { "refused" };
            self.gateway.telemetry.metrics.count_reload(word);
            let _ = outcome.send(result);
        }
    }

    async fn reload(&self, actor: &Actor) -> anyhow::Result<()> {
        let read = self.read.clone();
        let former = self.gateway.setup();
        let prepare = move || {
            let config = read()?;
            if let Some(key) = former.config.needs_restart_for(&config) {
                bail!("`{key}` has changed, which takes a restart or `tacho serve --upgrade`");
            }
            // A file that an editor or a deployment has emptied is valid, and would stop every request.
            if config.upstreams.is_empty() && !former.config.upstreams.is_empty() {
                bail!(
                    "it has no upstreams, so nothing would be served; if that is meant, restart the gateway"
                );
            }
            let prepared = L::prepare(&config)?;
            Ok((ModelRegistry::new(&config, Some(&former.registry))?, config, prepared))
        };
        let (registry, config, prepared) = tokio::task::spawn_blocking(prepare).await??;
        registry.discover_briefly().await;
        let mut price_changes = self.gateway.price_changes.lock().await;
        self.gateway.carry_catalog_into(&config, &registry, actor).await?;
        self.listeners.apply(&config, prepared);
        let (former, setup) = (self.gateway.setup(), Setup::new(config, registry));
        self.gateway.replace_setup(setup.clone());
        self.gateway.note_engines_changed(&former.registry, &setup.registry).await;
        self.gateway.store_label_bounds().await;
        self.gateway.audit_prices(&mut price_changes, actor.clone()).await;
        Ok(())
    }
}
