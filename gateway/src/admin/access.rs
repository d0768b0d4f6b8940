//! Creating tenants and keys.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;

use super::extract::Input;
use crate::config::is_valid_name;
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::Gateway;
use crate::store::{DirectoryError, NewKey, Tenant};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantInput {
    name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyInput {
    tenant: String,
    name: Option<String>,
}

type Created<T> = Result<(StatusCode, Json<T>), ApiError>;

pub(super) async fn create_tenant(
    State(gateway): State<Arc<Gateway>>,
    Input(input): Input<TenantInput>,
) -> Created<Tenant> {
    check_name(&input.name)?;
    Ok((StatusCode::CREATED, Json(gateway.store.directory.create_tenant(input.name).await?)))
}

pub(super) async fn create_key(
    State(gateway): State<Arc<Gateway>>,
    Input(input): Input<KeyInput>,
) -> Created<NewKey> {
    input.name.as_deref().map_or(Ok(()), check_name)?;
    Ok((
        StatusCode::CREATED,
        Json(gateway.store.directory.create_key(input.tenant, input.name).await?),
    ))
}

fn check_name(name: &str) -> Result<(), ApiError> {
    let problem = "must have 1 to 256 bytes and no control characters";
    if is_valid_name(name) {
        Ok(())
    } else {
        Err(ApiError::in_field(Code::InvalidValue, "name", problem))
    }
}

impl From<DirectoryError> for ApiError {
    fn from(error: DirectoryError) -> ApiError {
        match error {
            DirectoryError::NameTaken => {
                ApiError::in_field(Code::AlreadyExists, "name", "is taken by another tenant")
            }
            DirectoryError::NoSuchTenant => {
                ApiError::in_field(Code::NotFound, "tenant", "names no tenant")
            }
            DirectoryError::Store(error) => error.into(),
        }
    }
}
