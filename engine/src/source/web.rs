//! A plain, blocking HTTP client, for downloading models.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const USER_AGENT: &str = concat!("tacho/", env!("CARGO_PKG_VERSION"));

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A client for calls to `url`. It follows no redirect, and takes any status for an answer.
pub(super) fn agent(url: &str, timeout: Duration) -> Agent {
    agent_with(tls(url.starts_with("http://") && is_on_this_machine(url)), url, timeout)
}

/// The same, for a call that is let follow redirects, which may lead anywhere.
pub(super) fn redirecting_agent(url: &str, timeout: Duration) -> Agent {
    agent_with(tls(false), url, timeout)
}

fn agent_with(tls: TlsConfig, url: &str, timeout: Duration) -> Agent {
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(USER_AGENT)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_global(Some(timeout))
        .tls_config(tls);
    if is_on_this_machine(url) { config.proxy(None) } else { config }.build().new_agent()
}

fn is_on_this_machine(url: &str) -> bool {
    let is_loopback = |host: &str| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    };
    url.parse::<Uri>().is_ok_and(|url| url.host().is_some_and(is_loopback))
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but builds with a C compiler alone"
)]
fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reading the roots takes longer than a call on loopback does.
fn tls(is_unused: bool) -> TlsConfig {
    let roots = if is_unused { Vec::new() } else { rustls_native_certs::load_native_certs().certs };
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect::<Vec<_>>();
    TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(cryptography())
        .build()
}
