//! `[warnings]`.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use tacho_core::quota::limits::Fraction;
use toml::Spanned;

use super::error::Problem;
use super::{BaseUrl, Environment, Secret};

#[derive(Clone, Debug)]
pub struct WarningSettings {
    /// The threshold for budgets that set none of their own.
    pub warn_at: Fraction,
    pub webhook: Option<WebhookSettings>,
}

/// Many services put a secret in the URL, so neither field is ever shown.
#[derive(Clone, PartialEq, Eq)]
pub struct WebhookSettings {
    pub url: String,
    pub signing_key: Vec<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WarningsEntry {
    warn_at: Option<Fraction>,
    webhook_url: Option<Spanned<String>>,
    webhook_secret_env: Option<Spanned<String>>,
}

impl WarningsEntry {
    pub fn resolve(self, environment: Environment<'_>) -> Result<WarningSettings, Problem> {
        let webhook = match (self.webhook_url, self.webhook_secret_env) {
            (None, None) => None,
            (Some(alone), None) | (None, Some(alone)) => {
                let problem = "`webhook_url` and `webhook_secret_env` go together; give both";
                return Err(Problem::new(alone.span(), problem));
            }
            (Some(url), Some(variable)) => {
                url.get_ref()
                    .parse::<BaseUrl>()
                    .map_err(|why| Problem::new(url.span(), format!("`webhook_url`: {why}")))?;
                let signing_key = signing_key(variable.get_ref(), environment).map_err(|why| {
                    Problem::new(variable.span(), format!("`webhook_secret_env`: {why}"))
                })?;
                Some(WebhookSettings { url: url.get_ref().trim().into(), signing_key })
            }
        };
        Ok(WarningSettings { warn_at: self.warn_at.unwrap_or(Fraction::DEFAULT), webhook })
    }
}

/// Standard Webhooks writes a key as `whsec_` and base64. Any other text is the key itself.
fn signing_key(variable: &str, environment: Environment<'_>) -> Result<Vec<u8>, String> {
    let secret = Secret::from_variable(variable, environment)?;
    match secret.expose().strip_prefix("whsec_") {
        None => Ok(secret.expose().into()),
        Some(encoded) => BASE64_STANDARD
            .decode(encoded)
            .ok()
            .filter(|key| !key.is_empty())
            .ok_or(format!("{variable} starts with whsec_, but what follows is not base64")),
    }
}

impl fmt::Debug for WebhookSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("WebhookSettings")
    }
}
