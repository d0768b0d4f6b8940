//! `/admin/v1/keys[/{id}[/rotate, /quota]]`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::limits::Limits;
use tacho_core::quota::{Labels, QuotaStatus, Scope};
use tacho_core::schema;
use tacho_core::wire::strict::{Object, Whole};
use tacho_store::{
    DirectoryError, Key, KeyFilter, KeyOrder, KeySettings, KeyState, NameSearch, NewKey, Priority,
};

use super::error::AdminError;
use super::extract::{IdempotencyKey, Input, Operator, Path, Query};
use super::fields::{Models, Name, Notes, Sha256, TenantName, Time};
use super::paging::{Limit, bad_cursor};
use super::patch::{Given, narrowed};
use super::reply::{Created, JsonResult, run_to_completion};
use super::status::ListWithStatus;
use crate::app::Gateway;

const MAX_OVERLAP_SECONDS: i64 = 366 * 24 * 3600;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Fields {
    pub tenant: Given<TenantName>,
    /// Adopts a secret that was made elsewhere.
    pub key_sha256: Given<Option<Sha256>>,
    name: Given<Option<Name>>,
    models: Given<Option<Models>>,
    #[schemars(with = "Given<Option<Limits>>")]
    limits: Given<Option<Object<Limits>>>,
    /// A date is its start in UTC.
    expires_at: Given<Option<Time>>,
    disabled: Given<bool>,
    priority: Given<Priority>,
    /// The person whose key it is. Its requests count as that end user's, whatever they say.
    owner: Given<Option<Name>>,
    metadata: Given<Option<Notes>>,
}

#[derive(Deserialize)]
pub(super) struct Creation(Fields);

#[derive(Deserialize)]
pub(super) struct Patch(Fields);

schema!(Creation, |generator| narrowed::<Fields>(generator, &["tenant"], &[]));

schema!(Patch, |generator| narrowed::<Fields>(generator, &[], &["tenant", "key_sha256"]));

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rotation {
    /// How much longer the earlier secrets work.
    #[serde(default)]
    overlap_seconds: Whole<0, MAX_OVERLAP_SECONDS>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    /// Finds a revoked key too.
    id: Option<String>,
    tenant: Option<String>,
    owner: Option<String>,
    state: Option<KeyState>,
    /// Only those whose names or owners have this text, in any case, or whose ids begin with it.
    search: Option<String>,
    /// Which come first. The default is `oldest`.
    order: Option<KeyOrder>,
    /// Adds how each stands against its limits.
    #[serde(default)]
    with_status: bool,
    #[serde(default)]
    limit: Limit,
    #[serde(default)]
    #[schemars(regex(pattern = "^(key_|$)"))]
    after: String,
}

impl Fields {
    pub fn apply(self, settings: &mut KeySettings) {
        self.limits.set_or_clear(&mut settings.limits, |limits| limits.0);
        self.models.set_or_clear(&mut settings.models, |models| Some(models.0));
        self.metadata.set_or_clear(&mut settings.metadata, |notes| notes.0);
        self.name.set_or_clear(&mut settings.name, |name| Some(name.0));
        self.expires_at
            .set_or_clear(&mut settings.expires_at, |time| Some(time.in_zone(&Zone::default())));
        self.owner.set_or_clear(&mut settings.owner, |name| Some(name.0));
        self.disabled.set(&mut settings.disabled);
        self.priority.set(&mut settings.priority);
    }
}

