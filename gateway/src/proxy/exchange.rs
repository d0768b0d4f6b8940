//! What lasts for one admitted request, through all its attempts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use tacho_core::api::adapt::ReplyAdapter;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::Code;
use tacho_core::api::estimate::PromptSize;
use tacho_core::api::request::Request;
use tacho_core::api::workarounds::Shape;
use tacho_core::meter::bill::Bill;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::{AttemptRecord, Failure, Flag, Latency, Outcome, Receipt, Tokens};
use tacho_core::meter::time::{Timestamp, milliseconds, rounded};
use tacho_core::routing::RoutePlan;
use tacho_store::{Caller, Key};

use super::Response;
use super::admit::{Admitted, wanted_cap};
use super::attempt::Placement;
use super::attribution::{Attribution, RequestLabels};
use super::channel::reply_channel;
use super::continuation::ToKeep;
use super::deadlines::Deadlines;
use super::downstream::{self, Downstream};
use super::failover::NextAttempt;
use super::guard::ReceiptGuard;
use super::inference::PendingTurn;
use super::inspect::{FallbackRequests, Inspected};
use crate::app::{Gateway, Setup};
use crate::limits::Permit;
use crate::upstream::{Model, TimelineEntry, Upstream};
use crate::{clock, response};

pub(super) struct Exchange {
    // Fields drop in order, so after a panic the receipt exists before the client is told.
    pub guard: ReceiptGuard,
    pub downstream: Downstream,
    pub deadlines: Deadlines,
    pub id: RequestId,
    pub gateway: Arc<Gateway>,
    /// The configuration that the request began with.
    pub setup: Arc<Setup>,
    pub key: Arc<Key>,
    /// The tenant's weight in upstreams' queues.
    pub weight: u32,
    pub route: Route,
    /// The route that the client called, which receipts and refusals name.
    pub client_route: Route,
    pub shape: Shape,
    pub prompt_size: PromptSize,
    pub started: Instant,
    /// The time that its rates are those of.
    pub started_at: Timestamp,
    /// Freed at the client's first output, since nothing is tried again after that.
    pub replayable: Option<Arc<ReplayableRequest>>,
    pub to_keep: Option<Box<ToKeep>>,
    pub pending_turn: Option<Box<PendingTurn>>,
    /// The attempt that is under way, in its upstream's timeline.
    pub timeline_entry: Option<Box<TimelineEntry>>,
    pub output: OutputLimits,
    pub plan: RoutePlan<Model>,
    pub next_attempt: NextAttempt,
    /// A record for each attempt that has begun.
    pub attempt_records: Vec<AttemptRecord>,
    /// When the attempt that is under way began.
    attempt_began: Option<Instant>,
    pub has_failed_attempt: bool,
    /// How long the request has waited for upstream slots and for dialect detection.
    pub queued: Duration,
    pub has_timed_out_in_queue: bool,
}

/// A request as it came, which is kept for as long as it may be tried again.
pub(super) struct ReplayableRequest {
    pub request: Request,
    for_fallbacks: FallbackRequests,
    pub headers: HeaderMap,
    pub caller: Caller,
    pub labels: RequestLabels,
}

pub(super) struct OutputLimits {
    /// How many sequences the request generates.
    pub generations: u64,
    /// The cap of each generation that a budget holds tokens for. `None` without a budget.
    pub held_cap: Option<u64>,
    /// That cap, if it is lower than the request's own.
    pub lowered_cap: Option<u64>,
    /// The most output that the request can have, over all its generations.
    pub most: u64,
}

impl ReplayableRequest {
    /// The request with the presets of `model`.
    pub fn request_for(&self, model: &Arc<Model>) -> &Request {
        let of_fallback =
            self.for_fallbacks.iter().find(|(fallback, _)| Arc::ptr_eq(fallback, model));
        of_fallback.map_or(&self.request, |(_, request)| request)
    }
}

