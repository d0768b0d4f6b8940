//! The shapes that admin replies share.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Serialize;

use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::response;
use crate::store::DirectoryError;

pub(super) use axum::response::NoContent;

pub(super) type Answer<T> = Result<Json<T>, ApiError>;

pub(super) struct Created<T>(pub T);

/// Runs a change in a task of its own, so that what must follow it does even if the caller hangs up.
pub(super) async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    let unfinished = |_| ApiError::new(Code::InternalError, "The change did not finish.");
    tokio::spawn(change).await.map_err(unfinished)?
}

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        response::error(&self).map(Body::from)
    }
}

impl From<DirectoryError> for ApiError {
    fn from(error: DirectoryError) -> ApiError {
        match error {
            DirectoryError::NameTaken => ApiError::in_field(
                Code::AlreadyExists,
                "name",
                "is or was another tenant's, and a name is never reused",
            ),
            DirectoryError::SecretTaken => {
                ApiError::in_field(Code::AlreadyExists, "key_sha256", "is or was another key's")
            }
            DirectoryError::NoSuchTenant => {
                ApiError::new(Code::NotFound, "There is no tenant of that name.")
            }
            DirectoryError::NoSuchKey => {
                ApiError::new(Code::NotFound, "There is no key with that id.")
            }
            DirectoryError::Revoked => {
                ApiError::new(Code::KeyRevoked, "The key is revoked, which is final.")
            }
            DirectoryError::Store(error) => error.into(),
        }
    }
}
