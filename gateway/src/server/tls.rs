//! The listeners' certificates.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tacho_core::wire::text;
use tokio_rustls::TlsAcceptor;

use crate::config::{Config, Tls};

/// `None` for a listener without TLS.
pub struct Certificates {
    pub(super) proxy: Option<TlsAcceptor>,
    pub(super) admin: Option<TlsAcceptor>,
}

impl Certificates {
    pub fn read(config: &Config) -> anyhow::Result<Certificates> {
        Ok(Certificates {
            proxy: config.tls.as_ref().map(acceptor).transpose().context("[tls]")?,
            admin: config.admin_tls.as_ref().map(acceptor).transpose().context("admin.tls")?,
        })
    }
}

/// A parser's own errors are not repeated, since they may quote a line of the key.
fn acceptor(Tls { cert_file, key_file }: &Tls) -> anyhow::Result<TlsAcceptor> {
    let read = |path: &std::path::Path| {
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok(text::decode(&bytes).into_owned().into_bytes())
    };
    let cert_name = cert_file.display();
    let key_name = key_file.display();
    let chain =
        CertificateDer::pem_slice_iter(&read(cert_file)?).collect::<Result<Vec<_>, pem::Error>>();
    let chain = chain.unwrap_or_default();
    ensure!(!chain.is_empty(), "{cert_name} holds no whole PEM certificate");
    let key = PrivateKeyDer::from_pem_slice(&read(key_file)?)
        .map_err(|_| anyhow!("{key_name} holds no PEM private key, or only one with a password"))?;
    let mut config = ServerConfig::builder_with_provider(crate::net::tls::crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("{key_name} is not the key of the first certificate in {cert_name}")
            }
            other => anyhow!("{cert_name} and {key_name} cannot be used: {other}"),
        })?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
