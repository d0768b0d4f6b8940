//! The admin listener: the admin API, metrics and the dashboard.

mod access;
mod activity;
mod adjustments;
mod apply;
mod benchmarks;
mod catalog;
mod cluster;
mod cookies;
mod csv;
mod dashboard;
mod end_users;
mod error;
mod explain;
mod extract;
mod fields;
mod json_or_toml;
mod keys;
mod me;
mod metrics;
mod models;
mod openapi;
mod paging;
mod patch;
mod performance;
mod playground;
mod reply;
mod requests;
mod routes;
mod sign_in;
mod statements;
mod status;
mod tenants;
mod upstreams;
mod usage;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Method, Uri};
use tacho_core::api::error::{ApiError, Code};
use tacho_store::AdminTokens;

use self::access::{Access, Policy};
pub use self::apply::Manifest;
use self::error::AdminError;
pub use self::usage::own_usage;
use crate::app::Gateway;
use crate::response;

/// Names who makes a change, for the audit trail.
pub const ACTOR_HEADER: &str = "x-tacho-actor";

/// How many replicas may hold receipts that a report lacks.
pub const SILENT_REPLICAS_HEADER: &str = "x-tacho-silent-replicas";

const OPENAPI_PATH: &str = "/admin/v1/openapi.json";

pub fn router(gateway: Arc<Gateway>, tokens: AdminTokens, proxy: SocketAddr) -> Router {
    let wrong_method = async || {
        AdminError(ApiError::new(Code::MethodNotAllowed, "This route does not take that method."))
    };
    let api = routes::all();
    let mut rules = api.rules();
    rules.push((("GET", OPENAPI_PATH), Access::Everyone));
    let policy = Policy { gateway: gateway.clone(), tokens, rules };
    api.router
        .route(OPENAPI_PATH, get(async || axum::Json(routes::all().document())))
        .fallback(async |method: Method, uri: Uri| {
            AdminError(response::no_such_route(&method, uri.path()))
        })
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::new(policy), access::guard))
        .layer(Extension(me::ProxyAddress(proxy)))
        .merge(sign_in::browser_routes())
        .layer(from_fn_with_state(gateway.clone(), serve_public_paths))
        .with_state(gateway)
}

/// Answers health checks and serves the dashboard's files, and keeps every other reply out of caches.
async fn serve_public_paths(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    if let Some(health) = gateway.health(request.method(), request.uri().path()) {
        return health.map(Body::from);
    }
    if let Some(file) = dashboard::file(request.method(), request.uri().path()) {
        return file;
    }
    let mut response = next.run(request).await;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
