//! The shapes that admin replies share.

use axum::Json;
pub(super) use axum::response::NoContent;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Serialize;
use tacho_core::api::error::{ApiError, Code};

use super::error::AdminError;

pub(super) type JsonResult<T> = Result<Json<T>, AdminError>;

pub(super) struct Created<T>(pub T);

/// Runs a change in a task of its own, so that what must follow it does even if the caller hangs up.
pub(super) async fn run_to_completion<T: Send + 'static>(
    change: impl Future<Output = Result<T, AdminError>> + Send + 'static,
) -> Result<T, AdminError> {
    let unfinished = |_| ApiError::new(Code::InternalError, "The change did not finish.");
    tokio::spawn(change).await.map_err(unfinished)?
}

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}