impl OutputLimits {
    /// The output that a budget holds, over all generations.
    pub fn held_tokens(&self) -> Option<u64> {
        self.held_cap.map(|cap| cap.saturating_mul(self.generations))
    }
}

impl Exchange {
    /// Opens the request's receipt. The future is the client's response.
    pub fn open(
        gateway: Arc<Gateway>,
        Admitted { mut inspected, slot, permit }: Admitted,
        headers: HeaderMap,
        labels: RequestLabels,
    ) -> (Box<Exchange>, impl Future<Output = Response> + use<>) {
        let mut attribution = std::mem::take(&mut inspected.attribution);
        let trace =
            gateway.telemetry.otlp.as_ref().map(|otlp| otlp.begin(&headers, inspected.started));
        attribution.trace_id = attribution.trace_id.or_else(|| trace.as_ref()?.id());
        let mut receipt = receipt_if_interrupted(&inspected, attribution, permit.as_ref());

        let Inspected { id, started, setup, caller, request, for_fallbacks, plan, .. } = *inspected;
        let wanted_cap = wanted_cap(&request, plan.requested());
        let held_cap = permit.as_ref().and_then(|permit| permit.grant.cap);
        let lowered_cap = held_cap.filter(|&cap| cap < wanted_cap);
        if lowered_cap.is_some() {
            receipt.raise(Flag::CapLowered);
        }
        let generations = request.generations();
        let started_at = receipt.started_at;
        let pending_turn = PendingTurn::begin(&gateway, &request, &receipt);
        let (sender, receiver) = reply_channel(gateway.memory.reservation());
        let first_upstream = plan.requested().upstreams[plan.current().eligible[0]].clone();
        // An opaque reply may prove to be no event stream, so its status and its type wait for it.
        let keep_alive = (request.stream && request.route.generates())
            .then_some(setup.config.timeouts.keep_alive);
        let adapter = ReplyAdapter::of(&request, id.as_str(), started_at).map(Box::new);
        let exchange = Box::new(Exchange {
            guard: ReceiptGuard::open(
                gateway.clone(),
                receipt,
                started,
                sender.cancel_handle(),
                slot,
                permit,
                trace,
            ),
            downstream: Downstream::new(sender, id, request.route.protocol(), adapter),
            deadlines: Deadlines::new(first_upstream, started, keep_alive),
            id,
            gateway,
            setup,
            weight: caller.tenant.settings.weight.size() as u32,
            key: caller.key.clone(),
            route: request.route,
            client_route: request.client_route(),
            to_keep: ToKeep::of(&request, &caller),
            pending_turn,
            timeline_entry: None,
            shape: Shape::of(&request),
            prompt_size: request.prompt_size(),
            started,
            started_at,
            replayable: Some(Arc::new(ReplayableRequest {
                request,
                for_fallbacks,
                headers,
                caller,
                labels,
            })),
            output: OutputLimits {
                generations,
                held_cap,
                lowered_cap,
                most: wanted_cap.saturating_mul(generations),
            },
            plan,
            next_attempt: NextAttempt::First,
            attempt_records: Vec::with_capacity(1),
            attempt_began: None,
            has_failed_attempt: false,
            queued: Duration::ZERO,
            has_timed_out_in_queue: false,
        });
        let response = async move {
            let mut response = downstream::response(receiver).await;
            if let Some(cap) = lowered_cap {
                response.headers_mut().entry(response::MAX_TOKENS).or_insert(cap.into());
            }
            response
        };
        (exchange, response)
    }

