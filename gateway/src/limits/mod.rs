//! Limits on tenants, keys and their end users, models and tags, and the cap on bodies in memory.
//!
//! [`Limiter`] is the one interface. It decides from this process's own counters, or on a replica from Valkey's.
//! The arithmetic is in `tacho_core::quota`; this module adds the loading and the waiting.
//!
//! A *hold* is the most that a running request may spend, set aside from its budgets. Admission answers with a `Grant`,
//! which has the output cap that the hold covers. The request keeps a [`Permit`], which releases the hold when it is
//! dropped, and on a replica owns the `SharedHold` in Valkey. A `HoldRecord` describes a hold to another process.

mod admission;
mod memory;
mod permit;
mod rate_headers;
mod tenant;
mod valkey;
mod waiters;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use dashmap::DashMap;
use tacho_core::api::endpoint::{BodyKind, Route};
use tacho_core::api::error::ApiError;
use tacho_core::api::estimate::PromptSize;
use tacho_core::meter::receipt::{Outcome, Receipt};
use tacho_core::quota::limits::Fraction;
use tacho_core::quota::{
    Denial, HoldRecord, Labels, Now, OwnLimits, Part, Passed, QuotaState, QuotaStatus, Scope,
    Spend, TemplateBound,
};
use tacho_store::ledger::{Correction, Ledger};
use tacho_store::{Directory, Holder};

pub use self::admission::AdmissionContext;
pub use self::memory::{Memory, Reservation};
pub use self::permit::Permit;
pub use self::rate_headers::rate_header_names;
use self::tenant::{NotAdmitted, TenantLimiter};
use crate::clock;
use crate::cluster::Cluster;

const RECEIPTS_RECALLED: usize = 2_000;

pub struct Limiter {
    /// The limiters, by tenant. A tenant gets its entry with its first request that meets a limit.
    limiters: DashMap<Arc<str>, Arc<TenantLimiter>>,
    /// By the name of a model, and whether the route has a chat template. It outlasts a reload.
    templates: DashMap<(Arc<str>, bool), TemplateBound>,
    ledger: Arc<Ledger>,
    /// Set on a replica. Its local quota states mirror Valkey's counters, and decide only while those are unavailable.
    cluster: Option<Arc<Cluster>>,
    /// How many requests a replica has admitted without Valkey.
    pub local_admissions: AtomicU64,
}

impl Limiter {
    pub fn new(ledger: Arc<Ledger>, cluster: Option<Arc<Cluster>>) -> Limiter {
        Limiter {
            limiters: DashMap::new(),
            templates: DashMap::new(),
            ledger,
            cluster,
            local_admissions: AtomicU64::new(0),
        }
    }

    pub async fn quota_status(&self, holder: &Holder) -> Result<QuotaStatus, ApiError> {
        self.query_quota(holder, QuotaState::quota_status).await
    }

    /// A tenant's or a key's status, with that of each model and tag that has limits, and of one end user.
    pub async fn quota_status_with_parts(
        &self,
        owner: &Holder,
        end_user: Option<&str>,
    ) -> Result<QuotaStatus, ApiError> {
        let mut status = self.quota_status(owner).await?;
        for part in end_user.map(Part::EndUser).into_iter().chain(owner.limits().named_parts()) {
            let holder = owner.with(part);
            if holder.limits().is_none() {
                continue;
            }
            let of_part = self.quota_status(&holder).await?;
            match part {
                Part::EndUser(_) => status.per_end_user = Some(Box::new(of_part)),
                Part::Model(name) => _ = status.per_model.insert(name.into(), of_part),
                Part::Tag(pair) => _ = status.per_tag.insert(pair.into(), of_part),
            }
        }
        Ok(status)
    }

    pub async fn passed(&self, holder: &Holder, share: Fraction) -> Result<Vec<Passed>, ApiError> {
        self.query_quota(holder, |quota_state, limits, now| quota_state.passed(limits, share, now))
            .await
    }

    /// Counts a receipt. It must be called as the ledger takes the receipt, so that a load counts it exactly once.
    pub fn settle(&self, receipt: &Receipt) {
        if let Some(limiter) = self.limiters.get(&receipt.tenant) {
            let used = Spend::of(receipt);
            limiter.quota_state.lock().settle(
                receipt.id,
                &Labels::of(receipt),
                receipt.started_at,
                used,
            );
        }
    }

    /// The most input that a model can charge a tenant's request for. `context` is its window, if that is known.
    pub fn max_input(
        &self,
        tenant: &str,
        model: &Arc<str>,
        route: Route,
        prompt: PromptSize,
        context: Option<u64>,
    ) -> u64 {
        let template =
            self.templates.get(&(model.clone(), route.is_conversation())).map(|bound| *bound);
        let excess = self
            .limiters
            .get(tenant)
            .and_then(|limiter| limiter.input_excess.lock().get(model).copied());
        excess.unwrap_or_default().max_input(prompt, context, template.unwrap_or_default())
    }

    pub fn learn_template(&self, model: &Arc<str>, route: Route, counted_input: u64) {
        self.templates
            .entry((model.clone(), route.is_conversation()))
            .or_default()
            .learn(counted_input);
    }

