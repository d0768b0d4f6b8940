//! The one place where a request ends. Unless it is withdrawn as a refusal, this emits exactly one receipt.

use std::sync::Arc;
use std::time::Instant;

use http::HeaderMap;
use tacho_core::api::dialect::Dialect;
use tacho_core::api::error::Code;
use tacho_core::meter::bill::Bill;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{Failure, Outcome, Receipt, Tokens};
use tacho_core::meter::time::milliseconds;
use tacho_store::ledger::Recorded;
use tokio::runtime::Handle;

use crate::app::{Cancel, Gateway, RequestSlot};
use crate::clock;
use crate::limits::Permit;
use crate::telemetry::Trace;
use crate::upstream::{Target, TokenTally};

pub(super) struct ReceiptGuard {
    gateway: Arc<Gateway>,
    id: RequestId,
    started: Instant,
    _slot: RequestSlot,
    pub permit: Option<Permit>,
    /// When the open receipt was last told of output.
    pub progress_noted: Option<Instant>,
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
        slot: RequestSlot,
        permit: Option<Permit>,
        trace: Option<Box<Trace>>,
    ) -> ReceiptGuard {
        let id = receipt.id;
        gateway.running.add(id, cancel_handle);
        gateway.store.ledger.begin(receipt, started);
        ReceiptGuard {
            gateway,
            id,
            started,
            _slot: slot,
            permit,
            progress_noted: None,
            trace,
            token_tally: None,
        }
    }

    /// Makes the open receipt name `target`, and its price.
    pub fn reroute(&self, target: &Target) {
        self.gateway.store.ledger.update(self.id, |receipt| {
            receipt.served_model = target.model.config.name.clone();
            receipt.upstream = target.upstream().name().clone();
            receipt.charge(Bill::of_tokens(
                Tokens::default(),
                target.pricing().card.as_deref(),
                receipt.started_at,
            ));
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

    /// Completes the receipt with `fill` and hands it to every sink. `if_unrecordable` may change it when the ledger
    /// cannot make it safe, since the client is then not given its reply.
    pub async fn settle(
        &mut self,
        fill: impl FnOnce(&mut Receipt),
        if_unrecordable: Box<dyn FnOnce(&mut Receipt) + Send>,
    ) -> Option<Recorded> {
        self.begin_settle(fill, if_unrecordable)?.await
    }

    /// The ledger has the receipt when this returns. The future gives it to the other sinks once it is journaled.
    fn begin_settle<F: FnOnce(&mut Receipt)>(
        &mut self,
        fill: F,
        if_unrecordable: Box<dyn FnOnce(&mut Receipt) + Send>,
    ) -> Option<impl Future<Output = Option<Recorded>> + use<F>> {
        let mut receipt = self.gateway.store.ledger.end(self.id)?;
        receipt.latency.total_ms = Some(milliseconds(clock::since(self.started)));
        fill(&mut receipt);
        let gateway = self.gateway.clone();
        let count = Box::new(move |receipt: &Receipt| gateway.limiter.settle(receipt));
        let recorded = self.gateway.store.ledger.record(receipt, if_unrecordable, count);
        let gateway = self.gateway.clone();
        let (permit, token_tally, trace) =
            (self.permit.take(), self.token_tally.take(), self.trace.take());
        Some(async move {
            let recorded = recorded.await?;
            let settlement = permit.and_then(|permit| permit.settle(&recorded.receipt));
            if let Some(tally) = token_tally {
                tally.settle(recorded.receipt.tokens.output);
            }
            gateway.telemetry.record(&recorded.receipt, trace);
            // The other replicas must count the receipt by the time that the client's next request comes.
            if let Some(settlement) = settlement {
                let _ = settlement.await;
            }
            Some(recorded)
        })
    }

    /// Ends a request that is refused after all, before any upstream has had it. Its receipt is returned, and not recorded.
    pub async fn withdraw(&mut self) -> Option<Receipt> {
        let receipt = self.gateway.store.ledger.withdraw(self.id);
        if let Some(permit) = self.permit.take() {
            permit.release().await;
        }
        receipt
    }
}

impl Drop for ReceiptGuard {
    fn drop(&mut self) {
        let after_a_panic = |receipt: &mut Receipt| {
            receipt.outcome = Outcome::Failed;
            receipt.error = Some(Failure::new(Code::InternalError, None));
        };
        if let (Some(settled), Ok(runtime)) =
            (self.begin_settle(after_a_panic, Box::new(|_| {})), Handle::try_current())
        {
            runtime.spawn(settled);
        }
        self.gateway.running.remove(self.id);
    }
}
