//! Limits in a cluster, and what a replica does when the shared counters cannot be had.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::{Denial, EffectiveLimits, Grant, Now, QuotaRequest, QuotaState, View};
use tacho_store::{Caller, Holder};

use super::limiter::{TenantLimiter, now};
use super::{Quotas, terms};
use crate::cluster::{Answer, Claim, Cluster, Query, Unavailable};
use crate::config::WithoutValkey;

impl Quotas {
    pub(super) async fn admit_shared(
        &self,
        cluster: &Cluster,
        limiter: &Arc<TenantLimiter>,
        caller: &Caller,
        ask: &QuotaRequest,
        check_open: &impl Fn() -> Result<(), ApiError>,
    ) -> Result<Result<(Grant, Claim), Denial>, ApiError> {
        check_open()?;
        let (terms, tenant) = (terms(caller), &caller.tenant.name);
        let unheld = ask.holding(terms.key_id, &Grant { cap: None, counted_at: ask.started_at });
        let mut claim = cluster.counters.claim(tenant, unheld, terms.has_budgets());
        let owners = [(None, terms.tenant), (Some(terms.key_id.clone()), terms.key)];
        let query = Query { owners: &owners, zone: terms.zone, now: now().wall, ask: Some(ask) };
        let decided = match cluster.counters.ask(tenant, &query, &limiter.loading).await {
            Ok(Answer { grant, views }) => {
                let now = self.follow(limiter, &views, terms.zone);
                let Some(grant) = grant else {
                    claim.dismiss();
                    // The two can differ by a rounding, and then it is asked again.
                    let denial =
                        QuotaState::of(&views, terms.zone, now).admit(terms, ask, now).err();
                    return Ok(Err(denial.unwrap_or(Denial::Held("The limit is reached.".into()))));
                };
                limiter.quota_state.lock().enter(terms, ask, &grant);
                Ok(grant)
            }
            Err(cause) => {
                if terms.enforces_a_budget() {
                    require_leave(cluster, cause)?;
                }
                let (tenant, key) = (&terms.tenant.binding(), &terms.key.binding());
                let decided = self
                    .admit_here(
                        limiter,
                        caller,
                        EffectiveLimits { tenant, key, ..terms },
                        ask,
                        check_open,
                    )
                    .await?;
                self.local_admissions.fetch_add(decided.is_ok().into(), Ordering::Relaxed);
                decided
            }
        };
        Ok(decided.map(|grant| {
            claim.keep(ask.holding(terms.key_id, &grant), ask.estimated_input);
            (grant, claim)
        }))
    }

    /// A quota state of the holder's shared account alone, or `None` if this replica's own has to do.
    pub(super) async fn shared_quota_state(
        &self,
        cluster: &Cluster,
        limiter: &TenantLimiter,
        holder: &Holder,
    ) -> Result<Option<(QuotaState, Now)>, ApiError> {
        let (tenant, zone) = (&holder.tenant.name, &holder.tenant.settings.timezone);
        let owners = [(holder.key_id().cloned(), holder.limits())];
        let query = Query { owners: &owners, zone, now: now().wall, ask: None };
        match cluster.counters.ask(tenant, &query, &limiter.loading).await {
            Ok(Answer { views, .. }) => {
                let now = self.follow(limiter, &views, zone);
                Ok(Some((QuotaState::of(&views, zone, now), now)))
            }
            Err(cause) if holder.limits().enforced().next().is_some() => {
                require_leave(cluster, cause).map(|()| None)
            }
            Err(_) => Ok(None),
        }
    }

    fn follow(&self, limiter: &TenantLimiter, views: &[View], zone: &Zone) -> Now {
        let (mut quota_state, now) = (limiter.quota_state.lock(), now());
        quota_state.keep_to_edition(self.ledger.edition());
        quota_state.follow(views, zone, now);
        now
    }
}

/// That budgets may go on locally.
fn require_leave(cluster: &Cluster, cause: Unavailable) -> Result<(), ApiError> {
    let cause = match (cluster.budgets_without_valkey, cause) {
        (WithoutValkey::Local, _) => return Ok(()),
        (WithoutValkey::Refuse, Unavailable::Valkey) => "Valkey cannot be used",
        (WithoutValkey::Refuse, Unavailable::Ledger) => {
            "what it has spent cannot be read from PostgreSQL"
        }
    };
    Err(ApiError::new(
        Code::QuotaUnavailable,
        format!("The budget cannot be checked now, since {cause}."),
    ))
}
