//! Reads the configuration again. Whatever can fail is done before anything is changed.

use std::sync::Arc;

use anyhow::bail;
use tokio::sync::mpsc;

use super::limiters::Limiters;
use super::tls::Certificates;
use crate::config::Config;
use crate::proxy::{Gateway, Reload, Setup};
use crate::upstream::Catalog;

pub type ReadConfig = Arc<dyn Fn() -> anyhow::Result<Config> + Send + Sync>;

pub(super) struct Reloader {
    pub gateway: Arc<Gateway>,
    pub limiters: Limiters,
    pub read: ReadConfig,
}

impl Reloader {
    /// One at a time.
    pub async fn serve(self, mut asked: mpsc::Receiver<Reload>) {
        while let Some(Reload { actor, outcome }) = asked.recv().await {
            let result = self.reload().await.map_err(|error| format!("{error:#}"));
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

    async fn reload(&self) -> anyhow::Result<()> {
        let (read, former) = (self.read.clone(), self.gateway.setup());
        let prepare = move || {
            let config = read()?;
            if let Some(key) = former.config.needs_restart_for(&config) {
                bail!("`{key}` has changed, which takes a restart or `tacho serve --upgrade`");
            }
            let certificates = Certificates::read(&config)?;
            Ok((Catalog::new(&config, Some(&former.catalog))?, config, certificates))
        };
        let (catalog, config, certificates) = tokio::task::spawn_blocking(prepare).await??;
        catalog.discover_briefly().await;
        self.limiters.set_rules(&config, certificates);
        self.gateway.replace_setup(Setup::new(config, catalog));
        Ok(())
    }
}
