//! Where a gateway on this machine keeps its data, and how other commands find that gateway.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::source;
use crate::config::Config;

const ADMIN_URL_FILE: &str = "admin-url";

#[derive(clap::Args)]
pub(super) struct Location {
    /// The gateway's configuration file, if that names its data folder
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The gateway's data folder [default: tacho, in the user's data folder]
    #[arg(long, global = true, value_name = "DIR", env = "TACHO_DATA_DIR")]
    data_dir: Option<PathBuf>,
}

impl Location {
    pub fn data_dir(&self) -> anyhow::Result<PathBuf> {
        match &self.data_dir {
            Some(folder) => Ok(folder.clone()),
            None => data_dir(self.config()?.data_dir),
        }
    }

    /// Where the gateway last listened, or else where it would.
    pub fn admin_url(&self) -> anyhow::Result<String> {
        match std::fs::read_to_string(self.data_dir()?.join(ADMIN_URL_FILE)) {
            Ok(noted) if !noted.trim().is_empty() => Ok(noted.trim().into()),
            _ => self.config().map(|config| url(config.admin_listen, config.admin_tls.is_some())),
        }
    }

    pub fn config_of_stores(&self) -> anyhow::Result<Config> {
        source::read(self.config.as_deref(), |bytes| {
            Config::parse_for_stores(bytes, &source::environment)
        })
    }

    fn config(&self) -> anyhow::Result<Config> {
        source::read(self.config.as_deref(), Config::parse_without_secrets)
    }
}

pub(super) fn data_dir(named: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let folder = named.or_else(|| Some(dirs::data_dir()?.join("tacho")));
    folder.context("this user has no data folder; name one with --data-dir")
}

pub(super) fn note_admin_url(data_dir: &Path, url: &str) {
    let path = data_dir.join(ADMIN_URL_FILE);
    if let Err(error) = std::fs::write(&path, format!("{url}\n")) {
        tracing::warn!("other commands will need --admin-url: {}: {error}", path.display());
    }
}

pub(super) fn url(mut address: SocketAddr, has_tls: bool) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("{}://{address}", if has_tls { "https" } else { "http" })
}
