//! Extractors whose errors have the API's own shape.

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;
use serde::de::DeserializeOwned;
use tacho_core::api::error::{ApiError, Code, excerpt};
use tacho_store::Actor;

use super::error::AdminError;

const MAX_BODY_BYTES: usize = 1 << 20;

/// A JSON body, whatever its content type says, since `curl -d` says it is a form.
pub(super) struct Input<T>(pub T);

pub(super) struct Query<T>(pub T);

pub(super) struct Path(pub String);

/// Who the audit trail says made the call.
pub(super) struct Operator(pub Actor);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Input<T> {
    type Rejection = AdminError;

    async fn from_request(request: Request, _: &S) -> Result<Self, AdminError> {
        let body = axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES).await;
        let body = body.map_err(|_| {
            ApiError::new(
                Code::RequestTooLarge,
                "The request body is over 1 MiB, or was cut short.",
            )
        })?;
        let body = if body.is_empty() { "{}".into() } else { body };
        // serde would take a list for the struct, field by field.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(ApiError::new(
                Code::InvalidJson,
                "The request body must be a JSON object.",
            )
            .into());
        }
        axum::Json::from_bytes(&body).map(|json| Input(json.0)).map_err(|rejection| {
            let is_syntax =
                matches!(rejection, axum::extract::rejection::JsonRejection::JsonSyntaxError(_));
            invalid(
                if is_syntax { Code::InvalidJson } else { Code::InvalidValue },
                "request body",
                &rejection.body_text(),
            )
        })
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = AdminError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, AdminError> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query
            .map(|query| Query(query.0))
            .map_err(|rejection| invalid(Code::InvalidValue, "query", &rejection.body_text()))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Path {
    type Rejection = AdminError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, AdminError> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Path(path.0))
            .map_err(|_| ApiError::new(Code::NotFound, "The path is not valid UTF-8.").into())
    }
}

impl<S: Sync> FromRequestParts<S> for Operator {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        let named = parts.headers.get(super::ACTOR_HEADER).filter(|name| !name.is_empty());
        Ok(Operator(Actor(named.map_or("admin".into(), |name| {
            excerpt(&String::from_utf8_lossy(name.as_bytes()), 256)
        }))))
    }
}

/// axum opens its messages with a clause about its own workings.
fn invalid(code: Code, what: &str, rejection: &str) -> AdminError {
    let cause = rejection.split_once(": ").map_or(rejection, |(_, cause)| cause);
    // The cause opens with the path of the field, if there is one to blame.
    let path = cause.split_once(": ").map(|(path, _)| path).filter(|path| !path.contains(' '));
    let missing = || cause.strip_prefix("missing field `")?.split('`').next();
    let param = path.or_else(missing).filter(|_| code != Code::InvalidJson);
    let message = format!("The {what} is not valid: {}.", excerpt(cause, 1_000));
    let param = param.map(|path| excerpt(path, 256).into());
    AdminError(ApiError { param, ..ApiError::new(code, message) })
}
