//! AWS Signature Version 4 for Bedrock, on aws-sigv4.

use std::time::SystemTime;

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::identity::Identity;
use http::header::HOST;
use http::{HeaderMap, HeaderValue, Method, Uri};
use ring::digest;

use crate::bedrock;

/// What a signature needs beside the request's head.
#[derive(Clone, Copy, Debug)]
pub struct Signing<'a> {
    pub region: &'a str,
    /// From [`body_sha256`], over the bytes that are sent.
    pub body_sha256: [u8; 32],
}

/// The SHA-256 of a body that is held in pieces.
pub fn body_sha256(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    for piece in pieces {
        context.update(piece.as_ref());
    }
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

#[derive(Clone)]
pub(crate) struct Signer(Identity);

impl Signer {
    pub fn new(keys: aws_credential_types::Credentials) -> Self {
        Self(keys.into())
    }

    pub fn sign(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &mut HeaderMap,
        signing: Signing<'_>,
        now: SystemTime,
    ) -> Result<(), &'static str> {
        let authority =
            uri.authority().filter(|_| uri.scheme().is_some()).ok_or("its URI is not absolute")?;
        headers.remove("x-amz-date");
        headers.remove("x-amz-security-token");

        // Only what AWS demands is signed, so that a proxy or the HTTP client may change the other headers.
        let mut signed = Vec::new();
        if !headers.contains_key(HOST) {
            signed.push((HOST.as_str(), authority.as_str()));
        }
        for (name, value) in
            headers.iter().filter(|(name, _)| *name == HOST || name.as_str().starts_with("x-amz-"))
        {
            signed.push((
                name.as_str(),
                value.to_str().map_err(|_| "a header that must be signed is not ASCII")?,
            ));
        }

        let body = SignableBody::Precomputed(hex::encode(signing.body_sha256));
        let request =
            SignableRequest::new(method.as_str(), uri.to_string(), signed.into_iter(), body)
                .map_err(|_| "its URI is invalid")?;
        let parameters = SigningParams::builder()
            .identity(&self.0)
            .region(signing.region)
            .name(bedrock::signing_name(authority.host()))
            .time(now)
            // The defaults encode the path a second time, as every service but S3 expects.
            .settings(SigningSettings::default())
            .build()
            .expect("every parameter is set");
        let (instructions, _) =
            sign(request, &parameters.into()).map_err(|_| "a header is invalid")?.into_parts();

        for header in instructions.into_parts().0 {
            let mut value =
                HeaderValue::try_from(header.value()).map_err(|_| "its AWS region is invalid")?;
            value.set_sensitive(header.name() != "x-amz-date");
            headers.insert(header.name(), value);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use aws_credential_types::Credentials;
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct Vector {
        method: String,
        url: String,
        region: String,
        body: String,
        session_token: Option<String>,
        authorization: String,
    }

    fn signer(session_token: Option<String>) -> Signer {
        Signer::new(Credentials::new(
            "AKIDEXAMPLE",
            "example-secret-key",
            session_token,
            None,
            "test",
        ))
    }

    /// botocore signed these vectors, in `tests/data/make.py`.
    #[test]
    fn signatures_equal_botocores() {
        let vectors: Vec<Vector> =
            serde_json::from_str(include_str!("../tests/data/sigv4.json")).unwrap();
        let now = UNIX_EPOCH + Duration::from_secs(1_767_225_600);
        for vector in vectors {
            let (head, tail) = vector.body.split_at(vector.body.len() / 2);
            let signing =
                Signing { region: &vector.region, body_sha256: body_sha256([head, "", tail]) };
            let method = vector.method.parse().unwrap();
            let uri = vector.url.parse().unwrap();
            let mut headers = HeaderMap::new();
            headers.insert("user-agent", HeaderValue::from_static("unsigned"));

            // A retry must not keep anything of the attempt before it.
            signer(Some("earlier".into()))
                .sign(&method, &uri, &mut headers, signing, UNIX_EPOCH)
                .unwrap();
            signer(vector.session_token.clone())
                .sign(&method, &uri, &mut headers, signing, now)
                .unwrap();

            assert_eq!(headers["authorization"], vector.authorization, "{uri}");
            assert_eq!(headers["x-amz-date"], "20260101T000000Z");
            let token = headers.get("x-amz-security-token").map(|token| token.to_str().unwrap());
            assert_eq!(token, vector.session_token.as_deref());
        }
    }

    #[test]
    fn a_relative_uri_or_a_bad_region_is_an_error() {
        for (uri, region) in
            [("/model/m/invoke", "us-east-1"), ("https://bedrock.test/", "us\neast")]
        {
            let signing = Signing { region, body_sha256: [0; 32] };
            let uri = uri.parse().unwrap();
            assert!(
                signer(None)
                    .sign(&Method::POST, &uri, &mut HeaderMap::new(), signing, UNIX_EPOCH)
                    .is_err()
            );
        }
    }
}
