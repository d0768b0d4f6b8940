//! The TLS settings of outgoing connections: the cryptography, and which certificates are trusted.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tacho_core::wire::text;

/// The system's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`. Read only if they are needed.
#[derive(Default)]
pub struct SystemRoots(OnceCell<Arc<RootCertStore>>);

pub fn client_config(
    ca_file: Option<&Path>,
    alpn_protocols: &[&str],
    system: &SystemRoots,
) -> Result<ClientConfig, String> {
    let roots = match ca_file {
        Some(path) => {
            Arc::new(roots_in(path).map_err(|why| format!("ca_file {}: {why}", path.display()))?)
        }
        None => system.0.get_or_init(system_roots).clone(),
    };
    if roots.is_empty() {
        return Err("no trusted certificates were found; install ca-certificates, or set SSL_CERT_FILE or ca_file".into());
    }
    let mut config = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = alpn_protocols.iter().map(|&name| name.into()).collect();
    Ok(config)
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn is_tls_failure(error: &std::io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>())
}

fn system_roots() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
}

fn roots_in(path: &Path) -> Result<RootCertStore, Box<dyn std::error::Error>> {
    let mut roots = RootCertStore::empty();
    for certificate in
        CertificateDer::pem_slice_iter(text::decode(&std::fs::read(path)?).as_bytes())
    {
        roots.add(certificate?)?;
    }
    if roots.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(roots) }
}
