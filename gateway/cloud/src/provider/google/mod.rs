//! Google's Application Default Credentials, on reqsign-google: a named file, gcloud's file, and the metadata server.
//!
//! A file holds a service account's key, a user's refresh token, an external account or an impersonation.

mod context;

use reqsign_core::{Context, ProvideCredential};
use reqsign_google::{
    EnvCredentialProvider, ServiceAccountTokenCredentialProvider, VmMetadataCredentialProvider,
    WellKnownCredentialProvider,
};

use super::client::Client;
use super::variable;
use crate::Credential;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

/// reqsign's own chain goes on after a source fails. Here a broken file is an error, as in Google's SDKs, so that it
/// never changes who the gateway is.
pub async fn fetch(client: &Client) -> Result<Credential, String> {
    let context = context::new(client.clone());

    let named_file = load(EnvCredentialProvider::new().with_scope(SCOPE), &context, client).await;
    if let Some(credential) =
        named_file.map_err(|reason| format!("GOOGLE_APPLICATION_CREDENTIALS failed: {reason}"))?
    {
        return Ok(credential);
    }

    let gcloud_file =
        load(WellKnownCredentialProvider::new().with_scope(SCOPE), &context, client).await;
    let failed = |reason| format!("gcloud's application_default_credentials.json failed: {reason}");
    if let Some(credential) = gcloud_file.map_err(failed)? {
        return Ok(credential);
    }

    // Google's Python SDK has the same switch.
    let reason = if variable("NO_GCE_CHECK").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    {
        "NO_GCE_CHECK disables it".into()
    } else {
        match load(VmMetadataCredentialProvider::new().with_scope(SCOPE), &context, client).await {
            Ok(Some(credential)) => return Ok(credential),
            Ok(None) => client.last_failure().unwrap_or_else(|| "its reply is empty".into()),
            Err(reason) => reason,
        }
    };
    Err(format!(
        "GOOGLE_APPLICATION_CREDENTIALS is not set, gcloud has no default credentials, and the metadata server gave \
         none ({reason})"
    ))
}

/// `None` if the source is not set up.
async fn load(
    source: impl ProvideCredential<Credential = reqsign_google::Credential>,
    context: &Context,
    client: &Client,
) -> Result<Option<Credential>, String> {
    let found = match source.provide_credential(context).await {
        Ok(Some(found)) => exchange_key(found, context).await,
        other => other,
    };
    let found =
        found.map_err(|error| client.last_failure().unwrap_or_else(|| error.to_string()))?;
    let Some(found) = found else { return Ok(None) };

    let token = found.token().ok_or("it gave no access token")?;
    let expires_at = token.expires_at().map(|expiry| expiry.as_system_time());
    let quota_project = variable("GOOGLE_CLOUD_QUOTA_PROJECT");
    let quota_project =
        quota_project.as_deref().or(found.quota_project_id()).filter(|project| !project.is_empty());
    Credential::bearer(token.access_token(), expires_at, quota_project).map(Some)
}

/// Exchanges a service account's key for an access token. Every other kind of credential is a token already.
async fn exchange_key(
    found: reqsign_google::Credential,
    context: &Context,
) -> reqsign_core::Result<Option<reqsign_google::Credential>> {
    let Some(account) = found.service_account() else { return Ok(Some(found)) };
    let mut exchange =
        ServiceAccountTokenCredentialProvider::new(account.clone()).with_scope(SCOPE);
    if let Some(uri) = account.token_uri() {
        exchange = exchange.with_token_uri(uri)?;
    }
    exchange.provide_credential(context).await
}
