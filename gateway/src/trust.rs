//! Whom to trust when an upstream or a store speaks TLS.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

/// The system's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`. Read only if they are needed.
#[derive(Default)]
pub struct SystemRoots(OnceCell<Arc<RootCertStore>>);

pub fn client_config(
    ca_file: Option<&Path>,
    protocol: Option<&str>,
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
    let mut config = ClientConfig::builder_with_provider(tacho_engine::web::cryptography())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = Vec::from_iter(protocol.map(Vec::from));
    Ok(config)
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
    for certificate in CertificateDer::pem_file_iter(path)? {
        roots.add(certificate?)?;
    }
    if roots.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(roots) }
}
