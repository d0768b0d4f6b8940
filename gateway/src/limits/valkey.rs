//! Limits in a cluster, and what a replica does when the shared counters cannot be had.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tacho_core::api::error::{ApiError, Code};
use tacho_core::quota::calendar::Zone;
use tacho_core::quota::{
    Denial, EffectiveLimits, Grant, Now, QuotaRequest, QuotaState, Scope, View,
};
use tacho_store::{Caller, Holder};

use super::tenant::{NotAdmitted, TenantLimiter, now};
use super::{AdmissionContext, Limiter};
use crate::cluster::{Cluster, CounterReply, Query, Unavailable};
use crate::config::WithoutValkey;

impl Limiter {
    pub(super) async fn admit_on_valkey(
        &self,
        cluster: &Cluster,
        limiter: &Arc<TenantLimiter>,
        caller: &Caller,
        limits: &EffectiveLimits<'_>,
        request: &QuotaRequest,
        waiter: &dyn AdmissionContext,
    ) -> Result<Grant, NotAdmitted> {
        waiter.check_open()?;
        let query = Query {
            scopes: &limits.scopes,
            zone: limits.zone,
            now: now().wall,
            ask: Some(request),
        };
        match cluster.counters.ask(&caller.tenant.name, &query, &limiter.loads).await {
            Ok(CounterReply { grant, waiters_ahead, views }) => {
                let now = self.follow(limiter, &views, limits.zone);
                grant.ok_or_else(|| {
                    // The local logic writes the refusal. If rounding makes it admit instead, the request waits and asks again.
                    let request = QuotaRequest { waiters_ahead, ..*request };
                    let denial =
                        QuotaState::of(&views, limits.zone, now).admit(limits, &request, now).err();
                    denial
                        .unwrap_or(Denial::Held(Scope::tenant(), "The limit is reached.".into()))
                        .into()
                })
            }
            Err(cause) => {
                if limits.enforces_a_budget() {
                    require_local_budgets(cluster, cause)?;
                }
                // A budget that only warns must not hold a request up.
                let limits = limits.with_budgets(|budget| budget.enforce);
                let grant = self.admit_locally(limiter, caller, &limits, request, waiter).await?;
                self.local_admissions.fetch_add(1, Ordering::Relaxed);
                Ok(grant)
            }
        }
    }

    /// A quota state built from the holder's counters in Valkey, or `None` if the local state must be used instead.
    pub(super) async fn shared_quota_state(
        &self,
        cluster: &Cluster,
        limiter: &TenantLimiter,
        holder: &Holder,
    ) -> Result<Option<(QuotaState, Now)>, ApiError> {
        let tenant = &holder.tenant.name;
        let zone = &holder.tenant.settings.timezone;
        let scopes = [(holder.scope.clone(), Cow::Borrowed(holder.limits()))];
        let query = Query { scopes: &scopes, zone, now: now().wall, ask: None };
        match cluster.counters.ask(tenant, &query, &limiter.loads).await {
            Ok(CounterReply { views, .. }) => {
                let now = self.follow(limiter, &views, zone);
                Ok(Some((QuotaState::of(&views, zone, now), now)))
            }
            Err(cause) if holder.limits().enforced().next().is_some() => {
                require_local_budgets(cluster, cause).map(|()| None)
            }
            Err(_) => Ok(None),
        }
    }

    fn follow(&self, limiter: &TenantLimiter, views: &[View], zone: &Zone) -> Now {
        let mut quota_state = limiter.quota_state.lock();
        let now = now();
        quota_state.sync_to_revision(self.ledger.revision());
        quota_state.follow(views, zone, now);
        now
    }
}

/// Fails unless `budgets_without_valkey = "local"`.
fn require_local_budgets(cluster: &Cluster, cause: Unavailable) -> Result<(), ApiError> {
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
