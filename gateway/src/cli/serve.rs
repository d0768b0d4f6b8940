//! `tacho serve`.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::banner::Banner;
use super::place;
use super::source::{Source, environment};
use crate::config::{Config, listen_address};
use crate::proxy::Gateway;
use crate::server::{Listeners, Server};
use crate::store::{AdminTokens, Store};
use crate::telemetry;
use crate::upstream::Catalog;

/// How long the start waits to learn of its upstreams. Those that take longer are asked again later.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Where apps connect [default: 127.0.0.1:4100]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Where the admin API and metrics are [default: 127.0.0.1:4101]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    admin_listen: Option<SocketAddr>,
    /// Where the ledger and keys are kept [default: tacho, in the user's data folder]
    #[arg(long, value_name = "DIR", env = "TACHO_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// Threads that serve requests [default: one a core, up to 8]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroU16>,
    #[command(flatten)]
    source: Source,
}

pub(super) async fn run(options: Options) -> anyhow::Result<()> {
    let config = options.into_config()?;
    telemetry::log::start(config.log.format)?;
    let data_dir = place::data_dir(config.data_dir.clone())?;

    // Whatever can fail comes before the first key is made, since that is shown only once.
    // Loading a model takes the longest, so a port that is taken is found before that.
    let listeners = Listeners::bind(&config)?;
    let catalog = Catalog::new(&config.upstreams, &config.models)?;
    super::give_back_freed_memory();
    let opening = || format!("cannot open the store in {}", data_dir.display());
    let store = Store::open(&data_dir, &config).with_context(opening)?;
    let tokens = AdminTokens::load(&data_dir, &environment)?;
    let gateway = Arc::new(Gateway::new(&config, store, catalog));
    let _ = tokio::time::timeout(SURVEY_PATIENCE, gateway.catalog.survey_all()).await;

    let ((proxy, admin), token_file) = (listeners.addresses(), tokens.full.file.clone());
    let server = Server::start(&config, listeners, gateway.clone(), tokens)?;
    place::note_admin_address(&data_dir, admin);
    let first_key = match config.first_key {
        true => gateway
            .store
            .directory
            .create_first_key()
            .await
            .with_context(opening)?
            .and_then(|key| key.secret),
        false => None,
    };
    super::say(Banner {
        proxy,
        admin,
        data_dir: &data_dir,
        token_file,
        first_key,
        catalog: &gateway.catalog,
    });

    server.run().await;
    gateway
        .store
        .ledger
        .close()
        .context("the last receipts stay in the journal until the next start")
}

impl Options {
    fn into_config(self) -> anyhow::Result<Config> {
        let config = self.source.load()?;
        Ok(Config {
            listen: self.listen.unwrap_or(config.listen),
            admin_listen: self.admin_listen.unwrap_or(config.admin_listen),
            data_dir: self.data_dir.or(config.data_dir),
            threads: self.threads.or(config.threads),
            ..config
        })
    }
}
