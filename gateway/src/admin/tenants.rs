//! `/admin/v1/tenants[/{name}]`.

use std::convert::identity;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Deserialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::limits::Limits;
use tacho_core::quota::{Labels, QuotaStatus, Scope};
use tacho_core::schema;
use tacho_core::wire::strict::Object;
use tacho_store::{DirectoryError, Tenant, TenantSettings, Weight, trimmed_name};

use super::access::VisibleTenants;
use super::error::AdminError;
use super::extract::{Input, Operator, Query, TenantPath};
use super::fields::{Models, Notes, TenantName};
use super::paging::{NameQuery, hex};
use super::patch::{Given, narrowed};
use super::reply::{Created, JsonResult, NoContent, run_to_completion};
use super::status::{ListWithStatus, Status};
use crate::app::Gateway;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Fields {
    pub name: Given<TenantName>,
    models: Given<Option<Models>>,
    #[schemars(with = "Given<Option<Limits>>")]
    limits: Given<Option<Object<Limits>>>,
    timezone: Given<Option<Zone>>,
    weight: Given<Weight>,
    allow_external: Given<bool>,
    metadata: Given<Option<Notes>>,
}

#[derive(Deserialize)]
pub(super) struct Creation(Fields);

#[derive(Deserialize)]
pub(super) struct Patch(Fields);

schema!(Creation, |generator| narrowed::<Fields>(generator, &["name"], &[]));

schema!(Patch, |generator| narrowed::<Fields>(generator, &[], &["name"]));

impl Fields {
    pub fn apply(self, settings: &mut TenantSettings) {
        self.limits.set_or_clear(&mut settings.limits, |limits| limits.0);
        self.models.set_or_clear(&mut settings.models, |models| Some(models.0));
        self.metadata.set_or_clear(&mut settings.metadata, |notes| notes.0);
        self.timezone.set_or_clear(&mut settings.timezone, identity);
        self.weight.set(&mut settings.weight);
        self.allow_external.set(&mut settings.allow_external);
    }
}

pub(super) async fn create(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Input(Creation(mut fields)): Input<Creation>,
) -> Result<Created<Arc<Tenant>>, AdminError> {
    let missing = || ApiError::in_field(Code::MissingField, "name", "is required");
    let name = fields.name.0.take().ok_or_else(missing)?.trimmed().to_owned();
    let mut settings = TenantSettings::default();
    fields.apply(&mut settings);
    let tenant = gateway.store.directory.create_tenant(actor, name, settings).await?;
    if tenant.settings.limits.has_budgets() {
        gateway.limiter.review(&tenant.name, Scope::tenant());
    }
    Ok(Created(tenant))
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    visible: Option<Extension<VisibleTenants>>,
    Query(page): Query<NameQuery>,
) -> JsonResult<ListWithStatus<Tenant>> {
    let (limit, after) = (page.limit, page.after()?);
    let among = visible.map(|Extension(VisibleTenants(names))| names);
    let directory = &gateway.store.directory;
    let total = directory.count_tenants(among.as_deref(), &page.wanted());
    let found = directory.tenants(among, page.wanted(), after, limit.with_lookahead_row()).await?;
    let mut list =
        ListWithStatus::new(limit.page(found, |tenant| hex(tenant.name.as_bytes())), total);
    if page.with_status {
        let holder_of = |tenant: &Tenant| {
            Some((tenant.name.to_string(), directory.holder(&tenant.name, Scope::tenant())?))
        };
        gateway.flush_receipts().await;
        list.add_status(&gateway, holder_of).await?;
    }
    Ok(Json(list))
}

pub(super) async fn quota(
    State(gateway): State<Arc<Gateway>>,
    TenantPath(name): TenantPath,
) -> JsonResult<QuotaStatus> {
    let holder = gateway
        .store
        .directory
        .holder(&name, Scope::tenant())
        .ok_or(DirectoryError::NoSuchTenant)?;
    Ok(Json(gateway.limiter.quota_status_with_parts(&holder, None).await?))
}

pub(super) async fn status(
    State(gateway): State<Arc<Gateway>>,
    TenantPath(name): TenantPath,
) -> JsonResult<Status> {
    let holder = gateway.store.directory.holder(&name, Scope::tenant());
    Ok(Json(Status::of(&gateway, holder.ok_or(DirectoryError::NoSuchTenant)?).await?))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    TenantPath(name): TenantPath,
) -> JsonResult<Tenant> {
    Ok(Json(gateway.store.directory.tenant(name).await?))
}

pub(super) async fn update(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    TenantPath(name): TenantPath,
    Input(Patch(fields)): Input<Patch>,
) -> JsonResult<Arc<Tenant>> {
    if fields.name.0.as_ref().is_some_and(|given| given.trimmed() != trimmed_name(&name)) {
        return Err(ApiError::in_field(
            Code::InvalidValue,
            "name",
            "cannot be changed, since receipts carry it",
        )
        .into());
    }
    run_to_completion(async move {
        let tenant = gateway
            .store
            .directory
            .update_tenant(actor, name, |settings| fields.apply(settings))
            .await?;
        gateway.recount(&tenant.name, &Labels::of_owner(None)).await;
        Ok(Json(tenant))
    })
    .await
}

pub(super) async fn delete(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    TenantPath(name): TenantPath,
) -> Result<NoContent, AdminError> {
    gateway.store.directory.delete_tenant(actor, name).await?;
    Ok(NoContent)
}
