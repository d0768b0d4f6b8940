//! A credential, and how it goes on a request.

use std::fmt;
use std::time::SystemTime;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use crate::sigv4::{Signer, Signing};

const QUOTA_PROJECT: HeaderName = HeaderName::from_static("x-goog-user-project");

/// A bearer token, or AWS keys.
#[derive(Clone)]
pub struct Credential {
    scheme: Scheme,
    expires_at: Option<SystemTime>,
    secrets: Vec<String>,
}

#[derive(Clone)]
enum Scheme {
    Bearer { authorization: HeaderValue, quota_project: Option<HeaderValue> },
    SigV4(Signer),
}

/// Why a request could not be authorised.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthorizeError {
    #[error("the credentials have expired")]
    Expired,
    #[error("the request cannot be signed: {0}")]
    Unsignable(&'static str),
}

impl Credential {
    /// Fails if the token is empty, or if it or the project cannot be a header's value.
    pub(crate) fn bearer(
        token: &str,
        expires_at: Option<SystemTime>,
        quota_project: Option<&str>,
    ) -> Result<Self, String> {
        let authorization =
            HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| !token.is_empty());
        let mut authorization =
            authorization.ok_or("the token is empty or has control characters")?;
        authorization.set_sensitive(true);
        let quota_project = quota_project.map(HeaderValue::try_from).transpose();
        let quota_project =
            quota_project.map_err(|_| "the quota project has control characters")?;
        Ok(Self {
            scheme: Scheme::Bearer { authorization, quota_project },
            expires_at,
            secrets: vec![token.into()],
        })
    }

    /// Fails if the keys cannot go in headers.
    pub(crate) fn aws(keys: aws_credential_types::Credentials) -> Result<Self, String> {
        let secrets =
            [Some(keys.secret_access_key()), keys.session_token(), Some(keys.access_key_id())];
        let secrets: Vec<String> = secrets
            .into_iter()
            .flatten()
            .filter(|secret| !secret.is_empty())
            .map(String::from)
            .collect();
        // Keys that cannot go in a header would fail every request, so they fail the fetch instead.
        if !secrets.iter().all(|secret| secret.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(
                "the keys have spaces, control characters or characters outside ASCII".into()
            );
        }
        Ok(Self { expires_at: keys.expiry(), scheme: Scheme::SigV4(Signer::new(keys)), secrets })
    }

    /// `None` if the source gave no expiry. Such keys may still be rotated or expire, so fetch them again regularly.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
    }

    /// Whether [`authorize`](Self::authorize) needs a [`Signing`]. If not, the body need not be hashed.
    pub fn signs_requests(&self) -> bool {
        matches!(self.scheme, Scheme::SigV4(_))
    }

    /// The strings to redact from an upstream's errors. AWS quotes the session token when it refuses a signature.
    pub fn secrets(&self) -> &[String] {
        &self.secrets
    }

    /// Sets the headers that authorise a request, replacing any from an earlier attempt.
    ///
    /// A signature covers the method, the path and query, the body, the host and any `x-amz-*` headers. The host is
    /// the `Host` header, or without one the URI's authority as written. Other headers may change afterwards.
    pub fn authorize(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &mut HeaderMap,
        signing: Option<Signing<'_>>,
        now: SystemTime,
    ) -> Result<(), AuthorizeError> {
        if self.has_expired(now) {
            return Err(AuthorizeError::Expired);
        }
        match &self.scheme {
            Scheme::Bearer { authorization, quota_project } => {
                headers.insert(AUTHORIZATION, authorization.clone());
                if let Some(project) = quota_project {
                    headers.insert(QUOTA_PROJECT, project.clone());
                }
                Ok(())
            }
            Scheme::SigV4(signer) => {
                let signing =
                    signing.ok_or(AuthorizeError::Unsignable("its AWS region is unknown"))?;
                signer.sign(method, uri, headers, signing, now).map_err(AuthorizeError::Unsignable)
            }
        }
    }

    pub(crate) fn has_expired(&self, now: SystemTime) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Credential")
            .field("signs_requests", &self.signs_requests())
            .field("expires_at", &self.expires_at)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use aws_credential_types::Credentials;

    use super::*;

    #[test]
    fn an_expired_credential_authorizes_nothing() {
        let now = SystemTime::now();
        let credential = Credential::bearer("token", Some(now), None).unwrap();
        let mut headers = HeaderMap::new();
        let result = credential.authorize(&Method::GET, &Uri::default(), &mut headers, None, now);
        assert_eq!(result, Err(AuthorizeError::Expired));
        assert!(headers.is_empty());
    }

    #[test]
    fn debug_shows_no_secret() {
        let keys = Credential::aws(Credentials::new(
            "hidden-1",
            "hidden-2",
            Some("hidden-3".into()),
            None,
            "test",
        ));
        let token = Credential::bearer("hidden-4", None, None);
        assert!(!format!("{keys:?} {token:?}").contains("hidden"));
        assert_eq!(keys.unwrap().secrets(), ["hidden-2", "hidden-3", "hidden-1"]);
    }

    #[test]
    fn secrets_that_cannot_go_in_a_header_are_refused() {
        assert!(Credential::bearer("", None, None).is_err());
        assert!(Credential::bearer("a\nb", None, None).is_err());
        assert!(
            Credential::aws(Credentials::new("id", "key", Some("a\nb".into()), None, "test"))
                .is_err()
        );
    }
}
