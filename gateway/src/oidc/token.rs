//! Checks a JSON Web Token against its issuer's keys.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use serde_json::Value;
use tacho_core::api::error::{ApiError, Code};

use super::issuer::Published;
use super::{Claims, Issuer};

/// How far the provider's clock may be from this one.
const LEEWAY_SECONDS: u64 = 5;

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    /// The text completes "The token …".
    #[error("the token {0}")]
    Invalid(String),
    #[error("the issuer's keys cannot be fetched: {0}")]
    IssuerUnavailable(String),
}

impl TokenError {
    pub fn invalid(problem: impl Into<String>) -> TokenError {
        TokenError::Invalid(problem.into())
    }

    /// `code` is that of an invalid token.
    pub fn into_api_error(self, code: Code) -> ApiError {
        match self {
            TokenError::Invalid(problem) => ApiError::new(code, format!("The token {problem}.")),
            // The cause is in the log. It names the operator's own hosts, and the caller is not known yet.
            TokenError::IssuerUnavailable(_) => ApiError::new(
                Code::IssuerUnavailable,
                "The token cannot be checked, since its issuer's keys cannot be fetched.",
            ),
        }
    }
}

/// A JWT is three parts with dots between, of which the first is a JSON object in base64.
pub fn looks_like_a_jwt(credential: &[u8]) -> bool {
    credential.starts_with(b"e") && credential.iter().filter(|byte| **byte == b'.').count() == 2
}

impl Issuer {
    /// The token's claims, if this issuer has signed it for `audience`, and it is valid now.
    pub async fn verify(
        self: &Arc<Self>,
        token: &[u8],
        audience: &str,
    ) -> Result<Claims, TokenError> {
        let (header, unverified) =
            unverified_parts(token).ok_or(TokenError::invalid("is not a valid JWT"))?;
        // With a symmetric algorithm, anyone could sign with the published key.
        let algorithm = header["alg"].as_str().and_then(|name| name.parse::<Algorithm>().ok());
        let algorithm = algorithm.filter(|algorithm| algorithm.family() != AlgorithmFamily::Hmac);
        let algorithm = algorithm.ok_or(TokenError::invalid(
            "is not signed with a public-key algorithm (its 'alg' must be such as RS256 or ES256)",
        ))?;
        if unverified["iss"].as_str().map(|name| name.trim_end_matches('/'))
            != Some(&self.settings.url)
        {
            return Err(TokenError::invalid("is from another issuer"));
        }
        let key_id = header["kid"].as_str();
        let has_key = |published: &Published| signing_keys(published, key_id).next().is_some();
        let published = self.published(has_key).await.map_err(TokenError::IssuerUnavailable)?;

        let mut validation = Validation::new(algorithm);
        validation.leeway = LEEWAY_SECONDS;
        validation.validate_nbf = true;
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&published.metadata.issuer]);
        validation.set_audience(&[audience]);
        let mut problem = "is signed with an unknown key id".to_owned();
        let keys =
            signing_keys(&published, key_id).filter_map(|key| DecodingKey::from_jwk(key).ok());
        for key in keys {
            match jsonwebtoken::decode(token, &key, &validation).map_err(|error| error.into_kind())
            {
                Ok(verified) => return Ok(Claims(verified.claims)),
                Err(kind) => match fault_in_claims(&kind) {
                    Some(fault) => return Err(TokenError::Invalid(fault)),
                    None => problem = "has a signature that is not valid".into(),
                },
            }
        }
        Err(TokenError::Invalid(problem))
    }
}

/// The header and the claims.
fn unverified_parts(token: &[u8]) -> Option<(Value, Value)> {
    let mut parts = token.split(|byte| *byte == b'.');
    let mut next =
        || serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(parts.next()?).ok()?).ok();
    Some((next()?, next()?))
}

/// A token that names no key may be signed with any.
fn signing_keys<'a>(
    published: &'a Published,
    key_id: Option<&'a str>,
) -> impl Iterator<Item = &'a Jwk> {
    published.keys.iter().filter(move |key| {
        key.common.public_key_use != Some(PublicKeyUse::Encryption)
            && key_id.is_none_or(|id| key.common.key_id.as_deref() == Some(id))
    })
}

/// `None` if the token did not get past its signature.
fn fault_in_claims(kind: &ErrorKind) -> Option<String> {
    Some(match kind {
        ErrorKind::ExpiredSignature => "has expired".into(),
        ErrorKind::ImmatureSignature => "is not valid yet".into(),
        ErrorKind::InvalidAudience => "is for another audience".into(),
        ErrorKind::InvalidIssuer => "is from another issuer".into(),
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            format!("has no valid '{name}' claim")
        }
        _ => return None,
    })
}
