//! The admin listener: the admin API and metrics.

mod access;
mod extract;
mod reply;
mod requests;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method, Uri};

use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::headers::bearer_token;
use crate::proxy::{Gateway, response};
use crate::store::AdminToken;
use crate::telemetry::{Metrics, Snapshot};

pub fn router(gateway: Arc<Gateway>, token: AdminToken) -> Router {
    let wrong_method =
        async || ApiError::new(Code::MethodNotAllowed, "This route does not take that method.");
    Router::new()
        .route("/admin/v1/tenants", post(access::create_tenant))
        .route("/admin/v1/keys", post(access::create_key))
        .route("/admin/v1/requests", get(requests::list))
        .route("/admin/v1/requests/{id}", get(requests::read))
        .route("/metrics", get(metrics))
        .route("/metrics/cache", get(cache))
        .fallback(async |method: Method, uri: Uri| response::no_such_route(&method, uri.path()))
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state((gateway.clone(), Arc::new(token)), guard))
        .with_state(gateway)
}

async fn guard(
    State((gateway, token)): State<(Arc<Gateway>, Arc<AdminToken>)>,
    request: Request,
    next: Next,
) -> Response {
    if let Some(health) = gateway.health(request.method(), request.uri().path()) {
        return health.map(Body::from);
    }
    if !bearer_token(request.headers()).is_some_and(|presented| token.matches(presented)) {
        let message = "This needs the admin token, as 'Authorization: Bearer TOKEN'.";
        return ApiError::new(Code::InvalidAdminToken, message).into_response();
    }
    let mut response = next.run(request).await;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

async fn metrics(State(gateway): State<Arc<Gateway>>) -> impl IntoResponse {
    let text = gateway
        .telemetry
        .metrics
        .render(gateway.requests_in_flight(), gateway.store.ledger.is_available());
    ([(CONTENT_TYPE, Metrics::CONTENT_TYPE)], text)
}

async fn cache(State(gateway): State<Arc<Gateway>>) -> axum::Json<Snapshot> {
    axum::Json(gateway.telemetry.snapshot())
}
