//! Where a command's configuration comes from: a file, flags, or both.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};

use crate::config::{Config, Endpoint, Environment, Secret};

#[derive(clap::Args)]
pub(super) struct Source {
    /// The configuration file (TOML)
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// An engine to front, with the models it lists. Repeatable; equal model names are pooled
    #[arg(long, value_name = "URL")]
    pub upstream: Vec<String>,
    /// The environment variable that holds the key of every --upstream
    #[arg(long, value_name = "VAR", requires = "upstream")]
    upstream_key_env: Option<String>,
}

impl Source {
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut config = read(self.config.as_deref(), &environment)?;
        let key =
            self.upstream_key_env.as_ref().map(|name| Secret::from_variable(name, &environment));
        let key = key.transpose().map_err(|why| anyhow!("--upstream-key-env: {why}"))?;
        for url in &self.upstream {
            // Parsed here because clap would repeat a URL that has a key in it.
            let endpoint: Endpoint = url.parse().map_err(|why| anyhow!("--upstream: {why}"))?;
            config.add_upstream(endpoint, key.clone());
        }
        Ok(config)
    }
}

pub(super) fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Paths in the file are taken from the file's own folder, so it means the same from anywhere.
pub(super) fn read(path: Option<&Path>, environment: Environment<'_>) -> anyhow::Result<Config> {
    let Some(path) = path else { return Ok(Config::parse(b"", environment)?) };
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut config = Config::parse(&bytes, environment)
        .map_err(|error| anyhow!("{}, {error}", path.display()))?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let ca_files = config.upstreams.iter_mut().filter_map(|upstream| upstream.ca_file.as_mut());
    for named in ca_files.chain(&mut config.data_dir) {
        *named = folder.join(&named);
    }
    Ok(config)
}
