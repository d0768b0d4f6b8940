//! The admin listener: the admin API, metrics and the dashboard.

mod activity;
mod adjustments;
mod benchmarks;
mod catalog;
mod cluster;
mod csv;
mod dashboard;
mod error;
mod extract;
mod fields;
mod keys;
mod metrics;
mod openapi;
mod paging;
mod patch;
mod performance;
mod reply;
mod requests;
mod routes;
mod statements;
mod tenants;
mod upstreams;
mod usage;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Method, Uri};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::headers::bearer_token;
use tacho_store::AdminTokens;

use self::error::AdminError;
use crate::app::Gateway;
use crate::response;

/// Names who makes a change, for the audit trail.
pub const ACTOR_HEADER: &str = "x-tacho-actor";

/// How many replicas may hold receipts that a report lacks.
pub const SILENT_REPLICAS_HEADER: &str = "x-tacho-silent-replicas";

pub fn router(gateway: Arc<Gateway>, tokens: AdminTokens) -> Router {
    let wrong_method = async || {
        AdminError(ApiError::new(Code::MethodNotAllowed, "This route does not take that method."))
    };
    routes::all()
        .router
        .route("/admin/v1/openapi.json", get(async || axum::Json(routes::all().document())))
        .fallback(async |method: Method, uri: Uri| {
            AdminError(response::no_such_route(&method, uri.path()))
        })
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state((gateway.clone(), Arc::new(tokens)), guard))
        .with_state(gateway)
}

async fn guard(
    State((gateway, tokens)): State<(Arc<Gateway>, Arc<AdminTokens>)>,
    request: Request,
    next: Next,
) -> Response {
    if let Some(health) = gateway.health(request.method(), request.uri().path()) {
        return health.map(Body::from);
    }
    if let Some(file) = dashboard::file(request.method(), request.uri().path()) {
        return file;
    }
    if let Err(error) = authorize(&tokens, &request) {
        return AdminError(error).into_response();
    }
    // What was changed through another replica a moment ago counts here too.
    if let Some(membership) = &gateway.store.membership
        && request.uri().path().starts_with("/admin/")
    {
        membership.refresh().await;
    }
    let mut response = next.run(request).await;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn authorize(tokens: &AdminTokens, request: &Request) -> Result<(), ApiError> {
    match bearer_token(request.headers()) {
        // Looked at first, so that one value given for both grants the lesser right.
        Some(presented) if tokens.read_only.matches(presented) => match *request.method() {
            Method::GET | Method::HEAD => Ok(()),
            _ => Err(ApiError::new(Code::ReadOnlyToken, "This token may only read.")),
        },
        Some(presented) if tokens.full.matches(presented) => Ok(()),
        _ => Err(ApiError::new(
            Code::InvalidAdminToken,
            "This needs the admin token, as 'Authorization: Bearer TOKEN'.",
        )),
    }
}
