//! The one place where a request ends. Unless it is withdrawn as a refusal, this emits exactly one receipt.

use std::sync::Arc;
use std::time::Instant;

use http::HeaderMap;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::error::Code;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{Failure, Outcome, Receipt, Tokens};
use tacho_core::meter::time::milliseconds;
use tacho_store::ledger::Recorded;
use tokio::task::JoinHandle;

use crate::app::{Cancel, Gateway};
use crate::clock;
use crate::limits::Permit;
use crate::telemetry::Trace;
use crate::upstream::{Target, TokenTally};

pub(super) struct ReceiptGuard {
    gateway: Arc<Gateway>,
    id: RequestId,
    started: Instant,
    permit: Option<Permit>,
    /// On a replica, the task that settles the request's hold in Valkey.
    settlement: Option<JoinHandle<()>>,
    trace: Option<Box<Trace>>,
    /// Where the output is counted for the comparison with the latest upstream's own counters.
    token_tally: Option<Arc<TokenTally>>,
}

impl ReceiptGuard {
    /// `receipt` is the one that stands if the process dies.
    pub fn open(
        gateway: Arc<Gateway>,
        receipt: Receipt,
        started: Instant,
        cancel_handle: Arc<dyn Cancel>,
        permit: Option<Permit>,
        trace: Option<Box<Trace>>,
    ) -> ReceiptGuard {
        let id = receipt.id;
        gateway.running.add(id, cancel_handle);
        gateway.store.ledger.begin(receipt, started);
        ReceiptGuard { gateway, id, started, permit, settlement: None, trace, token_tally: None }
    }

    /// Makes the open receipt name `target`, and its price.
    pub fn reroute(&self, target: &Target) {
        self.gateway.store.ledger.reroute(self.id, |receipt| {
            receipt.served_model = target.model.config.name.clone();
            receipt.upstream = target.upstream().name().clone();
            receipt.price = target.config().price;
            receipt.charge(Tokens::default());
        });
    }

    pub fn begin_attempt(&mut self, target: &Target, now: Instant) {
        self.token_tally = Some(target.upstream().token_tally());
        if let Some(trace) = &mut self.trace {
            trace.begin_attempt(target.upstream(), &target.config().upstream_model, now);
        }
    }

    /// Adds the trace context of the latest attempt to the headers of its call.
    pub fn propagate_trace(&mut self, dialect: &Dialect, headers: &mut HeaderMap) {
        if let Some(trace) = &mut self.trace {
            trace.propagate(dialect, headers);
        }
    }

    /// Completes the receipt with `fill` and hands it to every sink. `if_unrecordable` may change
    /// it when the ledger cannot make it safe, since the client is then not given its reply.
    pub fn settle(
        &mut self,
        fill: impl FnOnce(&mut Receipt),
        if_unrecordable: impl FnOnce(&mut Receipt),
    ) -> Option<Recorded> {
        let mut receipt = self.gateway.store.ledger.end(self.id)?;
        receipt.latency.total_ms = Some(milliseconds(clock::since(self.started)));
        fill(&mut receipt);
        let recorded = self
            .gateway
            .store
            .ledger
            .record(receipt, if_unrecordable, |receipt| self.gateway.limiter.settle(receipt));
        self.settlement =
            self.permit.take().and_then(|permit| permit.settle(Some(&recorded.receipt)));
        if let Some(tally) = self.token_tally.take() {
            tally.settle(recorded.receipt.tokens.output);
        }
        self.gateway.telemetry.record(&recorded.receipt, self.trace.take());
        Some(recorded)
    }

    /// Waits until the other replicas count the receipt, so that the client's next request finds its hold gone.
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

impl Drop for ReceiptGuard {
    fn drop(&mut self) {
        let after_a_panic = |receipt: &mut Receipt| {
            receipt.outcome = Outcome::Failed;
            receipt.error = Some(Failure::new(Code::InternalError, None));
        };
        self.settle(after_a_panic, |_| {});
        self.gateway.running.remove(self.id);
    }
}
