//! The shapes that admin replies share.

use std::num::NonZeroU32;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::response;
use crate::store::DirectoryError;

const DEFAULT_LIMIT: u32 = 100;
const MAX_LIMIT: u32 = 1_000;

pub(super) type Answer<T> = Result<Json<T>, ApiError>;
pub(super) type Created<T> = Result<(StatusCode, Json<T>), ApiError>;

#[derive(Serialize)]
pub(super) struct List<T> {
    pub data: Vec<T>,
    /// What to pass as `after` for the next page.
    pub next: Option<String>,
}

/// The length of a page.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(from = "NonZeroU32")]
pub(super) struct Limit(Option<NonZeroU32>);

impl From<NonZeroU32> for Limit {
    fn from(asked: NonZeroU32) -> Limit {
        Limit(Some(asked))
    }
}

impl Limit {
    pub fn get(self) -> u32 {
        self.0.map_or(DEFAULT_LIMIT, u32::from).min(MAX_LIMIT)
    }

    /// How many to fetch, to learn whether there is another page.
    pub fn and_one_more(self) -> u32 {
        self.get() + 1
    }

    pub fn page<T>(self, mut found: Vec<T>, cursor: impl FnOnce(&T) -> String) -> List<T> {
        let has_more = found.len() > self.get() as usize;
        found.truncate(self.get() as usize);
        List { next: found.last().filter(|_| has_more).map(cursor), data: found }
    }
}

pub(super) fn bad_cursor() -> ApiError {
    ApiError::in_field(Code::InvalidValue, "after", "must be the 'next' of an earlier page")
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
