//! `/admin/v1/adjustments[/{id}]`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::Signed;
use tacho_core::wire::strict::{MAX_COUNT, Whole};
use tacho_store::ledger::{Adjustment, AdjustmentError, Correction};
use tacho_store::wall_clock;

use super::error::AdminError;
use super::extract::{Input, Operator, Path, Query};
use super::fields::{Name, Time};
use super::paging::{Latest, List};
use super::patch::Given;
use super::reply::{Created, JsonResult, run_to_completion};
use crate::app::Gateway;

/// How far the caller's clock may be ahead of this one.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("anyOf" = [{"required": ["tokens"]}, {"required": ["cost"]}]))]
pub(super) struct Fields {
    tenant: Name,
    key_id: Option<Name>,
    end_user: Option<Name>,
    model: Option<Name>,
    /// Added to the total of tokens. It may be negative.
    #[serde(default)]
    tokens: Given<Whole<{ -MAX_COUNT }, MAX_COUNT>>,
    /// Added to the cost. It may be negative.
    #[serde(default)]
    cost: Given<Signed>,
    reason: Name,
    /// The caller's own name for it. A second one for the tenant is refused, so a call can be repeated.
    reference: Option<Name>,
    /// When it counts: from 1970 until now, which is the default. A date is its start in the tenant's zone.
    at: Option<Time>,
}

pub(super) async fn create(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Input(fields): Input<Fields>,
) -> Result<Created<Adjustment>, AdminError> {
    let correction = fields.into_correction(&gateway)?;
    let shared = gateway.clone();
    let count = move |correction: &Correction| shared.limiter.adjust(correction);
    run_to_completion(async move {
        let adjustment = gateway.store.ledger.adjust(actor, correction, count).await?;
        let Correction { tenant, key_id, .. } = &adjustment.correction;
        gateway.recount(tenant, key_id.as_deref()).await;
        Ok(Created(adjustment))
    })
    .await
}

pub(super) async fn list(
    State(gateway): State<Arc<Gateway>>,
    Query(latest): Query<Latest>,
) -> JsonResult<List<Adjustment>> {
    let before = latest.before();
    let limit = latest.limit;
    let found =
        gateway.store.ledger.adjustments(latest.tenant, before, limit.with_lookahead_row()).await?;
    Ok(Json(limit.page(found, |adjustment| adjustment.seq.to_string())))
}

pub(super) async fn read(
    State(gateway): State<Arc<Gateway>>,
    Path(id): Path,
) -> JsonResult<Adjustment> {
    let missing = || ApiError::new(Code::NotFound, "There is no adjustment with that id.");
    gateway.store.ledger.adjustment(id).await?.map(Json).ok_or_else(missing).map_err(AdminError)
}

impl Fields {
    fn into_correction(self, gateway: &Gateway) -> Result<Correction, AdminError> {
        let Given(tokens) = self.tokens;
        let Given(cost) = self.cost;
        let Name(tenant) = self.tenant;
        if tokens.is_none() && cost.is_none() {
            return Err(
                ApiError::in_field(Code::MissingField, "tokens", "or 'cost' is required").into()
            );
        }
        let zone = gateway.store.directory.zone_of(&tenant).ok_or(AdjustmentError::NoSuchTenant)?;
        let now = wall_clock::now();
        let at = self.at.map_or(now, |time| time.in_zone(&zone));
        if at < Timestamp::default() || at > now.after(CLOCK_SLACK) {
            return Err(ApiError::in_field(
                Code::InvalidValue,
                "at",
                "must be from 1970 until now",
            )
            .into());
        }
        let [key_id, end_user, model, reference] =
            [self.key_id, self.end_user, self.model, self.reference]
                .map(|field| field.map(|name| name.0));
        Ok(Correction {
            // A budget's counters take a time in the future as the turn of the calendar.
            at: at.min(now),
            tenant,
            key_id,
            end_user,
            model,
            tokens: tokens.unwrap_or_default().0,
            cost: cost.unwrap_or_default().0,
            reason: self.reason.0,
            reference,
        })
    }
}
