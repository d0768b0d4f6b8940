//! Lets pages on the configured origins call the proxy listener.

use std::time::Duration;

use http::Method;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::config::Cors;
use crate::response::exposed_headers;

pub(super) fn layer(cors: &Cors) -> Option<CorsLayer> {
    let origins = match &cors.origins[..] {
        [] => return None,
        origins if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        origins => AllowOrigin::list(origins.to_vec()),
    };
    let layer = CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST])
        // The SDKs send headers of their own, and a wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(exposed_headers())
        .max_age(Duration::from_secs(3600));
    Some(layer)
}
