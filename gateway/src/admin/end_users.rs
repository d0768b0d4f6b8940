//! `/admin/v1/tenants/{name}/end-users[/{id}[/quota]]`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::quota::limits::PlainLimits;
use tacho_core::quota::{Labels, Part, QuotaStatus, Scope};
use tacho_store::ledger::EndUserUse;
use tacho_store::{DirectoryError, EndUserSettings, Holder, Tenant};

use super::error::{AdminError, no_such};
use super::extract::{EndUserPath, Input, Operator, Query, TenantPath};
use super::fields::MAX_NAME_LENGTH;
use super::paging::{NameQuery, hex};
use super::reply::{JsonResult, NoContent, run_to_completion};
use super::status::{ListWithStatus, Status};
use crate::app::Gateway;

#[derive(Serialize, JsonSchema)]
pub(super) struct EndUser {
    #[serde(flatten)]
    usage: EndUserUse,
    #[serde(flatten)]
    settings: EndUserSettings,
}

/// What is left out is at its default.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Fields {
    /// They take the place of the tenant's `per_end_user`, for this person.
    limits: Option<PlainLimits>,
    disabled: bool,
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    TenantPath(name): TenantPath,
    Query(page): Query<NameQuery>,
) -> JsonResult<ListWithStatus<EndUser>> {
    let owner = holder(&gateway, &name)?;
    let tenant = &owner.tenant;
    gateway.gather_receipts().await;
    let (name, zone) = (tenant.name.clone(), tenant.settings.timezone.clone());
    let found = gateway
        .store
        .ledger
        .end_users(name, zone, page.wanted(), page.after()?, page.limit.with_lookahead_row())
        .await?;
    let found = found.into_iter().map(|usage| EndUser::new(tenant, usage)).collect();
    let total = gateway.store.ledger.count_end_users(tenant.name.clone(), page.wanted()).await?;
    let found = page.limit.page(found, |person: &EndUser| hex(person.usage.id.as_bytes()));
    let mut list = ListWithStatus::new(found, total);
    if page.with_status {
        let holder_of = |EndUser { usage, .. }: &EndUser| {
            Some((usage.id.clone(), owner.with(Part::EndUser(&usage.id))))
        };
        list.add_status(&gateway, holder_of).await?;
    }
    Ok(Json(list))
}

pub(super) async fn status(
    State(gateway): State<Arc<Gateway>>,
    EndUserPath { tenant, id }: EndUserPath,
) -> JsonResult<Status> {
    let person = holder(&gateway, &tenant)?.with(Part::EndUser(&id));
    Ok(Json(Status::of(&gateway, person).await?))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    EndUserPath { tenant, id }: EndUserPath,
) -> JsonResult<EndUser> {
    find(&gateway, &tenant, id).await.map(Json)
}

pub(super) async fn quota(
    State(gateway): State<Arc<Gateway>>,
    EndUserPath { tenant, id }: EndUserPath,
) -> JsonResult<QuotaStatus> {
    let person = holder(&gateway, &tenant)?.with(Part::EndUser(&id));
    Ok(Json(gateway.limiter.quota_status(&person).await?))
}

pub(super) async fn set(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    EndUserPath { tenant, id }: EndUserPath,
    Input(Fields { limits, disabled }): Input<Fields>,
) -> JsonResult<EndUser> {
    let id = id.trim().to_owned();
    if id.is_empty() || id.chars().count() > MAX_NAME_LENGTH {
        return Err(no_such("end user"));
    }
    run_to_completion(async move {
        let settings = EndUserSettings { limits, disabled };
        gateway.store.directory.set_end_user(actor, tenant.clone(), id.clone(), settings).await?;
        gateway.recount(&tenant, &Labels { end_user: Some(&id), ..Labels::of_owner(None) }).await;
        find(&gateway, &tenant, id).await.map(Json)
    })
    .await
}

/// It succeeds for a name that is not known too, so that it can be repeated. A deleted tenant's end users can be erased.
pub(super) async fn erase(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    EndUserPath { tenant, id }: EndUserPath,
) -> Result<NoContent, AdminError> {
    gateway.store.directory.zone_of(&tenant).ok_or(DirectoryError::NoSuchTenant)?;
    run_to_completion(async move {
        gateway.erase_end_user(actor, tenant, id).await?;
        Ok(NoContent)
    })
    .await
}

async fn find(gateway: &Gateway, tenant: &str, id: String) -> Result<EndUser, AdminError> {
    let tenant = holder(gateway, tenant)?.tenant;
    gateway.gather_receipts().await;
    let usage = gateway
        .store
        .ledger
        .end_user(tenant.name.clone(), tenant.settings.timezone.clone(), id)
        .await?;
    Ok(EndUser::new(&tenant, usage.ok_or_else(|| no_such("end user"))?))
}

fn holder(gateway: &Gateway, tenant: &str) -> Result<Holder, DirectoryError> {
    gateway.store.directory.holder(tenant, Scope::tenant()).ok_or(DirectoryError::NoSuchTenant)
}

impl EndUser {
    fn new(tenant: &Tenant, usage: EndUserUse) -> EndUser {
        EndUser { settings: tenant.end_users.get(&usage.id).cloned().unwrap_or_default(), usage }
    }
}
