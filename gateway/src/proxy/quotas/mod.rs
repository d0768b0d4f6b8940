//! The quota states of all tenants, and the waiting that their pure arithmetic leaves out.

mod limiter;
mod shared;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use http::{HeaderMap, HeaderName, HeaderValue};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Receipt;
use tacho_core::quota::limits::Share;
use tacho_core::quota::{
    Denial, EffectiveLimits, Grant, Holding, Now, OwnLimits, Passed, QuotaRequest, QuotaState,
    QuotaStatus, Spend,
};
use tacho_store::ledger::{Correction, Ledger};
use tacho_store::{Caller, Holder};
use tokio::task::JoinHandle;

use self::limiter::{SEATS, TenantLimiter};
use crate::cluster::{Claim, Cluster};

/// A waiting request looks again this often, since a new day or a new limit wakes nobody.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// An admission that takes this long has waited for a budget's counters, and its receipt says so.
const NOTICEABLE: Duration = Duration::from_millis(250);

/// For requests, then for tokens: the limit, what remains, and the time until it is full again.
pub const RATE_HEADERS: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];

pub struct Quotas {
    /// A tenant has one from its first request that meets a limit.
    limiters: DashMap<Arc<str>, Arc<TenantLimiter>>,
    ledger: Arc<Ledger>,
    /// With one, the quota states only follow its counters, and decide when those cannot be had.
    cluster: Option<Arc<Cluster>>,
    /// Of a replica's requests, those that its own quota states admitted.
    pub local_admissions: AtomicU64,
}

/// The terms on which a request may wait for holds to end.
pub(super) struct Wait {
    pub max_wait: Duration,
    /// Of the memory that its tenant's waiting requests may take, how much its body does.
    pub share_of_room: f64,
}

/// What an admitted request holds. Dropping it frees whatever its receipt has not.
pub(super) struct Permit {
    limiter: Arc<TenantLimiter>,
    id: RequestId,
    key_id: Arc<str>,
    claim: Option<Claim>,
    pub grant: Grant,
    pub waited: Duration,
}

impl Quotas {
    pub(super) fn new(ledger: Arc<Ledger>, cluster: Option<Arc<Cluster>>) -> Quotas {
        Quotas { limiters: DashMap::new(), ledger, cluster, local_admissions: AtomicU64::new(0) }
    }

    /// `current` gives the caller as it is by now, after a wait. `check_open` is called under the quota state's
    /// lock, so once it fails, [`Quotas::holds`] misses none.
    pub(super) async fn admit(
        &self,
        caller: &Caller,
        ask: QuotaRequest,
        Wait { max_wait, share_of_room }: Wait,
        current: impl Fn() -> Result<Caller, ApiError>,
        check_open: impl Fn() -> Result<(), ApiError>,
    ) -> Result<Permit, ApiError> {
        let (limiter, mut caller) = (self.limiter(&caller.tenant.name), caller.clone());
        let (mut seat, mut waiting_since) = (None, None::<Instant>);
        loop {
            let mut released = pin!(limiter.released.notified());
            released.as_mut().enable();
            let asked = self.cluster.as_ref().map(|_| Instant::now());
            let answer = match &self.cluster {
                None => self
                    .admit_here(&limiter, &caller, terms(&caller), &ask, &check_open)
                    .await?
                    .map(|it| (it, None)),
                Some(cluster) => {
                    // Or every release would send Valkey as many calls at once as there are waiters.
                    let _turn =
                        if seat.is_some() { Some(limiter.retrying.lock().await) } else { None };
                    let shared = self.admit_shared(cluster, &limiter, &caller, &ask, &check_open);
                    Box::pin(shared).await?.map(|(grant, claim)| (grant, Some(claim)))
                }
            };
            let message = match answer {
                Ok((grant, claim)) => {
                    let since = waiting_since.or(asked.filter(|it| it.elapsed() > NOTICEABLE));
                    let waited = since.map(|since| since.elapsed()).unwrap_or_default();
                    let (limiter, key_id) = (limiter.clone(), caller.key.id.clone());
                    return Ok(Permit { limiter, id: ask.id, key_id, claim, grant, waited });
                }
                Err(Denial::Held(message)) => message,
                Err(denial) => return Err(refusal(denial)),
            };
            seat = seat.or_else(|| {
                let seats = (share_of_room * f64::from(SEATS)).ceil() as u32;
                limiter.seats.try_acquire_many(seats.clamp(1, SEATS)).ok()
            });
            let left =
                max_wait.saturating_sub(waiting_since.get_or_insert_with(Instant::now).elapsed());
            if seat.is_none() || left.is_zero() {
                return Err(refusal(Denial::Held(message)));
            }
            let _ = tokio::time::timeout(left.min(LOOK_AGAIN), released).await;
            caller = current()?;
        }
    }

