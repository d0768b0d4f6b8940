//! What reqsign leaves to its host: HTTP, files, programs, the environment and cryptography.

use bytes::Bytes;
use http::{Request, Response};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv,
};
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use ring::{digest, hmac};
use rustls_pki_types::PrivateKeyDer;
use rustls_pki_types::pem::PemObject;

use crate::body_sha256;
use crate::provider::client::{Client, REQUEST_TIMEOUT};
use crate::provider::run;

pub fn new(client: Client) -> Context {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        // reqsign would look for gcloud's file under XDG_CONFIG_HOME, which gcloud itself ignores.
        .filter(|(name, value)| !value.is_empty() && name != "XDG_CONFIG_HOME");
    Context::new()
        .with_env(StaticEnv { home_dir: std::env::home_dir(), envs: variables.collect() })
        .with_http_send(client)
        .with_file_read(Host)
        .with_command_execute(Host)
        .with_crypto(Ring)
}

impl HttpSend for Client {
    async fn http_send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        self.send(request, REQUEST_TIMEOUT).await.map_err(Error::unexpected)
    }
}

#[derive(Debug)]
struct Host;

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        tokio::fs::read(path).await.map_err(|error| {
            // A key's JSON is often put where its path belongs, and must not be shown.
            let name = if path.contains(['{', '\n']) || path.len() > 256 {
                "a file whose path looks like a key"
            } else {
                path
            };
            // reqsign tells a missing file by the error's source.
            Error::config_invalid(format!("cannot read {name}: {error}")).with_source(error)
        })
    }
}

impl CommandExecute for Host {
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> Result<CommandOutput> {
        let output = run(program, arguments).await?;
        // reqsign would quote the program's errors, which could hold its token.
        Ok(CommandOutput {
            status: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr: Vec::new(),
        })
    }
}

/// reqsign's own backend would add RustCrypto's crates, and the gateway has ring already.
#[derive(Debug)]
struct Ring;

impl CryptoProvider for Ring {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        to_array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        Ok(body_sha256([input]))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, private_key_pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let key = match PrivateKeyDer::from_pem_slice(private_key_pem) {
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            _ => None,
        };
        let key = key.ok_or_else(|| {
            Error::config_invalid("`private_key` is not a PEM RSA key of 2048 bits or more")
        })?;
        let mut signature = vec![0; key.public().modulus_len()];
        key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature)
            .map_err(|_| Error::unexpected("RSA signing failed"))?;
        Ok(signature)
    }
}

fn to_array<const N: usize>(digest: impl AsRef<[u8]>) -> Result<[u8; N]> {
    digest.as_ref().try_into().map_err(|_| Error::unexpected("a digest has the wrong length"))
}