    /// Starts an attempt's record, its span and its time-outs. `reason` is why it goes there, as the receipt has it.
    pub fn begin_attempt(&mut self, placement: &Placement, reason: &'static str) {
        let now = clock::now();
        let target = &placement.target;
        let upstream = placement.target.upstream();
        let in_flight = placement.slot.assignment.in_flight;
        tracing::debug!(
            id = self.id.as_str(),
            model = &*target.model.config.name,
            upstream = &**upstream.name(),
            reason,
            in_flight,
            queue_ms = milliseconds(self.queued),
            "routed"
        );
        let start_ms = milliseconds(now.saturating_duration_since(self.started));
        let queued_before: f64 =
            self.attempt_records.iter().filter_map(|record| record.queue_ms).sum();
        self.attempt_records.push(AttemptRecord {
            upstream: upstream.name().clone(),
            reason: reason.into(),
            in_flight: in_flight.into(),
            status: None,
            start_ms: Some(start_ms),
            queue_ms: Some(rounded((milliseconds(self.queued) - queued_before).max(0.0))),
            load_ms: None,
            ms: 0.0,
            error: None,
            long_gaps: Vec::new(),
        });
        self.attempt_began = Some(now);
        self.timeline_entry = None;
        self.gateway.store.ledger.note_progress(self.id, |progress| {
            progress.attempts += 1;
            progress.sent_ms = Some(start_ms);
            progress.queue_ms = milliseconds(self.queued);
        });
        self.guard.begin_attempt(target, now);
        self.deadlines.begin_attempt(upstream.clone(), now);
    }

    /// Moves the start of the attempt that is under way to now, and records the time since as the model's load.
    pub fn restart_attempt_after_load(&mut self, upstream: Arc<Upstream>) {
        let now = clock::now();
        let start_ms = milliseconds(now.saturating_duration_since(self.started));
        if let (Some(began), Some(record)) =
            (self.attempt_began.replace(now), self.attempt_records.last_mut())
        {
            record.load_ms = Some(milliseconds(now.saturating_duration_since(began)));
            record.start_ms = Some(start_ms);
        }
        self.gateway.store.ledger.note_progress(self.id, |progress| {
            progress.sent_ms = Some(start_ms);
            progress.waits_for_load = false;
        });
        self.deadlines.begin_attempt(upstream, now);
    }

    /// Completes the record of the attempt that is under way, if one is.
    pub fn end_attempt(&mut self, now: Instant, status: Option<StatusCode>, error: Option<Code>) {
        if let (Some(began), Some(record)) =
            (self.attempt_began.take(), self.attempt_records.last_mut())
        {
            record.status = status.map(u16::from);
            record.ms = milliseconds(now.saturating_duration_since(began));
            record.error = error.map(|code| code.as_str().into());
        }
    }
}

/// The receipt that stands if the process dies before the request ends.
fn receipt_if_interrupted(
    inspected: &Inspected,
    attribution: Attribution,
    permit: Option<&Permit>,
) -> Receipt {
    let Inspected { id, started_at, caller, request, plan, .. } = inspected;
    let model = plan.requested();
    let target = plan.current().eligible[0];
    let mut receipt = Receipt {
        id: *id,
        started_at: permit.map_or(*started_at, |permit| permit.grant.counted_at),
        trace_id: attribution.trace_id,
        tenant: caller.key.tenant.clone(),
        key_id: caller.key.id.clone(),
        end_user: attribution.end_user,
        session: attribution.session,
        tags: attribution.tags,
        model: model.config.name.clone(),
        served_model: model.config.name.clone(),
        upstream: model.upstreams[target].name().clone(),
        route: request.client_route().path().into(),
        stream: request.stream,
        outcome: Outcome::Interrupted,
        status: None,
        error: Some(Failure::new(Code::GatewayDied, None)),
        attempts: Vec::new(),
        tokens: Tokens::default(),
        latency: Latency {
            budget_wait_ms: Some(permit.map_or(0.0, |permit| milliseconds(permit.waited))),
            ..Latency::default()
        },
        speed: Default::default(),
        engine: Default::default(),
        service_tier: None,
        price: None,
        price_source: None,
        lines: Vec::new(),
        cost: None,
        provider_cost: None,
        flags: Vec::new(),
        cache: None,
        stalls: None,
    };
    receipt.charge(Bill::of_tokens(
        Tokens::default(),
        model.pricing[target].card.as_deref(),
        receipt.started_at,
    ));
    if attribution.truncated {
        receipt.raise(Flag::AttributionTruncated);
    }
    receipt
}