    async fn admit_here(
        &self,
        limiter: &Arc<TenantLimiter>,
        caller: &Caller,
        terms: EffectiveLimits<'_>,
        ask: &QuotaRequest,
        check_open: &impl Fn() -> Result<(), ApiError>,
    ) -> Result<Result<Grant, Denial>, ApiError> {
        let admit = |quota_state: &mut QuotaState, now| match check_open() {
            Ok(()) => quota_state.admit(terms, ask, now).map(Ok),
            Err(closed) => Ok(Err(closed)),
        };
        match limiter.consult(&self.ledger, &caller.tenant, Some(&caller.key.id), admit).await? {
            Ok(granted) => granted.map(Ok),
            Err(denial) => Ok(Err(denial)),
        }
    }

    pub async fn quota_status(&self, holder: &Holder) -> Result<QuotaStatus, ApiError> {
        self.ask_of(holder, QuotaState::quota_status).await
    }

    pub(super) async fn passed(
        &self,
        holder: &Holder,
        share: Share,
    ) -> Result<Vec<Passed>, ApiError> {
        self.ask_of(holder, |quota_state, terms, now| quota_state.passed(terms, share, now)).await
    }

    /// It must be called as the ledger takes the receipt, so that a load counts it exactly once.
    pub(super) fn settle(&self, receipt: &Receipt) {
        if let Some(limiter) = self.limiters.get(&receipt.tenant) {
            let used = Spend::of(receipt);
            limiter.quota_state.lock().settle(
                receipt.id,
                &receipt.key_id,
                receipt.started_at,
                used,
            );
        }
    }

    /// It must be called as the ledger takes the adjustment, for the same reason.
    pub fn adjust(&self, correction: &Correction) {
        let (limiter, key_id) =
            (self.limiter(&correction.tenant), correction.key_id.as_deref().map(Arc::from));
        let mut quota_state = limiter.quota_state.lock();
        quota_state.charge(key_id.as_ref(), correction.at, correction.totals().into());
        quota_state.to_review.extend([None, key_id]);
        limiter.released.notify_waiters();
    }

    /// What every running request holds, with its tenant.
    pub fn holds(&self) -> Vec<(Arc<str>, Holding)> {
        let mut all = Vec::new();
        for limiter in &self.limiters {
            all.extend(limiter.quota_state.lock().holdings().map(|it| (limiter.key().clone(), it)));
        }
        all
    }

    /// Counts what a request of another process holds.
    pub fn adopt(&self, tenant: &str, holding: &Holding) {
        self.limiter(tenant).quota_state.lock().adopt(holding);
    }

    /// Its receipt must be in the ledger's present edition by now.
    pub fn release_adopted(&self, tenant: &str, Holding { id, key_id, counted_at, .. }: &Holding) {
        let limiter = self.limiter(tenant);
        limiter.quota_state.lock().settle(*id, key_id, *counted_at, Spend::default());
        limiter.released.notify_waiters();
    }

    /// Another replica's holds have ended.
    pub(super) fn wake(&self, tenant: &str) {
        self.limiters.get(tenant).inspect(|limiter| limiter.released.notify_waiters());
    }

    /// Has the budgets of a tenant, or of a key, looked at for warnings.
    pub fn review(&self, tenant: &str, key_id: Option<Arc<str>>) {
        self.limiter(tenant).quota_state.lock().to_review.insert(key_id);
    }

