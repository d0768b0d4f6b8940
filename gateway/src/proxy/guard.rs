//! The one place where a request ends. However it ends, this emits exactly one receipt.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tacho_core::api::error::Code;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{Failure, Outcome, Receipt};
use tacho_core::meter::time::milliseconds;
use tacho_store::ledger::Recorded;
use tokio::task::JoinHandle;

use super::Gateway;
use super::link::CancelHandle;
use super::quotas::Permit;
use crate::telemetry::Trace;
use crate::upstream::Stake;

pub(super) struct Guard {
    gateway: Arc<Gateway>,
    id: RequestId,
    started: Instant,
    permit: Option<Permit>,
    settlement: Option<JoinHandle<()>>,
    pub trace: Option<Box<Trace>>,
    /// In the upstream of the latest attempt.
    pub stake: Option<Arc<Stake>>,
}

impl Guard {
    /// `receipt` is the one that stands if the process dies.
    pub fn open(
        gateway: Arc<Gateway>,
        receipt: Receipt,
        started: Instant,
        cancel_handle: CancelHandle,
        permit: Option<Permit>,
        trace: Option<Box<Trace>>,
    ) -> Guard {
        let id = receipt.id;
        gateway.running.insert(id, cancel_handle);
        gateway.in_flight.fetch_add(1, Ordering::AcqRel);
        gateway.store.ledger.begin(receipt, started);
        Guard { gateway, id, started, permit, settlement: None, trace, stake: None }
    }

    pub fn reroute(&self, edit: impl FnOnce(&mut Receipt)) {
        self.gateway.store.ledger.reroute(self.id, edit);
    }

    /// Completes the receipt with `fill` and hands it to every sink. `if_unrecordable` may change
    /// it when the ledger cannot make it safe, since the client is then not given its reply.
    pub fn settle(
        &mut self,
        fill: impl FnOnce(&mut Receipt),
        if_unrecordable: impl FnOnce(&mut Receipt),
    ) -> Option<Recorded> {
        let mut receipt = self.gateway.store.ledger.end(self.id)?;
        receipt.latency.total_ms = Some(milliseconds(self.started.elapsed()));
        fill(&mut receipt);
        let recorded = self
            .gateway
            .store
            .ledger
            .record(receipt, if_unrecordable, |receipt| self.gateway.quotas.settle(receipt));
        self.settlement =
            self.permit.take().and_then(|permit| permit.settle(Some(&recorded.receipt)));
        self.stake.take().inspect(|stake| stake.settle(recorded.receipt.tokens.output));
        self.gateway.telemetry.record(&recorded.receipt, self.trace.take());
        Some(recorded)
    }

    /// Until the other replicas count the receipt, so that the client's next request finds its hold gone.
    pub async fn await_settlement(&mut self) {
        if let Some(settlement) = self.settlement.take() {
            let _ = settlement.await;
        }
    }

    /// Ends a request that is refused after all, before any upstream has had it. It gets no receipt.
    pub fn withdraw(&mut self) -> RequestId {
        self.gateway.store.ledger.withdraw(self.id);
        self.settlement = self.permit.take().and_then(|permit| permit.settle(None));
        self.id
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let after_a_panic = |receipt: &mut Receipt| {
            receipt.outcome = Outcome::Failed;
            receipt.error = Some(Failure::new(Code::InternalError, None));
        };
        self.settle(after_a_panic, |_| {});
        self.gateway.running.remove(&self.id);
        self.gateway.in_flight.fetch_sub(1, Ordering::AcqRel);
    }
}