    /// Learns the models' templates from the ledger's latest receipts, so that a restart does not forget them.
    pub async fn recall_templates(&self) {
        let gather = |counts: &mut Vec<_>, receipt: &Receipt| {
            let counted = receipt.counted_input().filter(|_| receipt.outcome == Outcome::Ok);
            let has_a_template = |route: &Route| {
                route.endpoint().body != BodyKind::Foreign && !route.has_opaque_reply()
            };
            if let Some((route, input)) =
                Route::from_path(&receipt.route).filter(has_a_template).zip(counted)
            {
                counts.push((receipt.served_model.clone(), route, input));
            }
        };
        let latest = self.ledger.fold(RECEIPTS_RECALLED, Vec::new(), gather).await;
        for (model, route, input) in latest.unwrap_or_default().into_iter().rev() {
            self.learn_template(&model, route, input);
        }
    }

    /// Drops what is kept, here and in Valkey, for deleted tenants and for scopes that are idle or can no longer be used.
    pub async fn forget_idle(&self, directory: &Directory) {
        let mut forgotten = Vec::new();
        self.limiters.retain(|tenant, limiter| {
            let is_gone = |scope: &Scope| directory.is_gone(tenant, scope);
            let mut quota_state = limiter.quota_state.lock();
            let idle = quota_state.forget_idle(clock::now(), is_gone).into_iter();
            let mut scopes: Vec<_> = idle.map(|scope| (scope.clone(), is_gone(&scope))).collect();
            let is_kept = !directory.is_deleted(tenant)
                || quota_state.has_holds()
                || Arc::strong_count(limiter) > 1;
            if !is_kept {
                scopes.push((Scope::tenant(), true));
            }
            forgotten.push((tenant.clone(), scopes, is_kept && quota_state.has_parts()));
            is_kept
        });
        let Some(cluster) = &self.cluster else { return };
        for (tenant, scopes, has_parts) in forgotten {
            cluster.counters.evict(&tenant, &scopes).await;
            if has_parts {
                cluster.counters.evict_end_users(&tenant).await;
            }
        }
    }

    /// Counts an adjustment. It must be called as the ledger takes it, so that a load counts it exactly once.
    pub fn adjust(&self, correction: &Correction) {
        let limiter = self.limiter(&correction.tenant);
        limiter.quota_state.lock().charge(
            &correction.labels(),
            correction.at,
            correction.totals().into(),
        );
        limiter.waiters.wake_all();
    }

    /// What every running request holds, with its tenant.
    pub fn holds(&self) -> Vec<(Arc<str>, HoldRecord)> {
        let mut all = Vec::new();
        for limiter in &self.limiters {
            all.extend(
                limiter
                    .quota_state
                    .lock()
                    .hold_records()
                    .map(|hold_record| (limiter.key().clone(), hold_record)),
            );
        }
        all
    }

    /// Counts what a request of another process holds.
    pub fn adopt(&self, tenant: &str, hold_record: &HoldRecord) {
        self.limiter(tenant).quota_state.lock().hold(hold_record.clone(), 0);
    }

    /// Releases another process's hold. Its receipt must be in the ledger's present revision by now.
    pub fn release_adopted(&self, tenant: &str, hold_record: &HoldRecord) {
        let limiter = self.limiter(tenant);
        limiter.quota_state.lock().release(hold_record.id);
        limiter.waiters.wake(hold_record.scopes());
    }

    /// Wakes a tenant's waiting requests, because holds on another replica have been released.
    pub fn wake(&self, tenant: &str) {
        if let Some(limiter) = self.limiters.get(tenant) {
            limiter.waiters.wake_all();
        }
    }

    /// Queues a check of a scope's budgets against their warning thresholds.
    pub fn review(&self, tenant: &str, scope: Scope) {
        self.limiter(tenant).quota_state.lock().to_review.insert(scope);
    }

    /// Takes the scopes whose budgets are queued for a check against their warning thresholds.
    pub fn take_reviews(&self) -> Vec<(Arc<str>, Scope)> {
        let mut due = self
            .cluster
            .iter()
            .flat_map(|cluster| cluster.counters.take_charged())
            .collect::<Vec<_>>();
        for limiter in &self.limiters {
            due.extend(
                limiter
                    .quota_state
                    .lock()
                    .to_review
                    .drain()
                    .map(|scope| (limiter.key().clone(), scope)),
            );
        }
        due
    }

    async fn query_quota<T>(
        &self,
        holder: &Holder,
        ask: impl Fn(&mut QuotaState, OwnLimits<'_>, Now) -> Result<T, Denial>,
    ) -> Result<T, ApiError> {
        let tenant = &holder.tenant;
        let limits = OwnLimits {
            scope: &holder.scope,
            limits: holder.limits(),
            zone: &tenant.settings.timezone,
        };
        let limiter = self.limiter(&tenant.name);
        if let Some(cluster) = &self.cluster
            && let Some((mut quota_state, now)) =
                self.shared_quota_state(cluster, &limiter, holder).await?
        {
            return Ok(ask(&mut quota_state, limits, now).map_err(NotAdmitted::Denied)?);
        }
        let ask = |quota_state: &mut QuotaState, now| Ok(ask(quota_state, limits, now)?);
        Ok(limiter.with_loaded_quota(&self.ledger, tenant, ask).await?)
    }

    fn limiter(&self, tenant: &str) -> Arc<TenantLimiter> {
        if let Some(limiter) = self.limiters.get(tenant) {
            return limiter.clone();
        }
        self.limiters.entry(tenant.into()).or_insert_with(TenantLimiter::new).clone()
    }
}
