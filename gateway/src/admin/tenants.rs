//! `/admin/v1/tenants[/{name}]`.

use std::convert::identity;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;

use super::extract::{Input, Path, Query};
use super::fields::{Models, Name, Notes, given, hex_decoded, set, set_or_clear};
use super::reply::{Answer, Created, Limit, List};
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::Gateway;
use crate::quota::calendar::Zone;
use crate::quota::limits::Limits;
use crate::store::{Actor, Tenant, TenantSettings};

/// The body of a creation or of a patch.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    #[serde(default, deserialize_with = "given")]
    name: Option<Name>,
    #[serde(default, deserialize_with = "given")]
    models: Option<Option<Models>>,
    #[serde(default, deserialize_with = "given")]
    limits: Option<Option<Limits>>,
    #[serde(default, deserialize_with = "given")]
    timezone: Option<Option<Zone>>,
    #[serde(default, deserialize_with = "given")]
    allow_external: Option<bool>,
    #[serde(default, deserialize_with = "given")]
    metadata: Option<Option<Notes>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    #[serde(default)]
    limit: Limit,
    #[serde(default)]
    after: String,
}

impl Fields {
    fn apply(self, settings: &mut TenantSettings) {
        set_or_clear(&mut settings.limits, self.limits, identity);
        set_or_clear(&mut settings.models, self.models, |models| Some(models.0));
        set_or_clear(&mut settings.metadata, self.metadata, |notes| notes.0);
        set_or_clear(&mut settings.timezone, self.timezone, identity);
        set(&mut settings.allow_external, self.allow_external);
    }
}

pub(super) async fn create(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Input(mut fields): Input<Fields>,
) -> Created<Arc<Tenant>> {
    let Name(name) = fields
        .name
        .take()
        .ok_or_else(|| ApiError::in_field(Code::MissingField, "name", "is required"))?;
    let mut settings = TenantSettings::default();
    fields.apply(&mut settings);
    Ok((
        StatusCode::CREATED,
        Json(gateway.store.directory.create_tenant(actor, name, settings).await?),
    ))
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> Answer<List<Tenant>> {
    // A name is any text, and a cursor must be safe to put in a query as it is.
    let after = hex_decoded(&search.after)
        .and_then(|name| String::from_utf8(name).ok())
        .ok_or_else(super::reply::bad_cursor)?;
    let tenants = gateway.store.directory.tenants(after, search.limit.and_one_more()).await?;
    Ok(Json(
        search.limit.page(tenants, |tenant| {
            tenant.name.bytes().map(|byte| format!("{byte:02x}")).collect()
        }),
    ))
}

pub(super) async fn read(State(gateway): State<Arc<Gateway>>, Path(name): Path) -> Answer<Tenant> {
    Ok(Json(gateway.store.directory.tenant(name).await?))
}

pub(super) async fn update(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(name): Path,
    Input(fields): Input<Fields>,
) -> Answer<Arc<Tenant>> {
    if fields.name.as_ref().is_some_and(|given| given.0 != name) {
        return Err(ApiError::in_field(
            Code::InvalidValue,
            "name",
            "cannot be changed, since receipts carry it",
        ));
    }
    Ok(Json(
        gateway
            .store
            .directory
            .update_tenant(actor, name, |settings| fields.apply(settings))
            .await?,
    ))
}

pub(super) async fn delete(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(name): Path,
) -> Result<StatusCode, ApiError> {
    gateway.store.directory.delete_tenant(actor, name).await?;
    Ok(StatusCode::NO_CONTENT)
}
