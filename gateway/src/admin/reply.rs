//! The shapes that admin replies share.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::protocol::api_error::ApiError;
use crate::proxy::response;

#[derive(Serialize)]
pub(super) struct List<T> {
    pub data: Vec<T>,
    /// What to pass as `after` for the next page.
    pub next: Option<String>,
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        response::error(&self).map(Body::from)
    }
}
