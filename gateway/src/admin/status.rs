//! How a tenant, a key or an end user stands. `with_status` adds it to a list, so that showing a page takes one call.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::api::error::Code;
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::{Measure, Totals};
use tacho_core::pricing::Sum;
use tacho_core::quota::QuotaStatus;
use tacho_core::quota::calendar::{Period, Window};
use tacho_store::ledger::{Filter, usage};
use tacho_store::{Holder, StoreError, wall_clock};

use super::paging::List;
use crate::app::Gateway;
use crate::telemetry::Refused;

/// An older refusal says little of how a budget stands now.
const MAX_REFUSAL_AGE: Duration = Duration::from_secs(3_600);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub(super) struct ListWithStatus<T> {
    pub data: Vec<T>,
    /// What to pass as `after` for the next page.
    pub next: Option<String>,
    /// How many there are on all pages.
    pub total: usize,
    /// With `with_status`, that of each entry, by its name or its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<BTreeMap<String, Status>>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Status {
    /// Null if the counters cannot be reached.
    quota: Option<QuotaStatus>,
    /// Null for an end user, whose entry has `spent`.
    month: Option<MonthUsage>,
    /// Its latest refusal for a budget within the last hour, unless that caller has been admitted since.
    budget_refusal: Option<Refused>,
}

/// The present month in the tenant's zone, which is what a monthly budget counts.
#[derive(Serialize, JsonSchema)]
struct MonthUsage {
    from: Timestamp,
    requests: i128,
    unpriced_requests: i128,
    total_tokens: i128,
    /// The part of them that are estimates.
    estimated_tokens: i128,
    /// Null if there is nothing but unpriced requests.
    cost: Option<Sum>,
}

impl<T> ListWithStatus<T> {
    pub fn new(List { data, next }: List<T>, total: usize) -> ListWithStatus<T> {
        ListWithStatus { data, next, total, status: None }
    }

    /// `holder_of` gives an entry's name and its limits. An entry of a deleted tenant has neither, and gets no status.
    /// `tenant` is that of all entries, if they have the same.
    pub async fn add_status(
        &mut self,
        gateway: &Gateway,
        tenant: Option<String>,
        holder_of: impl Fn(&T) -> Option<(String, Holder)>,
    ) -> Result<(), StoreError> {
        let holders: Vec<_> = self.data.iter().filter_map(holder_of).collect();
        gateway.flush_receipts().await;
        let refusals = recent_budget_refusals(gateway, tenant).await;
        let mut has_counters = true;
        let mut all = BTreeMap::new();
        for (name, holder) in holders {
            // Each try during an outage would wait for its own time-out.
            let quota = if has_counters { quota_of(gateway, &holder).await } else { None };
            has_counters = quota.is_some();
            all.insert(name, Status::new(gateway, &holder, quota, &refusals).await?);
        }
        self.status = Some(all);
        Ok(())
    }
}

impl Status {
    pub async fn of(gateway: &Gateway, holder: &Holder) -> Result<Status, StoreError> {
        gateway.flush_receipts().await;
        let refusals = recent_budget_refusals(gateway, Some(holder.tenant.name.to_string())).await;
        Status::new(gateway, holder, quota_of(gateway, holder).await, &refusals).await
    }

    async fn new(
        gateway: &Gateway,
        holder: &Holder,
        quota: Option<QuotaStatus>,
        refusals: &[Refused],
    ) -> Result<Status, StoreError> {
        let month = month_of(gateway, holder).await?;
        let budget_refusal = unresolved_refusal(gateway, holder, refusals).await?;
        Ok(Status { quota, month, budget_refusal })
    }
}

async fn quota_of(gateway: &Gateway, holder: &Holder) -> Option<QuotaStatus> {
    match holder.scope.part() {
        Some(_) => gateway.limiter.quota_status(holder).await.ok(),
        None => gateway.limiter.quota_status_with_parts(holder, holder.key_owner()).await.ok(),
    }
}

async fn month_of(gateway: &Gateway, holder: &Holder) -> Result<Option<MonthUsage>, StoreError> {
    if holder.scope.part().is_some() {
        return Ok(None);
    }
    let windows = holder.tenant.settings.timezone.windows_at(wall_clock::now());
    let window = windows.each[Period::Month as usize];
    let scope = usage::Scope {
        tenant: Some(holder.tenant.name.to_string()),
        key_id: holder.scope.key_id().map(Into::into),
        ..usage::Scope::default()
    };
    Ok(Some(MonthUsage::new(window, &gateway.store.ledger.total(scope, window).await?)))
}

/// Newest first.
async fn recent_budget_refusals(gateway: &Gateway, tenant: Option<String>) -> Vec<Refused> {
    let horizon = wall_clock::now().before(MAX_REFUSAL_AGE);
    let all = gateway.refusals(tenant, u64::MAX, u32::MAX).await.into_iter();
    all.map(|(_, refused)| refused)
        .filter(|refused| refused.code == Code::InsufficientQuota.as_str() && refused.at > horizon)
        .collect()
}

async fn unresolved_refusal(
    gateway: &Gateway,
    holder: &Holder,
    refusals: &[Refused],
) -> Result<Option<Refused>, StoreError> {
    let is_its = |refused: &&Refused| {
        refused.tenant.as_ref() == Some(&holder.tenant.name)
            && holder.scope.key_id().is_none_or(|id| refused.key_id.as_deref() == Some(id))
            && holder.scope.end_user().is_none_or(|name| refused.end_user.as_deref() == Some(name))
    };
    let Some(latest) = refusals.iter().find(is_its) else { return Ok(None) };
    let admitted_since = Filter {
        key_id: latest.key_id.as_deref().map(Into::into),
        tenant: Some(holder.tenant.name.to_string()),
        end_user: latest.end_user.clone(),
        model: latest.model.as_deref().map(Into::into),
        from: Some(latest.at),
        ..Filter::default()
    };
    Ok((gateway.store.ledger.count(admitted_since, 1).await? == 0).then(|| latest.clone()))
}

impl MonthUsage {
    fn new(window: Window, totals: &Totals) -> MonthUsage {
        MonthUsage {
            from: window.start,
            requests: totals[Measure::Requests],
            unpriced_requests: totals[Measure::UnpricedRequests],
            total_tokens: totals.tokens(),
            estimated_tokens: totals[Measure::EstimatedInputTokens]
                + totals[Measure::EstimatedOutputTokens],
            cost: totals.cost().map(Sum),
        }
    }
}