pub(super) async fn create(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    IdempotencyKey(idempotency_key): IdempotencyKey,
    Input(Creation(mut fields)): Input<Creation>,
) -> Result<Created<NewKey>, AdminError> {
    let missing = || ApiError::in_field(Code::MissingField, "tenant", "is required");
    let tenant = fields.tenant.0.take().ok_or_else(missing)?.stored_in(&gateway.store.directory);
    let adopted = fields.key_sha256.0.take().flatten().map(|digest| digest.0);
    let mut settings = KeySettings::default();
    fields.apply(&mut settings);
    let directory = &gateway.store.directory;
    let created = match &idempotency_key {
        Some(call) => {
            directory.create_key_once(actor, call.as_bytes(), tenant, settings, adopted).await
        }
        None => directory.create_key(actor, tenant, settings, adopted).await,
    };
    let key = match created {
        Err(DirectoryError::NoSuchTenant) => {
            return Err(ApiError::in_field(Code::NotFound, "tenant", "names no tenant").into());
        }
        created => created?,
    };
    if key.details.settings.limits.has_budgets() {
        gateway.limiter.review(&key.details.tenant, Scope::key(&key.details.id));
    }
    Ok(Created(key))
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(search): Query<Search>,
) -> JsonResult<ListWithStatus<Key>> {
    let Search { id, tenant, owner, state, search, order, with_status, limit, after } = search;
    if !after.is_empty() && !after.starts_with("key_") {
        return Err(bad_cursor().into());
    }
    let filter = KeyFilter { id, tenant, owner, state, search: NameSearch::new(search.as_deref()) };
    // `last_used_at` is read from stored receipts.
    gateway.flush_receipts().await;
    let directory = &gateway.store.directory;
    let total = directory.count_keys(&filter);
    let found = directory
        .keys(filter, order.unwrap_or_default(), after, limit.with_lookahead_row())
        .await?;
    let mut list = ListWithStatus::new(limit.page(found, |key| key.id.to_string()), total);
    if with_status {
        let holder_of = |key: &Key| {
            Some((key.id.to_string(), directory.holder(&key.tenant, Scope::key(&key.id))?))
        };
        list.add_status(&gateway, holder_of).await?;
    }
    Ok(Json(list))
}

pub(super) async fn read(State(gateway): State<Arc<Gateway>>, Path(id): Path) -> JsonResult<Key> {
    // `last_used_at` is read from stored receipts.
    gateway.flush_receipts().await;
    Ok(Json(live_key(&gateway, id).await?))
}

pub(super) async fn quota(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
) -> JsonResult<QuotaStatus> {
    let key = live_key(&gateway, id).await?;
    let holder = gateway
        .store
        .directory
        .holder(&key.tenant, Scope::key(&key.id))
        .ok_or(DirectoryError::NoSuchTenant)?;
    Ok(Json(gateway.limiter.quota_status_with_parts(&holder, key.settings.owner.as_deref()).await?))
}

pub(super) async fn update(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Path(id): Path,
    Input(Patch(fields)): Input<Patch>,
) -> JsonResult<Arc<Key>> {
    let fixed =
        [("tenant", fields.tenant.0.is_some()), ("key_sha256", fields.key_sha256.0.is_some())];
    if let Some((name, _)) = fixed.into_iter().find(|(_, is_given)| *is_given) {
        return Err(ApiError::in_field(
            Code::InvalidValue,
            name,
            "cannot be changed; make another key",
        )
        .into());
    }
    run_to_completion(async move {
        let key = gateway
            .store
            .directory
            .update_key(actor, id, |settings| fields.apply(settings))
            .await?;
        gateway.recount(&key.tenant, &Labels::of_owner(Some(&key.id))).await;
        Ok(Json(key))
    })
    .await
}

pub(super) async fn revoke(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Path(id): Path,
) -> JsonResult<Arc<Key>> {
    Ok(Json(gateway.store.directory.revoke_key(actor, id).await?))
}

pub(super) async fn rotate(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Path(id): Path,
    Input(rotation): Input<Rotation>,
) -> JsonResult<NewKey> {
    let overlap = Duration::from_secs(rotation.overlap_seconds.size());
    Ok(Json(gateway.store.directory.rotate_key(actor, id, overlap).await?))
}

/// A revoked key is gone, but for its place in the list.
async fn live_key(gateway: &Gateway, id: String) -> Result<Key, AdminError> {
    let key = gateway.store.directory.key(id).await?;
    let gone = |at| {
        ApiError::new(Code::NotFound, format!("The key was revoked at {at}. It is still listed."))
    };
    key.revoked_at.map_or(Ok(key), |at| Err(gone(at).into()))
}
