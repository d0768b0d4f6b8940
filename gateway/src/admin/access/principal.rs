//! Who is calling the admin API, and in which roles.

use std::collections::BTreeMap;

use http::{HeaderMap, Method};
use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::bearer_token;
use tacho_store::{AdminTokens, Person};

use crate::admin::cookies::SESSION;
use crate::app::Gateway;
use crate::config::{OidcSettings, Role, sha256_hex};
use crate::oidc::looks_like_a_jwt;

/// Must come with each change that a session's cookie authorises. A page of another site can neither learn nor send it.
pub const CSRF_HEADER: &str = "x-tacho-csrf";

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct Principal {
    /// The person who has signed in. Null for the holder of an admin token.
    pub name: Option<String>,
    /// `admin` or `viewer`, for all tenants.
    pub role: Option<Role>,
    /// `tenant_admin` or `member`, by tenant.
    pub tenants: BTreeMap<String, Role>,
    /// What a session must send as `x-tacho-csrf` with each change.
    csrf_token: Option<String>,
}

impl Principal {
    pub async fn authenticate(
        gateway: &Gateway,
        tokens: &AdminTokens,
        method: &Method,
        headers: &HeaderMap,
    ) -> Result<Principal, ApiError> {
        let unknown = || {
            ApiError::new(
                Code::InvalidAdminToken,
                "This needs the admin token, as 'Authorization: Bearer TOKEN'.",
            )
        };
        let setup = gateway.setup();
        let oidc = setup.config.oidc.as_ref();
        let Some(presented) = bearer_token(headers) else {
            let settings = oidc.ok_or_else(unknown)?;
            let secret = SESSION.read(settings, headers).ok_or_else(unknown)?;
            return Principal::of_session(gateway, settings, &secret, method, headers).await;
        };
        // The read-only token is looked at first, so that one value given for both grants the lesser right.
        let by_token = [(&tokens.read_only, Role::Viewer), (&tokens.full, Role::Admin)];
        if let Some((_, role)) = by_token.into_iter().find(|(token, _)| token.matches(presented)) {
            return Ok(Principal { role: Some(role), ..Principal::default() });
        }
        let settings = oidc.filter(|_| looks_like_a_jwt(presented)).ok_or_else(unknown)?;
        let claims =
            gateway.issuers.get(&settings.issuer).verify(presented, &settings.audience).await;
        let person = claims.and_then(|claims| claims.person(settings));
        Ok(Principal::of_person(
            person.map_err(|error| error.into_api_error(Code::InvalidAdminToken))?,
            settings,
        ))
    }

    /// Roles are worked out at each call, so a change of the configuration applies to sessions that have begun.
    pub fn of_person(Person { name, groups }: Person, settings: &OidcSettings) -> Principal {
        let mut principal = Principal { name: Some(name), ..Principal::default() };
        for grant in settings.roles.iter().filter(|grant| grant.applies_to(&groups)) {
            if grant.tenants.is_empty() {
                principal.role = principal.role.max(Some(grant.role));
            }
            for tenant in &grant.tenants {
                let role = principal.tenants.entry(tenant.clone()).or_insert(grant.role);
                *role = grant.role.max(*role);
            }
        }
        principal
    }

    async fn of_session(
        gateway: &Gateway,
        settings: &OidcSettings,
        secret: &str,
        method: &Method,
        headers: &HeaderMap,
    ) -> Result<Principal, ApiError> {
        let ended =
            || ApiError::new(Code::InvalidAdminToken, "The session has ended. Sign in again.");
        let person = gateway.store.sessions.find(secret).await?.ok_or_else(ended)?;
        let csrf_token = sha256_hex(format!("csrf {secret}"));
        // Digests are compared, so the time taken says nothing about the token.
        let is_given = headers
            .get(CSRF_HEADER)
            .is_some_and(|given| sha256_hex(given) == sha256_hex(&csrf_token));
        if !method.is_safe() && !is_given {
            let message = format!(
                "A session must send the 'csrf_token' of GET /admin/v1/me as '{CSRF_HEADER}'."
            );
            return Err(ApiError::new(Code::NotPermitted, message));
        }
        Ok(Principal { csrf_token: Some(csrf_token), ..Principal::of_person(person, settings) })
    }

    pub fn has_a_role(&self) -> bool {
        self.role.is_some() || !self.tenants.is_empty()
    }
}
