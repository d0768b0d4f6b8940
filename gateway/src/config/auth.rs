//! `[auth]` and `[admin.oidc]`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use serde::Deserialize;
use toml::Spanned;

use super::error::Problem;
use super::{Environment, Secret, units};
use crate::net::is_loopback;

/// Where the identity provider sends a browser back to, below the dashboard's address.
pub const CALLBACK_PATH: &str = "/auth/callback";

/// The group that everyone who can sign in is in.
const EVERYONE: &str = "*";

#[derive(Debug, Default)]
pub struct AuthSettings {
    pub anonymous_tenant: Option<String>,
    pub jwt: Option<JwtSettings>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IssuerSettings {
    /// Without any slash at its end.
    pub url: Arc<str>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug)]
pub struct JwtSettings {
    pub issuer: IssuerSettings,
    pub audience: String,
    pub tenant: TenantSource,
    /// `None` stands for `email`, or `sub` for someone who has none.
    pub user_claim: Option<String>,
}

#[derive(Debug)]
pub enum TenantSource {
    Claim(String),
    Fixed(String),
}

#[derive(Debug)]
pub struct OidcSettings {
    pub issuer: IssuerSettings,
    pub client_id: String,
    /// `None` for a public client.
    pub client_secret: Option<Secret>,
    /// It ends in [`CALLBACK_PATH`].
    pub redirect_url: String,
    /// The audience of the tokens that the admin API takes.
    pub audience: String,
    pub scopes: Vec<String>,
    /// `None` stands for `email`, or `sub` for someone who has none.
    pub user_claim: Option<String>,
    pub groups_claim: String,
    pub session_lifetime: Duration,
    pub roles: Vec<RoleGrant>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    serde::Serialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Member,
    TenantAdmin,
    Viewer,
    Admin,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RoleGrant {
    group: String,
    pub role: Role,
    #[serde(default)]
    pub tenants: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AuthEntry {
    anonymous_tenant: Option<Text>,
    jwt: Option<Spanned<JwtEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JwtEntry {
    issuer: SecureUrl,
    ca_file: Option<PathBuf>,
    audience: Text,
    tenant_claim: Option<Text>,
    tenant: Option<Text>,
    user_claim: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OidcEntry {
    issuer: SecureUrl,
    ca_file: Option<PathBuf>,
    client_id: Text,
    client_secret_env: Option<Spanned<String>>,
    redirect_url: Spanned<SecureUrl>,
    audience: Option<Text>,
    scopes: Option<Vec<Text>>,
    user_claim: Option<Text>,
    groups_claim: Option<Text>,
    #[serde(default, deserialize_with = "units::some_duration")]
    session_lifetime: Option<Duration>,
    roles: Vec<Spanned<RoleGrant>>,
}

/// Trimmed, and not empty.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Text(String);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct SecureUrl(String);

impl AuthEntry {
    pub fn resolve(self) -> Result<AuthSettings, Problem> {
        let jwt = self.jwt.map(|table| {
            let span = table.span();
            let entry = table.into_inner();
            let tenant = match (entry.tenant_claim, entry.tenant) {
                (Some(Text(claim)), None) => TenantSource::Claim(claim),
                (None, Some(Text(name))) => TenantSource::Fixed(name),
                _ => {
                    return Err(Problem::new(
                        span,
                        "[auth.jwt] needs one of `tenant_claim` and `tenant`",
                    ));
                }
            };
            Ok(JwtSettings {
                issuer: IssuerSettings { url: entry.issuer.0.into(), ca_file: entry.ca_file },
                audience: entry.audience.0,
                tenant,
                user_claim: entry.user_claim.map(|claim| claim.0),
            })
        });
        Ok(AuthSettings {
            anonymous_tenant: self.anonymous_tenant.map(|name| name.0),
            jwt: jwt.transpose()?,
        })
    }
}

impl OidcEntry {
    pub fn resolve(self, environment: Environment<'_>) -> Result<OidcSettings, Problem> {
        if !self.redirect_url.get_ref().0.ends_with(CALLBACK_PATH) {
            let problem = format!(
                "`redirect_url`: expected the dashboard's address with {CALLBACK_PATH} after it"
            );
            return Err(Problem::new(self.redirect_url.span(), problem));
        }
        let read_secret = |name: Spanned<String>| {
            Secret::from_variable(name.get_ref(), environment)
                .map_err(|why| Problem::new(name.span(), format!("`client_secret_env`: {why}")))
        };
        let usual_scopes = ["email", "profile"].map(String::from).into();
        Ok(OidcSettings {
            issuer: IssuerSettings { url: self.issuer.0.into(), ca_file: self.ca_file },
            audience: self.audience.map_or(self.client_id.0.clone(), |audience| audience.0),
            client_id: self.client_id.0,
            client_secret: self.client_secret_env.map(read_secret).transpose()?,
            redirect_url: self.redirect_url.into_inner().0,
            scopes: self
                .scopes
                .map_or(usual_scopes, |scopes| scopes.into_iter().map(|scope| scope.0).collect()),
            user_claim: self.user_claim.map(|claim| claim.0),
            groups_claim: self.groups_claim.map_or("groups".into(), |claim| claim.0),
            session_lifetime: self.session_lifetime.unwrap_or(Duration::from_secs(12 * 3_600)),
            roles: self.roles.into_iter().map(checked_grant).collect::<Result<_, _>>()?,
        })
    }
}

fn checked_grant(entry: Spanned<RoleGrant>) -> Result<RoleGrant, Problem> {
    let span = entry.span();
    let RoleGrant { group, role, tenants } = entry.into_inner();
    let problem = match (role, tenants.is_empty()) {
        (Role::Admin | Role::Viewer, false) => {
            "an `admin` or a `viewer` is one for all tenants; leave out `tenants`"
        }
        (Role::TenantAdmin | Role::Member, true) => {
            "a `tenant_admin` or a `member` needs `tenants`"
        }
        _ => {
            let tenants = tenants.iter().map(|name| name.trim().into()).collect();
            return Ok(RoleGrant { group: group.trim().into(), role, tenants });
        }
    };
    Err(Problem::new(span, problem))
}

impl RoleGrant {
    pub fn applies_to(&self, groups: &[String]) -> bool {
        self.group == EVERYONE || groups.contains(&self.group)
    }
}

impl OidcSettings {
    /// With a slash at its end.
    pub fn dashboard_url(&self) -> String {
        format!("{}/", self.redirect_url.strip_suffix(CALLBACK_PATH).unwrap_or_default())
    }

    pub fn uses_tls(&self) -> bool {
        self.redirect_url.starts_with("https:")
    }
}

/// Whether nobody on the network can read or change what is sent to `url`.
pub fn is_secure(url: &Uri) -> bool {
    url.scheme_str() == Some("https") || (url.scheme_str() == Some("http") && is_loopback(url))
}

impl TryFrom<String> for Text {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Some(text.trim())
            .filter(|text| !text.is_empty())
            .map(|text| Text(text.into()))
            .ok_or("expected text that is not empty")
    }
}

impl TryFrom<String> for SecureUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().trim_end_matches('/');
        let is_plain = !text.contains(['?', '#', '@']);
        let is_valid = is_plain && text.parse().is_ok_and(|url| is_secure(&url));
        is_valid.then(|| SecureUrl(text.into())).ok_or(
            "expected a URL with no query that starts with https://, or with http:// for localhost",
        )
    }
}
