//! Admits a request under its limits, waiting in order for other requests to end if need be.

use std::sync::Arc;
use std::time::Duration;

use tacho_core::api::error::ApiError;
use tacho_core::meter::time::milliseconds;
use tacho_core::quota::{
    Denial, EffectiveLimits, Grant, HoldRecord, Labels, Purpose, QuotaRequest, QuotaState, Spend,
};
use tacho_store::Caller;

use super::tenant::{NotAdmitted, RECHECK_INTERVAL, TenantLimiter, WAITING_UNITS};
use super::waiters::Place;
use super::{Limiter, Permit};
use crate::clock;

/// If Valkey takes longer than this to admit a request, the time is reported on the receipt as `budget_wait_ms`.
const SLOW_ADMISSION: Duration = Duration::from_millis(250);

/// One person who waits for their own limits must leave room for colleagues to wait.
const WAITING_UNITS_OF_AN_END_USER: u32 = WAITING_UNITS / 8;

/// How a request waits for other requests to end, and what it checks meanwhile.
pub trait AdmissionContext: Sync {
    /// What tells the scopes that it is in.
    fn labels(&self) -> Labels<'_>;

    fn max_wait(&self) -> Duration;

    /// The fraction that it takes of the room for its tenant's waiting requests.
    fn queue_fraction(&self) -> f64;

    /// The caller as it is after a wait.
    fn refresh_caller(&self, caller: &Caller) -> Result<Caller, ApiError>;

    /// Called under the quota state's lock. So after it first fails, no hold is added and [`Limiter::holds`] is complete.
    fn check_open(&self) -> Result<(), ApiError>;
}

impl Limiter {
    pub async fn admit(
        &self,
        caller: &Caller,
        mut request: QuotaRequest,
        waiter: &dyn AdmissionContext,
    ) -> Result<Permit, ApiError> {
        let limiter = self.limiter(&caller.tenant.name);
        let limits = caller.limits(&waiter.labels());
        limiter.expect_tokens(&mut request, limits.tokens_per_minute());
        let grant = Grant { cap: None, counted_at: request.started_at };
        let record = limits.hold_record(&request, &grant);
        let shared_hold = self
            .cluster
            .as_ref()
            .map(|cluster| cluster.counters.claim(&caller.tenant.name, record.clone()));
        let mut permit =
            Permit { limiter, request, record, shared_hold, grant, waited: Duration::ZERO };
        let Err(refusal) = self.wait_for_grant(&mut permit, caller, request, waiter).await else {
            return Ok(permit);
        };
        let was_refused_at_once = permit.waited.is_zero()
            && matches!(&refusal, NotAdmitted::Denied(denial) if !matches!(denial, Denial::Held(..)));
        if let Some(shared_hold) = permit.shared_hold.as_mut().filter(|_| was_refused_at_once) {
            shared_hold.dismiss();
        }
        // On a replica, this gives up its place among the cluster's waiters.
        permit.release().await;
        Err(log_refusal(&request, refusal))
    }

    /// Replaces a running request's hold with the one that a fallback model needs, and tells whether it did. If not,
    /// the hold is as it was. After an error, the request holds nothing and must end.
    pub async fn admit_fallback(
        &self,
        permit: &mut Permit,
        caller: &Caller,
        request: QuotaRequest,
        waiter: &dyn AdmissionContext,
    ) -> Result<bool, ApiError> {
        let request = QuotaRequest { expected_tokens: permit.request.expected_tokens, ..request };
        let held = permit.held();
        let Err(refusal) = self.wait_for_grant(permit, caller, request, waiter).await else {
            return Ok(true);
        };
        let error = log_refusal(&request, refusal);
        if permit.held() == held { Ok(false) } else { Err(error) }
    }

