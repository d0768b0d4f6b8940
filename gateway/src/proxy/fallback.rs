//! Holds what a request may spend on a fallback model, before it goes there.

use std::pin::pin;

use tacho_core::api::error::ApiError;
use tacho_core::meter::receipt::Flag;
use tacho_core::meter::time::milliseconds;
use tacho_core::quota::{Purpose, QuotaRequest};
use tacho_core::routing::Fallback;

use super::admit::{Admission, quota_request};
use super::exchange::{Exchange, ReplayableRequest};
use crate::auth;

impl Exchange {
    /// Tells whether the request now has a hold for the fallback. It waits if only other requests' holds are in the way.
    pub(super) async fn hold_for_fallback(
        &mut self,
        fallback: &Fallback,
        replayable: &ReplayableRequest,
    ) -> Result<bool, ApiError> {
        let ReplayableRequest { caller, labels, .. } = replayable;
        let request = replayable.request_for(&self.plan.targets_of(fallback).model);
        let (Some(permit), Some(held_cap)) = (self.guard.permit.as_mut(), self.output.held_cap)
        else {
            return Ok(true);
        };
        let blank = QuotaRequest::new(self.id, permit.grant.counted_at, Purpose::Fallback);
        let mut wanted = quota_request(
            &self.gateway,
            &self.setup.registry,
            &self.key.tenant,
            blank,
            request,
            self.plan.targets_of(fallback),
        );
        let is_covered = permit.covers(&wanted, held_cap.min(wanted.cap));
        if is_covered && held_cap >= wanted.cap {
            return Ok(true);
        }
        // A reply that is cut short of the client's own cap is worse than another try of the model that it asked for.
        wanted.required_cap =
            wanted.required_cap.max(request.cap().map_or(0, |cap| cap.min(held_cap)));
        let caller = auth::refresh(&self.gateway.store, caller, labels.end_user.as_deref())?;
        let admission = Admission {
            gateway: &self.gateway,
            config: &self.setup.config,
            labels,
            body_bytes: request.body.len(),
        };
        let is_held = {
            let admit =
                pin!(self.gateway.limiter.admit_fallback(permit, &caller, wanted, &admission));
            self.deadlines.run_within(&mut self.downstream, admit).await??
        };
        if is_held {
            self.output.held_cap = permit.grant.cap;
            self.output.lowered_cap = permit.grant.cap.filter(|&cap| cap < wanted.cap);
            self.output.most = wanted.cap.saturating_mul(wanted.generations);
            self.gateway.store.ledger.update(self.id, |receipt| {
                receipt.started_at = permit.grant.counted_at;
                receipt.latency.budget_wait_ms = Some(milliseconds(permit.waited));
                if self.output.lowered_cap.is_some() {
                    receipt.raise(Flag::CapLowered);
                }
            });
        }
        // The present hold is enough for a lower cap, which serves where no new hold can be taken, as in an upgrade.
        // A request whose output cannot be capped has no lower cap.
        Ok(is_held || (is_covered && !wanted.is_uncapped))
    }
}