    /// Each tenant and key that is due for review.
    pub(super) fn take_reviews(&self) -> Vec<(Arc<str>, Option<Arc<str>>)> {
        let mut due = Vec::from_iter(self.cluster.iter().flat_map(|it| it.counters.take_charged()));
        for limiter in &self.limiters {
            due.extend(
                limiter
                    .quota_state
                    .lock()
                    .to_review
                    .drain()
                    .map(|key_id| (limiter.key().clone(), key_id)),
            );
        }
        due
    }

    pub(super) fn add_rate_headers(&self, caller: &Caller, headers: &mut HeaderMap) {
        let Some(limiter) =
            self.limiters.get(&caller.tenant.name).filter(|_| !terms(caller).is_unlimited())
        else {
            return;
        };
        let rates = limiter.quota_state.lock().tightest_rates(&caller.key.id);
        for (rate, names) in rates.into_iter().zip(RATE_HEADERS) {
            let Some(rate) = rate else { continue };
            let reset =
                HeaderValue::try_from(format!("{}s", rate.reset.as_millis() as f64 / 1000.0));
            let values = [rate.limit.into(), rate.remaining.into()].into_iter().chain(reset);
            headers.extend(names.map(HeaderName::from_static).into_iter().zip(values));
        }
    }

    async fn ask_of<T>(
        &self,
        holder: &Holder,
        ask: impl Fn(&mut QuotaState, OwnLimits<'_>, Now) -> Result<T, Denial>,
    ) -> Result<T, ApiError> {
        let (tenant, key_id) = (&holder.tenant, holder.key_id());
        let terms = OwnLimits { limits: holder.limits(), key_id, zone: &tenant.settings.timezone };
        let limiter = self.limiter(&tenant.name);
        if let Some(cluster) = &self.cluster
            && let Some((mut quota_state, now)) =
                self.shared_quota_state(cluster, &limiter, holder).await?
        {
            return ask(&mut quota_state, terms, now).map_err(refusal);
        }
        limiter
            .consult(&self.ledger, tenant, key_id, |quota_state, now| ask(quota_state, terms, now))
            .await?
            .map_err(refusal)
    }

    fn limiter(&self, tenant: &str) -> Arc<TenantLimiter> {
        if let Some(limiter) = self.limiters.get(tenant) {
            return limiter.clone();
        }
        self.limiters.entry(tenant.into()).or_insert_with(TenantLimiter::new).clone()
    }
}

impl Permit {
    /// The task ends once other replicas count the receipt, or without one see the hold gone.
    pub fn settle(mut self, receipt: Option<&Receipt>) -> Option<JoinHandle<()>> {
        self.claim.as_mut()?.settle(receipt.map(Spend::of).unwrap_or_default())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.limiter.quota_state.lock().settle(
            self.id,
            &self.key_id,
            self.grant.counted_at,
            Spend::default(),
        );
        self.limiter.released.notify_waiters();
    }
}

pub(super) fn terms(caller: &Caller) -> EffectiveLimits<'_> {
    let (tenant, key) = (&caller.tenant.settings, &caller.key);
    EffectiveLimits {
        tenant: &tenant.limits,
        key: &key.settings.limits,
        key_id: &key.id,
        zone: &tenant.timezone,
    }
}

fn refusal(denial: Denial) -> ApiError {
    let limited = |message, wait| ApiError {
        retry_after: Some(wait),
        ..ApiError::new(Code::RateLimitExceeded, message)
    };
    match denial {
        Denial::Rate { message, retry_after } => limited(message, retry_after),
        Denial::Held(message) => limited(message, LOOK_AGAIN),
        Denial::Spent(message) => ApiError::new(Code::InsufficientQuota, message),
        Denial::Unpriced(owner) => ApiError::new(
            Code::ModelNotPriced,
            format!("The {owner} has a cost budget, and this model has no price."),
        ),
        Denial::Unloaded(_) => ApiError::new(Code::InternalError, "The budget could not be read."),
    }
}
