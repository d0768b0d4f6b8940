//! `[catalog]`.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use serde::Deserialize;
use toml::Spanned;

use super::error::Problem;
use super::units;

/// The price file that LiteLLM keeps. It is suggested as a `source`, and never fetched unless it is one.
pub const LITELLM_CATALOG: &str =
    "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json";

#[derive(Clone, Debug, PartialEq)]
pub struct CatalogSettings {
    pub source: CatalogSource,
    /// The digest of `source` as it is written, which is the same on every replica.
    pub source_sha256: String,
    pub refresh: Option<Duration>,
}

#[derive(Clone, PartialEq)]
pub enum CatalogSource {
    File(PathBuf),
    /// Its query may be a secret, and is never shown.
    Url(Uri),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct CatalogEntry {
    source: Option<Spanned<String>>,
    #[serde(deserialize_with = "units::some_duration")]
    refresh: Option<Duration>,
    currency: Option<super::settings::Currency>,
}

impl CatalogEntry {
    pub fn resolve(self, currency: &str) -> Result<Option<CatalogSettings>, Problem> {
        let Some(written) = self.source else { return Ok(None) };
        let problem = |message: String| Problem::new(written.span(), message);
        let its_currency = self.currency.map_or("USD".into(), |currency| currency.0);
        if its_currency != currency {
            return Err(problem(format!(
                "the catalogue's prices are in {its_currency}, but `currency` is {currency}; give each model a `price`, or, if this catalogue is in {currency}, set `currency = \"{currency}\"` under [catalog]"
            )));
        }
        let text = written.get_ref().trim();
        let source =
            CatalogSource::parse(text).map_err(|why| problem(format!("`source`: {why}")))?;
        Ok(Some(CatalogSettings { source, source_sha256: sha256_hex(text), refresh: self.refresh }))
    }
}

impl CatalogSource {
    fn parse(text: &str) -> Result<CatalogSource, &'static str> {
        if text.is_empty() {
            return Err("expected a file's path or a URL");
        } else if !text.contains("://") {
            return Ok(CatalogSource::File(text.into()));
        }
        let url = text
            .parse::<Uri>()
            .ok()
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        match url {
            Some(url)
                if url.authority().is_some_and(|authority| authority.as_str().contains('@')) =>
            {
                Err("the URL may not have a user or a password")
            }
            Some(url) => Ok(CatalogSource::Url(url)),
            None => Err("expected a file's path, or a URL that starts with http:// or https://"),
        }
    }
}

impl fmt::Display for CatalogSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CatalogSource::File(path) => path.display().fmt(formatter),
            CatalogSource::Url(url) => {
                formatter.write_str(url.to_string().split('?').next().unwrap_or_default())
            }
        }
    }
}

impl fmt::Debug for CatalogSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes.as_ref());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
