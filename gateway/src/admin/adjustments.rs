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
use tacho_core::quota::calendar::Zone;
use tacho_core::wire::strict::{MAX_COUNT, Whole};
use tacho_store::ledger::{Adjustment, AdjustmentError, Correction};
use tacho_store::wall_clock;

use super::error::{AdminError, no_such};
use super::extract::{Input, Operator, Path, Query};
use super::fields::{Name, TenantName, Time};
use super::paging::{Latest, List};
use super::patch::Given;
use super::reply::{Created, JsonResult, run_to_completion};
use crate::app::Gateway;

/// How far the caller's clock may be ahead of this one.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

pub(super) const OUT_OF_RANGE: &str = "must be from 1970 until now";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("anyOf" = [{"required": ["tokens"]}, {"required": ["cost"]}]))]
pub(super) struct Fields {
    tenant: TenantName,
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
        gateway.recount(&adjustment.correction.tenant, &adjustment.correction.labels()).await;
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
    gateway.store.ledger.adjustment(id).await?.map(Json).ok_or_else(|| no_such("adjustment"))
}

impl Fields {
    fn into_correction(self, gateway: &Gateway) -> Result<Correction, AdminError> {
        let Given(tokens) = self.tokens;
        let Given(cost) = self.cost;
        let tenant = self.tenant.stored_in(&gateway.store.directory);
        if tokens.is_none() && cost.is_none() {
            return Err(
                ApiError::in_field(Code::MissingField, "tokens", "or 'cost' is required").into()
            );
        }
        let zone = gateway.store.directory.zone_of(&tenant).ok_or(AdjustmentError::NoSuchTenant)?;
        let at = time_of_adjustment(self.at, &zone)
            .ok_or_else(|| ApiError::in_field(Code::InvalidValue, "at", OUT_OF_RANGE))?;
        let [key_id, end_user, model, reference] =
            [self.key_id, self.end_user, self.model, self.reference]
                .map(|field| field.map(|name| name.0));
        Ok(Correction {
            at,
            tenant,
            key_id: key_id.map(Into::into),
            end_user,
            model,
            tokens: tokens.unwrap_or_default().0,
            cost: cost.unwrap_or_default().0,
            reason: self.reason.0,
            reference,
        })
    }
}

/// `None` if it is out of range.
pub(super) fn time_of_adjustment(given: Option<Time>, zone: &Zone) -> Option<Timestamp> {
    let now = wall_clock::now();
    let at = given.map_or(now, |time| time.in_zone(zone));
    // A budget's counters take a time in the future as the turn of the calendar.
    (Timestamp::default()..=now.after(CLOCK_SLACK)).contains(&at).then_some(at.min(now))
}
