//! Admits a request under its limits, waiting for other requests' holds to end if need be.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tacho_core::api::error::ApiError;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Receipt;
use tacho_core::meter::time::milliseconds;
use tacho_core::quota::{Denial, EffectiveLimits, Grant, QuotaRequest, QuotaState, Spend};
use tacho_store::Caller;
use tokio::task::JoinHandle;

use super::tenant::{NotAdmitted, RECHECK_INTERVAL, TenantLimiter, WAITING_UNITS};
use super::{Limiter, effective_limits};
use crate::clock;
use crate::cluster::SharedHold;

/// If Valkey takes longer than this to admit a request, the time is reported on the receipt as `budget_wait_ms`.
const SLOW_ADMISSION: Duration = Duration::from_millis(250);

/// How long a request may wait for other requests' holds to end, and how much of its tenant's queue it takes meanwhile.
pub struct WaitLimit {
    pub max_wait: Duration,
    /// The fraction that its body takes of the memory for its tenant's waiting requests.
    pub queue_fraction: f64,
}

/// An admitted request's concurrency slot and budget hold. Dropping it releases them, unless the receipt already has.
pub struct Permit {
    limiter: Arc<TenantLimiter>,
    id: RequestId,
    key_id: Arc<str>,
    /// The hold in Valkey, on a replica.
    claim: Option<SharedHold>,
    pub grant: Grant,
    pub waited: Duration,
}

impl Limiter {
    /// `refresh_caller` gives the caller as it is after a wait. `check_open` is called under the quota state's lock,
    /// so after `check_open` first fails, no hold is added and [`Limiter::holds`] is complete.
    pub async fn admit(
        &self,
        caller: &Caller,
        request: QuotaRequest,
        wait: WaitLimit,
        refresh_caller: impl Fn() -> Result<Caller, ApiError>,
        check_open: impl Fn() -> Result<(), ApiError>,
    ) -> Result<Permit, ApiError> {
        let limiter = self.limiter(&caller.tenant.name);
        let mut caller = caller.clone();
        let mut queue_permit = None;
        let mut waiting_since = None;
        loop {
            let mut released = pin!(limiter.released.notified());
            released.as_mut().enable();
            let asked_at = clock::now();
            let admitted = match &self.cluster {
                None => {
                    let local = self.admit_locally(
                        &limiter,
                        &caller,
                        effective_limits(&caller),
                        &request,
                        &check_open,
                    );
                    local.await.map(|grant| (grant, None))
                }
                Some(cluster) => {
                    // Waiters ask one at a time, or each release would send Valkey a call for every one of them.
                    let _one_at_a_time = if queue_permit.is_some() {
                        Some(limiter.retrying.lock().await)
                    } else {
                        None
                    };
                    let shared =
                        self.admit_on_valkey(cluster, &limiter, &caller, &request, &check_open);
                    Box::pin(shared).await.map(|(grant, claim)| (grant, Some(claim)))
                }
            };
            let reason = match admitted {
                Ok((grant, claim)) => {
                    let was_slow = claim.is_some() && clock::since(asked_at) > SLOW_ADMISSION;
                    let waited = waiting_since
                        .or(was_slow.then_some(asked_at))
                        .map(clock::since)
                        .unwrap_or_default();
                    tracing::debug!(
                        id = request.id.as_str(),
                        cap = grant.cap,
                        waited_ms = milliseconds(waited),
                        "admitted"
                    );
                    let key_id = caller.key.id.clone();
                    return Ok(Permit {
                        limiter: limiter.clone(),
                        id: request.id,
                        key_id,
                        claim,
                        grant,
                        waited,
                    });
                }
                Err(NotAdmitted::Denied(Denial::Held(reason))) => reason,
                Err(other) => return Err(log_refusal(request.id, other)),
            };
            if queue_permit.is_none() {
                let units = (wait.queue_fraction * f64::from(WAITING_UNITS)).ceil() as u32;
                queue_permit =
                    limiter.admission_queue.try_acquire_many(units.clamp(1, WAITING_UNITS)).ok();
                tracing::debug!(
                    id = request.id.as_str(),
                    reason,
                    has_room = queue_permit.is_some(),
                    "waiting for a limit"
                );
            }
            let time_left = wait
                .max_wait
                .saturating_sub(clock::since(*waiting_since.get_or_insert_with(clock::now)));
            if queue_permit.is_none() || time_left.is_zero() {
                return Err(log_refusal(request.id, Denial::Held(reason).into()));
            }
            let _ = tokio::time::timeout(time_left.min(RECHECK_INTERVAL), released).await;
            caller = refresh_caller()?;
        }
    }

    pub(super) async fn admit_locally(
        &self,
        limiter: &Arc<TenantLimiter>,
        caller: &Caller,
        limits: EffectiveLimits<'_>,
        request: &QuotaRequest,
        check_open: &impl Fn() -> Result<(), ApiError>,
    ) -> Result<Grant, NotAdmitted> {
        let admit = |quota_state: &mut QuotaState, now| {
            check_open()?;
            Ok(quota_state.admit(limits, request, now)?)
        };
        limiter.with_loaded_quota(&self.ledger, &caller.tenant, Some(&caller.key.id), admit).await
    }
}

/// The error for the client, which is logged too. It names limits and amounts, and none of the request's text.
fn log_refusal(id: RequestId, refusal: NotAdmitted) -> ApiError {
    let error = ApiError::from(refusal);
    tracing::debug!(id = id.as_str(), reason = error.message, "not admitted");
    error
}

impl Permit {
    /// On a replica, settles the hold in Valkey in a task: charges the receipt, or only releases the hold if there is none.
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
