//! The authorization code flow, with PKCE, `state` and `nonce`.

use std::io;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::Request;
use http::header::AUTHORIZATION;
use oauth2::basic::{
    BasicErrorResponse, BasicRevocationErrorResponse, BasicTokenIntrospectionResponse,
    BasicTokenType,
};
use oauth2::{
    AuthType, AuthUrl, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointNotSet,
    EndpointSet, ExtraTokenFields, HttpRequest, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl,
    RequestTokenError, Scope, StandardRevocableToken, StandardTokenResponse, TokenResponse,
    TokenUrl,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tacho_store::Person;

use super::issuer::{Metadata, Published};
use super::{Claims, Issuer};
use crate::config::OidcSettings;

type Client<HasEndpoints = EndpointSet> = oauth2::Client<
    BasicErrorResponse,
    StandardTokenResponse<IdToken, BasicTokenType>,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
    HasEndpoints,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    HasEndpoints,
>;

#[derive(Debug, Serialize, Deserialize)]
struct IdToken {
    id_token: String,
}

impl ExtraTokenFields for IdToken {}

pub struct SignIn<'a> {
    pub settings: &'a OidcSettings,
    pub issuer: Arc<Issuer>,
}

/// What ties the provider's answer to the browser that asked. That browser keeps it, so the gateway stores nothing for
/// someone who has not signed in.
pub struct PendingSignIn {
    pub state: String,
    nonce: String,
    code_verifier: String,
}

impl PendingSignIn {
    pub fn to_cookie_value(&self) -> String {
        [&*self.state, &self.nonce, &self.code_verifier].join(".")
    }

    pub fn from_cookie_value(value: &str) -> Option<PendingSignIn> {
        let mut parts = value.split('.').filter(|part| !part.is_empty()).map(String::from);
        Some(PendingSignIn {
            state: parts.next()?,
            nonce: parts.next()?,
            code_verifier: parts.next()?,
        })
    }
}

impl SignIn<'_> {
    /// Returns the provider's page to send the browser to.
    pub async fn begin(&self) -> anyhow::Result<(String, PendingSignIn)> {
        let client = self.client(&self.published().await?.metadata)?;
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let nonce = CsrfToken::new_random().into_secret();
        let others = self.settings.scopes.iter().filter(|scope| *scope != "openid").cloned();
        let (url, state) = client
            .authorize_url(CsrfToken::new_random)
            .add_scopes(["openid".to_owned()].into_iter().chain(others).map(Scope::new))
            .add_extra_param("nonce", &nonce)
            .set_pkce_challenge(challenge)
            .url();
        Ok((
            url.into(),
            PendingSignIn {
                state: state.into_secret(),
                nonce,
                code_verifier: verifier.into_secret(),
            },
        ))
    }

    /// Redeems the code that the provider sent the browser back with.
    pub async fn finish(&self, pending: PendingSignIn, code: String) -> anyhow::Result<Person> {
        let published = self.published().await?;
        let client = self.client(&published.metadata)?;
        let issuer = self.issuer.clone();
        let call = move |request: HttpRequest| {
            let issuer = issuer.clone();
            async move {
                Ok::<_, io::Error>(issuer.call(request.map(Bytes::from)).await?.map(without_expiry))
            }
        };
        let exchange = client
            .exchange_code(AuthorizationCode::new(code))
            .set_pkce_verifier(PkceCodeVerifier::new(pending.code_verifier));
        let tokens = match exchange.request_async(&call).await {
            Ok(tokens) => tokens,
            Err(RequestTokenError::ServerResponse(refusal)) => {
                bail!("the provider refused the code: {}", refusal.error())
            }
            Err(RequestTokenError::Request(error)) => {
                bail!("the provider cannot be reached: {error}")
            }
            Err(_) => bail!("the provider's answer is not a valid one with an ID token"),
        };
        let mut claims = self
            .issuer
            .verify(tokens.extra_fields().id_token.as_bytes(), &self.settings.client_id)
            .await?;
        ensure!(
            claims.get("nonce").is_some_and(|nonce| *nonce == pending.nonce),
            "the ID token is for another sign-in"
        );
        ensure!(
            claims.get("azp").is_none_or(|party| *party == self.settings.client_id),
            "the ID token is for another client"
        );

        // A provider may keep the ID token small, and tell the rest only when it is asked.
        let wanted =
            [self.settings.user_claim.as_deref().unwrap_or("email"), &self.settings.groups_claim];
        let is_lacking = wanted.iter().any(|name| claims.get(name).is_none());
        if let Some(url) = published.metadata.userinfo_endpoint.as_ref().filter(|_| is_lacking) {
            // The ID token may be enough. If it is not, the person is told which claim or role they lack.
            if let Err(error) =
                self.add_user_info(&mut claims, url, tokens.access_token().secret()).await
            {
                tracing::warn!("the identity provider's userinfo cannot be used: {error:#}");
            }
        }
        Ok(claims.person(self.settings)?)
    }

    async fn add_user_info(
        &self,
        claims: &mut Claims,
        url: &str,
        access_token: &str,
    ) -> anyhow::Result<()> {
        let request = Request::get(url)
            .header(AUTHORIZATION, format!("Bearer {access_token}"))
            .body(Bytes::new())?;
        let more: Map<String, Value> = self.issuer.call_for_json(request).await?;
        ensure!(more.get("sub") == claims.get("sub"), "it is about someone else");
        for (name, value) in more {
            claims.0.entry(name).or_insert(value);
        }
        Ok(())
    }

    async fn published(&self) -> anyhow::Result<Arc<Published>> {
        self.issuer
            .published(|_| true)
            .await
            .map_err(|_| anyhow!("the provider cannot be reached, as the gateway's log explains"))
    }

    fn client(&self, metadata: &Metadata) -> anyhow::Result<Client> {
        let endpoint = |url: &Option<String>| {
            url.clone().context("the provider has no endpoints for signing in")
        };
        let methods = metadata.token_endpoint_auth_methods_supported.as_ref();
        let takes_basic = methods
            .is_none_or(|methods| methods.iter().any(|method| method == "client_secret_basic"));
        let client = Client::<EndpointNotSet>::new(ClientId::new(self.settings.client_id.clone()))
            .set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody })
            .set_redirect_uri(RedirectUrl::new(self.settings.redirect_url.clone())?)
            .set_auth_uri(AuthUrl::new(endpoint(&metadata.authorization_endpoint)?)?)
            .set_token_uri(TokenUrl::new(endpoint(&metadata.token_endpoint)?)?);
        Ok(match &self.settings.client_secret {
            Some(secret) => client.set_client_secret(ClientSecret::new(secret.expose().into())),
            None => client,
        })
    }
}

/// Entra's first endpoint writes `expires_in` as a string, which `oauth2` refuses. Tacho has no use for it.
fn without_expiry(body: Bytes) -> Vec<u8> {
    let mut fields: Map<String, Value> = serde_json::from_slice(&body).unwrap_or_default();
    fields.remove("expires_in");
    Value::Object(fields).to_string().into()
}
