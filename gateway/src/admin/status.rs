//! How a tenant, a key or an end user stands. `with_status` adds it to a list, so that showing a page takes one call.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::{Measure, Totals};
use tacho_core::pricing::Sum;
use tacho_core::quota::calendar::{Period, Window};
use tacho_core::quota::{BudgetStatus, QuotaStatus};
use tacho_store::ledger::usage;
use tacho_store::{Holder, StoreError, wall_clock};

use super::paging::List;
use crate::app::Gateway;
use crate::telemetry::{BudgetRefusal, Refused, TenantScope};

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

#[derive(Default, Serialize, JsonSchema)]
pub(super) struct Status {
    /// Null if the counters cannot be reached.
    quota: Option<QuotaStatus>,
    /// Null for an end user, whose entry has `spent`.
    month: Option<MonthUsage>,
    /// The latest request that one of the budgets with `is_refusing` refused.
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
    /// The receipts must have been flushed, which most lists have done for themselves.
    pub async fn add_status(
        &mut self,
        gateway: &Gateway,
        holder_of: impl Fn(&T) -> Option<(String, Holder)>,
    ) -> Result<(), StoreError> {
        let (names, holders): (Vec<_>, Vec<_>) = self.data.iter().filter_map(holder_of).unzip();
        self.status = Some(names.into_iter().zip(statuses(gateway, &holders).await?).collect());
        Ok(())
    }
}

impl Status {
    pub async fn of(gateway: &Gateway, holder: Holder) -> Result<Status, StoreError> {
        gateway.flush_receipts().await;
        Ok(statuses(gateway, &[holder]).await?.pop().unwrap_or_default())
    }

    fn budgets(&mut self, holder: &Holder) -> Vec<(TenantScope, &mut BudgetStatus)> {
        let all = self
            .quota
            .iter_mut()
            .flat_map(|quota| quota.budgets_mut(&holder.scope, holder.key_owner()));
        all.map(|(scope, budget)| ((holder.tenant.name.clone(), scope.as_str().into()), budget))
            .collect()
    }

    /// `refusals` come oldest first.
    fn note_refusals(&mut self, holder: &Holder, refusals: &[BudgetRefusal]) {
        let mut latest: Option<&Refused> = None;
        for ((tenant, scope), budget) in self.budgets(holder) {
            let is_its = |BudgetRefusal { refused, by }: &&BudgetRefusal| {
                refused.tenant.as_ref() == Some(&tenant)
                    && by.scope == scope
                    && budget.would_refuse_again(by)
            };
            let found = refusals.iter().rfind(is_its).map(|refusal| &refusal.refused);
            budget.is_refusing = found.is_some();
            latest = latest.into_iter().chain(found).max_by_key(|refused| refused.at);
        }
        self.budget_refusal = latest.cloned();
    }
}

async fn statuses(gateway: &Gateway, holders: &[Holder]) -> Result<Vec<Status>, StoreError> {
    let (mut all, mut scopes) = (Vec::new(), Vec::new());
    let mut has_counters = true;
    for holder in holders {
        // Each try during an outage would wait for its own time-out.
        let quota = if has_counters { quota_of(gateway, holder).await } else { None };
        has_counters = quota.is_some();
        let mut status =
            Status { quota, month: month_of(gateway, holder).await?, budget_refusal: None };
        scopes.extend(status.budgets(holder).into_iter().map(|(scope, _)| scope));
        all.push(status);
    }
    let mut refusals = gateway.budget_refusals(scopes).await;
    refusals.sort_unstable_by_key(|refusal| refusal.refused.at);
    for (status, holder) in all.iter_mut().zip(holders) {
        status.note_refusals(holder, &refusals);
    }
    Ok(all)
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
