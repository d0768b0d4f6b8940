//! `GET /admin/v1/me`: who is calling, and the few settings that a client of this API needs.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use http::header::HOST;
use http::uri::Authority;
use http::{HeaderMap, Uri};
use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::quota::limits::Fraction;

use super::access::Principal;
use crate::app::Gateway;
use crate::config::Config;

/// Where the proxy listener is bound, which is not in the configuration if the system chose the port.
#[derive(Clone, Copy)]
pub(super) struct ProxyAddress(pub SocketAddr);

#[derive(Serialize, JsonSchema)]
pub(super) struct Me {
    #[serde(flatten)]
    principal: Principal,
    currency: String,
    /// The share at which a budget warns, unless it has its own.
    warn_at: Fraction,
    /// What an OpenAI client should be given as its base URL.
    base_url: String,
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Extension(principal): Extension<Principal>,
    Extension(ProxyAddress(address)): Extension<ProxyAddress>,
    uri: Uri,
    headers: HeaderMap,
) -> Json<Me> {
    let config = &gateway.setup().config;
    let in_header = || headers.get(HOST)?.to_str().ok()?.parse().ok();
    let called = uri.authority().cloned().or_else(in_header);
    Json(Me {
        principal,
        currency: gateway.currency.clone(),
        warn_at: config.warnings.warn_at,
        base_url: base_url(config, address, called),
    })
}

/// A listener on every address is reached under the name that the caller used for this one.
fn base_url(config: &Config, listening: SocketAddr, called: Option<Authority>) -> String {
    if let Some(url) = &config.public_url {
        return url.to_string();
    }
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    match called.filter(|_| listening.ip().is_unspecified()) {
        Some(called) => format!("{scheme}://{}:{}/v1", called.host(), listening.port()),
        None => format!("{scheme}://{listening}/v1"),
    }
}
