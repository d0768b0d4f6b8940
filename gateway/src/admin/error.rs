//! The admin API's errors, and how those of the store are worded.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use tacho_core::api::error::{ApiError, Code};
use tacho_store::apply::ApplyError;
use tacho_store::ledger::AdjustmentError;
use tacho_store::ledger::usage::ReportError;
use tacho_store::{DirectoryError, StoreError};

use crate::response;

/// An [`ApiError`] that a handler can return to axum.
pub(super) struct AdminError(pub ApiError);

pub(super) fn no_such(thing: &str) -> AdminError {
    AdminError(ApiError::new(Code::NotFound, format!("There is no {thing} with that id.")))
}

impl IntoResponse for AdminError {
    fn into_response(self) -> Response {
        response::error(&self.0).map(Body::from)
    }
}

impl From<ApiError> for AdminError {
    fn from(error: ApiError) -> AdminError {
        AdminError(error)
    }
}

impl From<StoreError> for AdminError {
    fn from(error: StoreError) -> AdminError {
        AdminError(error.into())
    }
}

impl From<DirectoryError> for AdminError {
    fn from(error: DirectoryError) -> AdminError {
        AdminError(match error {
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
            DirectoryError::MadeWithOtherSettings(id) => ApiError::new(
                Code::AlreadyExists,
                format!("An earlier try has made the key {id} already, with other settings."),
            ),
            DirectoryError::Revoked => {
                ApiError::new(Code::KeyRevoked, "The key is revoked, which is final.")
            }
            DirectoryError::TooManyKeys | DirectoryError::TooManySecrets => {
                ApiError::new(Code::TooManyKeys, format!("The key cannot be made, since {error}."))
            }
            DirectoryError::Store(error) => error.into(),
        })
    }
}

impl From<ApplyError> for AdminError {
    fn from(error: ApplyError) -> AdminError {
        match error {
            ApplyError::Entry { field, problem } => {
                let error = ApiError::new(Code::InvalidValue, format!("'{field}' {problem}."));
                AdminError(ApiError {
                    param: Some(field.into()),
                    status: http::StatusCode::CONFLICT,
                    ..error
                })
            }
            ApplyError::Directory(error) => error.into(),
        }
    }
}

impl From<AdjustmentError> for AdminError {
    fn from(error: AdjustmentError) -> AdminError {
        AdminError(match error {
            AdjustmentError::NoSuchTenant => {
                ApiError::in_field(Code::NotFound, "tenant", "names no tenant")
            }
            AdjustmentError::NoSuchKey => {
                ApiError::in_field(Code::NotFound, "key_id", "names no key of that tenant")
            }
            AdjustmentError::Repeated(id) => ApiError::in_field(
                Code::AlreadyExists,
                "reference",
                format!("is already that of {id}"),
            ),
            AdjustmentError::Overflow => ApiError {
                status: http::StatusCode::CONFLICT,
                ..ApiError::in_field(
                    Code::InvalidValue,
                    "cost",
                    "or 'tokens' would take a total past what can be kept",
                )
            },
            AdjustmentError::Store(error) => error.into(),
        })
    }
}

impl From<ReportError> for AdminError {
    fn from(error: ReportError) -> AdminError {
        AdminError(match error {
            ReportError::TooManyGroups => {
                let problem =
                    format!("asks too much: {error}. Narrow the report by time or by tenant");
                ApiError::in_field(Code::InvalidValue, "group_by", problem)
            }
            ReportError::Pruned(_) => {
                let problem = format!("and 'to' must fall on quarters of an hour, since {error}");
                ApiError::in_field(Code::InvalidValue, "from", problem)
            }
            ReportError::Backfilling(_) => {
                ApiError::new(Code::LedgerUnavailable, format!("This cannot be told yet: {error}."))
            }
            ReportError::Store(error) => error.into(),
        })
    }
}