    async fn wait_for_grant(
        &self,
        permit: &mut Permit,
        caller: &Caller,
        mut request: QuotaRequest,
        waiter: &dyn AdmissionContext,
    ) -> Result<(), NotAdmitted> {
        let limiter = permit.limiter.clone();
        let id = request.id;
        let began = clock::now();
        let waited_before = permit.waited;
        let mut caller = caller.clone();
        let mut room = None;
        let mut place: Option<Place<'_>> = None;
        loop {
            let mut limits = caller.limits(&waiter.labels());
            if request.purpose == Purpose::Unbilled {
                limits = limits.with_budgets(|_| false);
            }
            request.waiters_ahead = limiter.waiters.ahead_of(id, &limits);
            let answer = match &self.cluster {
                None => self.admit_locally(&limiter, &caller, &limits, &request, waiter).await,
                Some(cluster) => {
                    Box::pin(
                        self.admit_on_valkey(cluster, &limiter, &caller, &limits, &request, waiter),
                    )
                    .await
                }
            };
            let answer = answer.map(|grant| (grant, limits.hold_record(&request, &grant)));
            drop(limits);
            let waited = clock::since(began);
            if place.is_some() || (self.cluster.is_some() && waited > SLOW_ADMISSION) {
                permit.waited = waited_before + waited;
            }
            let (scope, reason) = match answer {
                Ok((grant, record)) => {
                    permit.note_grant(request, grant, record);
                    tracing::debug!(
                        id = id.as_str(),
                        cap = grant.cap,
                        waited_ms = milliseconds(permit.waited),
                        "admitted"
                    );
                    return Ok(());
                }
                Err(NotAdmitted::Denied(Denial::Held(scope, reason))) => (scope, reason),
                Err(other) => return Err(other),
            };
            if request.purpose == Purpose::Fallback {
                let unheld = HoldRecord { amount: Spend::default(), ..permit.record.clone() };
                permit.note_grant(request, Grant { cap: None, ..permit.grant }, unheld);
            }
            let units = ((waiter.queue_fraction() * f64::from(WAITING_UNITS)).ceil() as u32)
                .clamp(1, WAITING_UNITS);
            if room.is_none() {
                let is_over_share = scope.is_of_an_end_user()
                    && limiter.waiters.units_under(&scope) >= WAITING_UNITS_OF_AN_END_USER;
                room =
                    limiter.admission_queue.try_acquire_many(units).ok().filter(|_| !is_over_share);
                tracing::debug!(
                    id = id.as_str(),
                    reason,
                    has_room = room.is_some(),
                    "waiting for a limit"
                );
            }
            let time_left = waiter.max_wait().saturating_sub(waited);
            if room.is_none() || time_left.is_zero() {
                return Err(Denial::Held(scope, reason).into());
            }
            match &place {
                Some(place) if place.scope == scope => {
                    let _ = tokio::time::timeout(
                        time_left.min(RECHECK_INTERVAL),
                        place.woken.notified(),
                    )
                    .await;
                    caller = waiter.refresh_caller(&caller)?;
                }
                // It asks again at once, since what ended before it had this place woke nobody.
                _ => place = Some(limiter.waiters.join(id, scope, units)),
            }
        }
    }

    pub(super) async fn admit_locally(
        &self,
        limiter: &Arc<TenantLimiter>,
        caller: &Caller,
        limits: &EffectiveLimits<'_>,
        request: &QuotaRequest,
        waiter: &dyn AdmissionContext,
    ) -> Result<Grant, NotAdmitted> {
        let admit = |quota_state: &mut QuotaState, now| {
            waiter.check_open()?;
            Ok(quota_state.admit(limits, request, now)?)
        };
        limiter.with_loaded_quota(&self.ledger, &caller.tenant, admit).await
    }
}

/// The error for the client, which is logged too. It names limits and amounts, and none of the request's text.
fn log_refusal(request: &QuotaRequest, refusal: NotAdmitted) -> ApiError {
    let error = ApiError::from(refusal);
    tracing::debug!(id = request.id.as_str(), reason = error.message, "not admitted");
    error
}
