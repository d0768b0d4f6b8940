//! `/admin/v1/keys[/{id}[/rotate]]`.

use std::convert::identity;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;

use super::extract::{Input, Path, Query};
use super::fields::{Models, Name, Notes, Sha256, Time, given, set, set_or_clear};
use super::reply::{Answer, Created, Limit, List, bad_cursor};
use crate::protocol::api_error::{ApiError, Code};
use crate::proxy::Gateway;
use crate::quota::limits::Limits;
use crate::store::{Actor, DirectoryError, Key, KeySettings, NewKey};

const MAX_OVERLAP_SECONDS: u64 = 366 * 24 * 3600;

/// The body of a creation or of a patch.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    tenant: Option<Name>,
    key_sha256: Option<Sha256>,
    #[serde(default, deserialize_with = "given")]
    name: Option<Option<Name>>,
    #[serde(default, deserialize_with = "given")]
    models: Option<Option<Models>>,
    #[serde(default, deserialize_with = "given")]
    limits: Option<Option<Limits>>,
    #[serde(default, deserialize_with = "given")]
    expires_at: Option<Option<Time>>,
    #[serde(default, deserialize_with = "given")]
    disabled: Option<bool>,
    #[serde(default, deserialize_with = "given")]
    metadata: Option<Option<Notes>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rotation {
    #[serde(default)]
    overlap_seconds: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    tenant: Option<String>,
    #[serde(default)]
    limit: Limit,
    #[serde(default)]
    after: String,
}

impl Fields {
    fn apply(self, settings: &mut KeySettings) {
        set_or_clear(&mut settings.limits, self.limits, identity);
        set_or_clear(&mut settings.models, self.models, |models| Some(models.0));
        set_or_clear(&mut settings.metadata, self.metadata, |notes| notes.0);
        set_or_clear(&mut settings.name, self.name, |name| Some(name.0));
        set_or_clear(&mut settings.expires_at, self.expires_at, |time| Some(time.0));
        set(&mut settings.disabled, self.disabled);
    }
}

pub(super) async fn create(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Input(mut fields): Input<Fields>,
) -> Created<NewKey> {
    let Name(tenant) = fields
        .tenant
        .take()
        .ok_or_else(|| ApiError::in_field(Code::MissingField, "tenant", "is required"))?;
    let adopted = fields.key_sha256.take().map(|digest| digest.0);
    let mut settings = KeySettings::default();
    fields.apply(&mut settings);
    match gateway.store.directory.create_key(actor, tenant, settings, adopted).await {
        Err(DirectoryError::NoSuchTenant) => {
            Err(ApiError::in_field(Code::NotFound, "tenant", "names no tenant"))
        }
        created => Ok((StatusCode::CREATED, Json(created?))),
    }
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> Answer<List<Key>> {
    let Search { tenant, limit, after } = search;
    if !after.is_empty() && !after.starts_with("key_") {
        return Err(bad_cursor());
    }
    let keys = gateway.store.directory.keys(tenant, after, limit.and_one_more()).await?;
    Ok(Json(limit.page(keys, |key| key.id.to_string())))
}

pub(super) async fn read(State(gateway): State<Arc<Gateway>>, Path(id): Path) -> Answer<Key> {
    Ok(Json(gateway.store.directory.key(id).await?))
}

pub(super) async fn update(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(id): Path,
    Input(fields): Input<Fields>,
) -> Answer<Arc<Key>> {
    let fixed = [("tenant", fields.tenant.is_some()), ("key_sha256", fields.key_sha256.is_some())];
    if let Some((name, _)) = fixed.into_iter().find(|(_, is_given)| *is_given) {
        return Err(ApiError::in_field(
            Code::InvalidValue,
            name,
            "cannot be changed; make another key",
        ));
    }
    Ok(Json(
        gateway.store.directory.update_key(actor, id, |settings| fields.apply(settings)).await?,
    ))
}

pub(super) async fn revoke(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(id): Path,
) -> Answer<Arc<Key>> {
    Ok(Json(gateway.store.directory.revoke_key(actor, id).await?))
}

pub(super) async fn rotate(
    State(gateway): State<Arc<Gateway>>,
    actor: Actor,
    Path(id): Path,
    Input(rotation): Input<Rotation>,
) -> Answer<NewKey> {
    if rotation.overlap_seconds > MAX_OVERLAP_SECONDS {
        return Err(ApiError::in_field(
            Code::InvalidValue,
            "overlap_seconds",
            "must be a year at most",
        ));
    }
    Ok(Json(
        gateway
            .store
            .directory
            .rotate_key(actor, id, Duration::from_secs(rotation.overlap_seconds))
            .await?,
    ))
}
