//! Who is calling, and what they may use.

mod jwt;
mod models;

use http::HeaderMap;
use http::header::ORIGIN;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::presented_key;
use tacho_store::{ANONYMOUS_KEY_ID, Caller, Store, wall_clock};

pub use self::models::{allowed_targets, external_revoked_error, find_model, usable_models};
use crate::app::Gateway;
use crate::oidc::looks_like_a_jwt;

/// Who makes the request, whether or not their key may be used now.
pub async fn identify(gateway: &Gateway, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let Some(presented) = presented_key(headers) else { return anonymous(gateway, headers) };
    let store = &gateway.store;
    if let Some(caller) = store.directory.identify(presented) {
        return Ok(caller);
    }
    let setup = gateway.setup();
    if let Some(settings) = setup.config.auth.jwt.as_ref().filter(|_| looks_like_a_jwt(presented)) {
        return Box::pin(jwt::identify(gateway, &setup.verified_tokens, settings, presented)).await;
    }
    // Another replica may have made the key a moment ago.
    if let Some(membership) = &store.membership {
        Box::pin(membership.refresh()).await;
    }
    store.directory.identify(presented).ok_or_else(|| invalid_key("is not valid"))
}

fn anonymous(gateway: &Gateway, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let missing = || {
        invalid_key("is missing. Send it as 'Authorization: Bearer KEY', 'x-api-key' or 'api-key'")
    };
    let config = &gateway.setup().config;
    let tenant = config.auth.anonymous_tenant.as_ref().ok_or_else(missing)?;
    // Otherwise any site that the user visits could spend the tenant's budget through their browser.
    let is_listed =
        |origin| config.cors.origins.iter().any(|listed| listed == origin || listed == "*");
    if !headers.get(ORIGIN).is_none_or(is_listed) {
        return Err(invalid_key(
            "is missing, and a web page can do without one only if its origin is in 'cors.origins'",
        ));
    }
    let caller = gateway.store.directory.caller_without_key(tenant, ANONYMOUS_KEY_ID, None);
    caller.ok_or_else(|| {
        invalid_key("is missing, and the tenant that 'anonymous_tenant' names does not exist")
    })
}

pub fn require_valid(caller: &Caller) -> Result<(), ApiError> {
    caller.unusable_reason(wall_clock::now).map_or(Ok(()), |reason| Err(invalid_key(reason)))
}

pub fn require_enabled(caller: &Caller, end_user: Option<&str>) -> Result<(), ApiError> {
    match end_user
        .filter(|name| caller.tenant.end_users.get(*name).is_some_and(|person| person.disabled))
    {
        Some(name) => {
            Err(ApiError::new(Code::EndUserDisabled, format!("The end user '{name}' is disabled.")))
        }
        None => Ok(()),
    }
}

/// The caller as it is now, after a wait during which its key or its rights may have changed.
pub fn refresh(store: &Store, caller: &Caller, end_user: Option<&str>) -> Result<Caller, ApiError> {
    let caller = store.directory.refresh(caller).ok_or_else(|| invalid_key("is not valid"))?;
    require_valid(&caller)?;
    require_enabled(&caller, end_user)?;
    Ok(caller)
}

fn invalid_key(problem: &str) -> ApiError {
    ApiError::new(Code::InvalidApiKey, format!("The API key {problem}."))
}
