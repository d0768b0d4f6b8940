//! What an admitted request keeps until it ends.

use std::sync::Arc;
use std::time::Duration;

use tacho_core::api::estimate::PromptSize;
use tacho_core::meter::receipt::Receipt;
use tacho_core::quota::{Grant, HoldRecord, Purpose, QuotaRequest, Spend};
use tokio::task::JoinHandle;

use super::tenant::TenantLimiter;
use crate::cluster::SharedHold;

/// An admitted request's concurrency slot and budget hold. Dropping it releases them, unless the receipt already has.
pub struct Permit {
    pub(super) limiter: Arc<TenantLimiter>,
    /// The request as it was last granted.
    pub(super) request: QuotaRequest,
    /// What it holds, and in which scopes.
    pub(super) record: HoldRecord,
    /// The hold in Valkey, on a replica.
    pub(super) shared_hold: Option<SharedHold>,
    pub grant: Grant,
    /// How long it has waited for other requests, in all.
    pub waited: Duration,
}

impl Permit {
    /// On a replica, the hold is also copied to the local state, and renewed in Valkey from now on.
    pub(super) fn note_grant(&mut self, request: QuotaRequest, grant: Grant, record: HoldRecord) {
        let former = std::mem::replace(&mut self.record, record);
        self.request = request;
        self.grant = grant;
        if let Some(shared_hold) = &mut self.shared_hold {
            self.limiter.quota_state.lock().hold(self.record.clone(), request.expected_tokens);
            shared_hold.keep(self.record.clone(), request.expected_tokens);
        }
        // A fallback may hold less than its request did.
        if request.purpose == Purpose::Fallback && self.record != former {
            self.limiter.waiters.wake(former.scopes());
        }
    }

    /// Whether `request` with the output cap `cap` needs no more than was checked for this one, and can use no more
    /// than it holds.
    pub fn covers(&self, request: &QuotaRequest, cap: u64) -> bool {
        let is_within =
            |needed: Spend, had: Spend| needed.tokens <= had.tokens && needed.cost <= had.cost;
        is_within(
            request.expected_spend(cap),
            self.request.expected_spend(self.grant.cap.unwrap_or(0)),
        ) && is_within(request.hold_for_cap(Some(cap)), self.held())
    }

    /// Notes what a model counted for the prompt, so that the tenant's later requests hold enough.
    pub fn learn_input(
        &self,
        model: &Arc<str>,
        prompt: PromptSize,
        context: Option<u64>,
        counted_input: u64,
    ) {
        self.limiter.input_excess.lock().entry(model.clone()).or_default().learn(
            prompt,
            context,
            counted_input,
        );
    }

    pub(super) fn held(&self) -> Spend {
        self.record.amount
    }

    /// Frees what a request with no receipt holds. It returns once the client's next request would find that gone.
    pub async fn release(mut self) {
        if let Some(released) = self.shared_hold.as_mut().and_then(SharedHold::release) {
            let _ = released.await;
        }
    }

    /// On a replica, returns the task that charges the receipt in Valkey.
    pub fn settle(mut self, receipt: &Receipt) -> Option<JoinHandle<()>> {
        if let Some(input) = receipt.counted_input() {
            let output = receipt.tokens.output.unwrap_or(0).checked_div(self.request.generations);
            self.limiter
                .usual_use
                .lock()
                .learn(input.saturating_sub(self.request.estimated_input), output);
        }
        self.shared_hold.as_mut()?.settle(receipt)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.limiter.quota_state.lock().release(self.request.id);
        self.limiter.waiters.wake(self.record.scopes());
    }
}
