//! A token of the configured issuer, in place of a key.

use tacho_core::api::error::{ApiError, Code};
use tacho_store::{Caller, JWT_KEY_ID};

use crate::app::Gateway;
use crate::config::{JwtSettings, TenantSource};
use crate::oidc::{TokenError, VerifiedTokens};

pub(super) async fn identify(
    gateway: &Gateway,
    cache: &VerifiedTokens,
    settings: &JwtSettings,
    token: &[u8],
) -> Result<Caller, ApiError> {
    let refuse = |error: TokenError| error.into_api_error(Code::InvalidApiKey);
    let directory = &gateway.store.directory;
    let caller = |(tenant, person): (String, String)| {
        let caller = directory.caller_without_key(&tenant, JWT_KEY_ID, Some(person));
        caller.ok_or_else(|| refuse(TokenError::invalid("is for a tenant that does not exist")))
    };
    if let Some(bearer) = cache.get(token) {
        return caller(bearer);
    }
    let claims = gateway
        .issuers
        .get(&settings.issuer)
        .verify(token, &settings.audience)
        .await
        .map_err(refuse)?;
    let person = claims.name(settings.user_claim.as_deref()).map_err(refuse)?;
    let tenant = match &settings.tenant {
        TenantSource::Fixed(name) => name.clone(),
        TenantSource::Claim(claim) => {
            only_tenant(gateway, claim, claims.strings(claim)).await.map_err(refuse)?
        }
    };
    cache.insert(token, &claims, (tenant.clone(), person.clone()));
    caller((tenant, person))
}

/// A claim such as `groups` may have other names too, but the bill can go to one tenant only.
async fn only_tenant(
    gateway: &Gateway,
    claim: &str,
    mut names: Vec<String>,
) -> Result<String, TokenError> {
    let directory = &gateway.store.directory;
    // Another replica may have made the tenant a moment ago.
    if let Some(membership) = gateway
        .store
        .membership
        .as_ref()
        .filter(|_| names.iter().all(|name| directory.is_deleted(name)))
    {
        membership.refresh().await;
    }
    names.retain(|name| !directory.is_deleted(name));
    names.sort_unstable();
    names.dedup();
    match names.pop() {
        Some(name) if names.is_empty() => Ok(name),
        Some(_) => {
            Err(TokenError::invalid(format!("names more than one tenant in its '{claim}' claim")))
        }
        None => Err(TokenError::invalid(format!("names no tenant in its '{claim}' claim"))),
    }
}
