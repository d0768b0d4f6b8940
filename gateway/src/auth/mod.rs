//! Who is calling, and what they may use.

mod models;

use http::HeaderMap;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::presented_key;
use tacho_store::wall_clock;
use tacho_store::{Caller, Store};

pub use self::models::{allowed_targets, external_revoked_error, find_model};

/// The owner of the request's key, whether or not that key may be used now.
pub async fn identify(store: &Store, headers: &HeaderMap) -> Option<Caller> {
    let key = presented_key(headers)?;
    if let Some(caller) = store.directory.identify(key) {
        return Some(caller);
    }
    // Another replica may have made the key a moment ago.
    Box::pin(store.membership.as_ref()?.refresh()).await;
    store.directory.identify(key)
}

/// The caller that [`identify`] found, if its key may be used now.
pub fn require_valid<'a>(
    headers: &HeaderMap,
    caller: Option<&'a Caller>,
) -> Result<&'a Caller, ApiError> {
    let problem = match caller {
        Some(caller) => match caller.unusable_reason(wall_clock::now) {
            None => return Ok(caller),
            Some(unusable_reason) => unusable_reason,
        },
        None if presented_key(headers).is_some() => "is not valid",
        None => "is missing. Send it as 'Authorization: Bearer KEY', 'x-api-key' or 'api-key'",
    };
    Err(ApiError::new(Code::InvalidApiKey, format!("The API key {problem}.")))
}

/// The caller as it is now, after a wait during which its key or its rights may have changed.
pub fn refresh(store: &Store, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let caller = presented_key(headers).and_then(|key| store.directory.identify(key));
    require_valid(headers, caller.as_ref()).cloned()
}
